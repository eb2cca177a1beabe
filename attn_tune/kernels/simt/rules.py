"""Which configs of the simt family are legal, and which is good without tuning."""

from collections.abc import Mapping
from dataclasses import dataclass

from attn_tune.kernels.family import mean_rows, most_rows, power_of_two
from attn_tune.kernels.gpu_rules import UNIT_REGISTERS, GpuTiling
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.spec import ALIGNMENT_BYTES, Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.device import Device

MAX_THREADS, MAX_VALUE_REGISTERS, OTHER_REGISTERS = 1024, 208, 56


@dataclass(frozen=True)
class SimtTiling(GpuTiling):
    """A group is the threads_per_row threads that share dot products; a team is row_groups groups."""

    threads: int
    threads_per_row: int
    vector: int
    rows: int
    row_groups: int
    keys: int

    family = "simt"
    targets = ("cuda",)
    generator = "attn_tune.kernels.simt.generate"

    @classmethod
    def preferred(cls, spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
        width = max(spec.head_dim, spec.v_dim)
        vector = min(ALIGNMENT_BYTES // item_bytes(spec.kv_dtype), 8) if spec.aligned else 1
        threads_per_row = min(max(power_of_two(width / 8), 2), device.lanes)
        wanted_rows = power_of_two(mean_rows(spec, shape))
        rows = min(wanted_rows, 4 if width <= 256 else 2)
        return {
            "threads": 128,
            "threads_per_row": threads_per_row,
            "vector": vector,
            "rows": rows,
            "row_groups": min(wanted_rows // rows, 128 // threads_per_row, 16),
            "keys": 4 if width <= 256 and spec.aligned and not spec.rotary_dim else 2,
            "blocks": 3,
            "partitions": 8,
            "partition_keys": 64,
        }

    @property
    def tile_rows(self) -> int:
        return self.rows * self.row_groups

    @property
    def teams(self) -> int:
        return self.threads // (self.threads_per_row * self.row_groups)

    @property
    def block_threads(self) -> int:
        return self.threads

    def vectors(self, width: int) -> int:
        """How many vectors of a row one thread holds."""
        return -(-width // (self.threads_per_row * self.vector))

    @property
    def value_registers(self) -> int:
        """Of one thread: its part of the queries, the sums, one step's keys and values, and the scores."""
        columns = (self.vectors(self.spec.head_dim) + self.vectors(self.spec.v_dim)) * self.vector
        loaded = columns * max(item_bytes(self.spec.kv_dtype) / 4, 1 / self.vector) * (2 if self.spec.rotary_dim else 1)
        return int(self.rows * (columns + self.keys) + self.keys * loaded)

    @property
    def registers(self) -> int:
        return self.value_registers + OTHER_REGISTERS

    @property
    def fits(self) -> bool:
        vector_bytes = self.vector * item_bytes(self.spec.kv_dtype)
        return (
            self.threads <= MAX_THREADS
            and self.threads % self.device.lanes == 0
            and self.device.lanes % self.threads_per_row == 0
            and self.threads % (self.threads_per_row * self.row_groups) == 0
            and 8 % self.vector == 0
            and (self.vector == 1 or (self.spec.aligned and 4 <= vector_bytes <= ALIGNMENT_BYTES))
            and self.value_registers <= min(MAX_VALUE_REGISTERS, UNIT_REGISTERS // self.threads - 32)
            and self.shared_bytes <= self.device.shared_bytes
        )

    def suits(self, shape: Shape) -> bool:
        return (
            min(mean_rows(self.spec, shape) / 4, 16) <= self.tile_rows <= power_of_two(most_rows(self.spec, shape))
            and self.threads_per_row * self.vector <= power_of_two(self.spec.head_dim)
            and (self.vector >= 4 or not self.spec.aligned)
        )
