"""The family's knobs and rules. Every process that uses attn-tune imports this, so it must not import TVM."""

from collections.abc import Mapping
from dataclasses import dataclass

from attn_tune.kernels.family import Tiling
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.device import Device
from attn_tune.space.search_space import SearchSpace

UNSPLIT = {"blocks": 1, "partitions": 0, "partition_keys": 1}  # the run-time knobs, which every family has


@dataclass(frozen=True)
class RowwiseTiling(Tiling):
    rows: int  # that a thread takes at a time

    family = "rowwise"
    targets = ("llvm",)
    generator = "rowwise.generate"

    @classmethod
    def space(cls) -> SearchSpace:
        return SearchSpace(cls.family, {"rows": (1, 4, 16)} | {name: (value,) for name, value in UNSPLIT.items()})

    @classmethod
    def preferred(cls, spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
        return {"rows": 1} | UNSPLIT

    @property
    def tile_rows(self) -> int:
        return self.rows

    @property
    def fits(self) -> bool:
        return True

    def suits(self, shape: Shape) -> bool:
        return self.rows <= self.spec.group * shape.queries

    def allows(self, partitions: int) -> bool:
        """The generator has no pass that merges partitions."""
        return partitions == 0
