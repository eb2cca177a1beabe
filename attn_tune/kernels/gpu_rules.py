"""Sizes that the GPU families have in common."""

from abc import abstractmethod
from dataclasses import dataclass

from attn_tune.kernels.family import Tiling, ceil_to

MAILBOX_BYTES = 16  # where one thread leaves the outcome of a rendezvous, or the next item, for the others
LINE_BYTES = 128  # rows in shared memory are whole lines, whose 16-byte chunks are swizzled
UNIT_REGISTERS, THREAD_REGISTERS = 65536, 255
RESERVED_BYTES = 1024  # of shared memory, for each block
MOST_RESIDENT_THREADS = 1024
FEW_KEYS = 512  # in a sequence: too few to fill a device by splitting them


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
    @abstractmethod
    def registers(self) -> int:
        """What a thread needs, about. The compiler is held to what lets `resident` blocks fit."""

    @property
    def resident(self) -> int:
        by_memory = (self.device.shared_bytes + RESERVED_BYTES) // (self.shared_bytes + RESERVED_BYTES)
        by_registers = UNIT_REGISTERS // (self.block_threads * min(self.registers, THREAD_REGISTERS))
        return max(min(by_memory, by_registers, MOST_RESIDENT_THREADS // self.block_threads), 1)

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
        return max(self.loop_bytes, 4 * self.teams * self.most_rows * self.staged_row_floats) + MAILBOX_BYTES
