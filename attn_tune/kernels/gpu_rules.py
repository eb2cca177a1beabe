"""Sizes that the GPU families have in common."""

from abc import abstractmethod
from dataclasses import dataclass

from attn_tune.kernels.family import Tiling, ceil_to

MAILBOX_BYTES = 16  # where one thread leaves the outcome of the partitions' rendezvous for the others


@dataclass(frozen=True)
class GpuTiling(Tiling):
    """A block's threads form teams that take the same rows and different keys, and join their sums at the end."""

    @property
    @abstractmethod
    def teams(self) -> int: ...

    @property
    @abstractmethod
    def block_threads(self) -> int: ...

    @property
    def loop_bytes(self) -> int:
        """Shared memory used while keys are read. The teams' sums take its place afterwards."""
        return 0

    @property
    def staged_row_floats(self) -> int:
        """A row's sums, then its largest score and total weight. The length spreads rows over the banks."""
        return ceil_to(self.spec.v_dim, 16) + 8

    @property
    def shared_bytes(self) -> int:
        return max(self.loop_bytes, 4 * self.teams * self.tile_rows * self.staged_row_floats) + MAILBOX_BYTES
