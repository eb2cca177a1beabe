"""Which configs of the cpu family are legal, and which is good without tuning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from attn_tune.kernels.family import LONG_ROWS, Tiling, ceil_to, mean_rows, most_rows, power_of_two
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.device import Device

MAX_STACK_BYTES = 480 * 2**10  # a thread's tiles live on its stack, which is 512 KiB on macOS
STEP_BYTES = 2048  # of keys and values, for each row. Memory is read fastest in short steps
JOINED_ROWS = 128  # under all the heads of a tile. With more, arithmetic takes longer than any order of reading


def vector_registers(device: Device) -> int:
    return 16 if device.arch.startswith("x86-64") and device.lanes < 16 else 32


@dataclass(frozen=True)
class CpuTiling(Tiling):
    rows: int
    heads: int
    keys: int
    packed: int
    vector: int
    register_rows: int
    register_vectors: int

    family = "cpu"
    targets = ("llvm",)
    generator = "attn_tune.kernels.cpu.generate"

    @classmethod
    def preferred(cls, spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
        width, roomy = spec.head_dim + spec.v_dim, vector_registers(device) > 16
        rows = min(power_of_two(mean_rows(spec, shape)), 192 if width <= 320 else 96 if width <= 512 else 48)
        packed = rows > (4 if spec.rotary_dim or spec.fp8 else 16)  # those two are dear to read more than once
        if packed:
            register_rows, vectors = 6 if rows > 32 else 4, 4 if roomy else 2
            keys = 32 if width > 512 else 128 if rows > 96 else 64
        else:
            real_rows = min(rows, spec.group) if spec.decode else rows
            register_rows = 6 if real_rows in (5, 6) else min(rows, 4)
            vectors = {1: 8, 2: 4, 3: 3}.get(real_rows, 2 if not roomy else 3 if register_rows == 6 else 4)
            keys = min(power_of_two(STEP_BYTES * max(rows, 2) / (width * item_bytes(spec.kv_dtype))), 32)
        joined = spec.kv_heads > 1 and not packed and spec.kv_layout == "NHD" and not spec.batch_invariant
        return {
            "rows": rows,
            "heads": 1 if not joined else 32 if rows <= 4 and spec.kv_heads > 8 else 8,
            "keys": max(keys, 8, device.lanes * (vectors if packed else 1)),
            "packed": int(packed),
            "vector": device.lanes,
            "register_rows": register_rows,
            "register_vectors": vectors,
            "blocks": 1,
            "partitions": 8 if rows <= 8 else 2,
            "partition_keys": 128,
        }

    @property
    def tile_rows(self) -> int:
        return self.rows

    @cached_property
    def tile_heads(self) -> int:
        return max(x for x in range(1, min(self.heads, self.spec.kv_heads) + 1) if self.spec.kv_heads % x == 0)

    def slot_rows(self, one_query_each: bool) -> int:
        return self.tile_heads * super().slot_rows(one_query_each)

    @cached_property
    def row_blocks(self) -> int:
        """Of one head's rows, each of which goes through the registers alone."""
        return -(-self.most_rows // (self.tile_heads * self.register_rows))

    @cached_property
    def block_rows(self) -> int:
        return -(-self.most_rows // (self.tile_heads * self.row_blocks))

    @property
    def key_panel(self) -> int:
        """Keys that are scored together. Those that a block of rows does not see are skipped in this unit."""
        return self.vector * (self.register_vectors if self.packed else 1)

    @property
    def k_columns(self) -> int:
        return ceil_to(self.spec.head_dim, self.vector)

    @property
    def v_columns(self) -> int:
        return ceil_to(self.spec.v_dim, self.vector)

    @property
    def _fits_registers(self) -> bool:
        """A block of sums, the factors of its shorter side, and one of the other's."""
        block = self.block_rows, self.register_vectors
        return math.prod(block) + min(block) + 1 <= vector_registers(self.device)

    @property
    def _stack_bytes(self) -> int:
        held_rows = self.tile_heads * self.row_blocks * self.block_rows
        floats = (held_rows + self.packed * self.keys) * (self.k_columns + self.v_columns + self.vector)
        return 4 * (floats + self.block_rows * self.keys + self.vector * self.k_columns)

    @property
    def fits(self) -> bool:
        return (
            self.vector in (4, 8, 16)
            and self.vector <= self.device.lanes
            and self.packed <= 1
            and (self.heads == 1 or (self.heads * self.rows <= JOINED_ROWS and not self.spec.batch_invariant))
            and self.keys % self.key_panel == 0
            and self.register_rows <= self.rows <= LONG_ROWS
            and self._fits_registers
            and self._stack_bytes <= MAX_STACK_BYTES
        )

    def suits(self, shape: Shape) -> bool:
        return (
            min(mean_rows(self.spec, shape) / 2, 24) <= self.rows <= power_of_two(most_rows(self.spec, shape))
            and (self.rows >= 8 if self.packed else self.rows <= 32 and self.keys <= 64)
            and (self.heads == 1 or self.tile_heads > (1 if self.heads <= 8 else 8))  # else a lower value does the same
            and 2 * self.vector >= self.device.lanes
            and self.register_rows * self.register_vectors >= 4
        )
