"""Which configs of the cpu family are legal, and which is good without tuning."""

from collections.abc import Mapping
from dataclasses import dataclass

from attn_tune.kernels.family import Tiling, ceil_to, mean_rows, most_rows, power_of_two
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.device import Device

MAX_STACK_BYTES = 480 * 2**10  # a thread's tiles live on its stack, which is 512 KiB on macOS


@dataclass(frozen=True)
class CpuTiling(Tiling):
    rows: int
    keys: int
    vector: int
    register_rows: int
    register_vectors: int

    family = "cpu"
    targets = ("llvm",)
    generator = "attn_tune.kernels.cpu.generate"

    @classmethod
    def preferred(cls, spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
        rows = min(power_of_two(mean_rows(spec, shape)), 128 if spec.head_dim <= 128 else 32)
        return {
            "rows": rows,
            "keys": 64 if rows > 8 else 32,
            "vector": device.lanes,
            "register_rows": min(rows, 4),
            "register_vectors": 2 if device.lanes == 8 else 4,
            "blocks": 1,
            "partitions": 8,
            "partition_keys": 256,
        }

    @property
    def tile_rows(self) -> int:
        return self.rows

    @property
    def k_columns(self) -> int:
        return ceil_to(self.spec.head_dim, self.vector)

    @property
    def v_columns(self) -> int:
        return ceil_to(self.spec.v_dim, self.vector)

    @property
    def fits(self) -> bool:
        registers = 16 if self.device.lanes == 8 else 32
        floats = (self.rows + self.keys) * (self.k_columns + self.v_columns) + self.rows * (self.keys + self.vector)
        return (
            self.vector in (4, 8, 16)
            and self.vector <= self.device.lanes
            and self.keys % self.vector == 0
            and self.rows % self.register_rows == 0
            and (self.register_rows + 1) * self.register_vectors < registers
            and 4 * floats <= MAX_STACK_BYTES
        )

    def suits(self, shape: Shape) -> bool:
        return (
            min(mean_rows(self.spec, shape) / 2, 24) <= self.rows <= power_of_two(most_rows(self.spec, shape))
            and 2 * self.vector >= self.device.lanes
            and self.register_rows * self.register_vectors >= 4
        )
