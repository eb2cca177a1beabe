"""Which configs of the wgmma family are legal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from attn_tune.kernels.family import Tiling, ceil_to, most_rows
from attn_tune.kernels.gpu_rules import LINE_BYTES, RESERVED_BYTES, THREAD_REGISTERS, UNIT_REGISTERS
from attn_tune.kernels.wgmma import defaults
from attn_tune.kernels.wgmma.sizes import (
    EXPONENT_TURNS,
    GROUP_ROWS,
    GROUP_THREADS,
    MAX_COLUMNS,
    PANEL,
    TRAY_BYTES,
    gathers,
)
from attn_tune.problem.spec import ALIGNMENT_BYTES, Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.device import Device

CONTROL_BYTES = 1024  # barriers and work orders
MAX_GROUPS, REGISTER_STEP = 3, 8
PRODUCT_REGISTERS = 32  # that a wgmma needs beside its accumulator
LOADING_REGISTERS = 32, 56  # what a loading thread needs, and what keeps it from spilling
GATHERING_REGISTERS = 56, 88
OTHER_REGISTERS = 24, 56  # the same for a computing thread, beside its fragments


@dataclass(frozen=True)
class WgmmaTiling(Tiling):
    row_groups: int
    dim_groups: int
    keys: int
    stages: int
    prefetch: int
    overlap: int
    ping_pong: int
    packed: int
    held_dims: int
    unit_blocks: int
    cluster: int
    order_megabytes: int

    family = "wgmma"
    targets = ("cuda",)
    generator = "attn_tune.kernels.wgmma.generate"
    specialist = splits_finely = True
    wants, preferred = staticmethod(defaults.wants), staticmethod(defaults.preferred)

    @classmethod
    def obstacles(cls, spec: Spec, device: Device) -> Mapping[str, object]:
        return {
            "it needs sm_90a": device.arch != "sm_90a",
            "it multiplies 16-bit floats only": spec.dtype == "float32",
            f"it needs rows that start at multiples of {ALIGNMENT_BYTES} bytes": not spec.aligned,
            "it needs rotary_dim to be a multiple of 16": spec.rotary_dim % 16 > 0,
            "it reads keys that are also the values only by TMA": spec.v_in_k and gathers(spec),
            f"it needs values at most {2 * MAX_COLUMNS} wide": spec.v_dim > 2 * MAX_COLUMNS,
        }

    @property
    def tile_rows(self) -> int:
        return GROUP_ROWS * self.row_groups

    @property
    def item_rows(self) -> int:
        return self.tile_rows * self.cluster

    @property
    def resident(self) -> int:
        return self.unit_blocks

    @property
    def gathers(self) -> bool:
        return gathers(self.spec)

    @property
    def value_dtype(self) -> str:
        """Of the second product. FP8 widens to float16 in a quarter of the instructions that bfloat16 takes."""
        return "float16" if self.spec.fp8 else self.spec.dtype

    @property
    def readers(self) -> int:
        """Of a KV head. Unpacked, each query head has tiles of its own, as if it had its own copy of the keys."""
        return 1 if self.packed else self.spec.group

    @property
    def cached_bytes(self) -> int:
        return self.order_megabytes * 2**20 * self.readers

    @property
    def groups(self) -> int:
        return self.row_groups * self.dim_groups

    @property
    def load_groups(self) -> int:
        """Rotating keys takes more instructions than the softmax, so a second one shares that if registers allow."""
        has_room = self.groups == 1 or (self.groups == 2 and self.group_dims <= 192 and self.fragment_registers <= 160)
        return 2 if self.spec.rotary_dim and has_room and self.unit_blocks == 1 and self.keys % 32 == 0 else 1

    @property
    def block_threads(self) -> int:
        return GROUP_THREADS * (self.load_groups + self.groups)

    @property
    def score_dims(self) -> int:
        return ceil_to(self.spec.head_dim, 16)

    @property
    def group_dims(self) -> int:
        """Output columns of one warpgroup."""
        return ceil_to(-(-self.spec.v_dim // self.dim_groups), PANEL if self.dim_groups > 1 else 16)

    @property
    def v_panels(self) -> int:
        return -(-self.group_dims * self.dim_groups // PANEL)

    @property
    def k_panels(self) -> int:
        return max(-(-self.spec.head_dim // PANEL), self.v_panels if self.spec.v_in_k else 0)

    @property
    def run_keys(self) -> int:
        """Of one copy: keys that lie in one page, and in one block's share of a step."""
        return math.gcd(self.keys // self.cluster, self.spec.page_size if self.spec.paged else 0)

    @property
    def q_bytes(self) -> int:
        return self.tile_rows * -(-self.spec.head_dim // PANEL) * LINE_BYTES

    @property
    def k_bytes(self) -> int:
        return self.keys * self.k_panels * LINE_BYTES

    @property
    def v_bytes(self) -> int:
        return 0 if self.spec.v_in_k else self.keys * self.v_panels * LINE_BYTES

    @property
    def dock_bytes(self) -> tuple[int, ...]:
        """Where a step of FP8 keys and one of values arrive."""
        widths = self.score_dims, self.spec.v_dim
        return tuple(self.keys * ceil_to(width, LINE_BYTES) * self.spec.fp8 for width in widths)

    @property
    def relay_bytes(self) -> int:
        """Through which a step's weights and factors reach the warpgroup that computes no scores."""
        return GROUP_THREADS * (self.keys + 16) * (self.dim_groups - 1)

    @property
    def _room(self) -> int:
        return (self.device.shared_bytes + RESERVED_BYTES) // self.resident - RESERVED_BYTES

    @property
    def _bytes_beside_q(self) -> int:
        return self.stages * (self.k_bytes + self.v_bytes) + sum(self.dock_bytes) + self.relay_bytes + CONTROL_BYTES

    @property
    def q_stages(self) -> int:
        return 2 if self._bytes_beside_q + 2 * self.q_bytes <= self._room else 1

    @property
    def ring_bytes(self) -> int:
        return self._bytes_beside_q + self.q_stages * self.q_bytes

    @property
    def shared_bytes(self) -> int:
        """With trays, if there is room for them."""
        with_trays = self.ring_bytes + TRAY_BYTES * self.groups * GROUP_THREADS // self.device.lanes
        return with_trays if with_trays <= self._room else self.ring_bytes

    @property
    def fragment_registers(self) -> int:
        return self.group_dims // 2 + self.keys // 2 + (self.keys // 4 if self.overlap else 0) + self.held_dims // 4

    @property
    def start_registers(self) -> int:
        """Of each thread, before the roles divide them. ptxas wants every instruction to fit in so many."""
        return _whole_steps(UNIT_REGISTERS // (self.resident * self.block_threads))

    @property
    def role_registers(self) -> tuple[int, int]:
        """Of a loading thread and of a computing one."""
        if self.start_registers == _whole_steps(THREAD_REGISTERS):
            return THREAD_REGISTERS, THREAD_REGISTERS
        pool = self.start_registers * (self.load_groups + self.groups)
        loading = GATHERING_REGISTERS if self.gathers else LOADING_REGISTERS
        most, plenty = (_whole_steps((pool - x * self.load_groups) // self.groups) for x in loading)
        computing = min(most, max(plenty, ceil_to(self.fragment_registers + OTHER_REGISTERS[1], REGISTER_STEP)))
        return _whole_steps((pool - computing * self.groups) // self.load_groups), computing

    @property
    def _can_gather(self) -> bool:
        """A lane looks up one row of a step. Turns on the exponent units need a gate that TMA's loaders open."""
        alone = self.cluster == self.packed == 1 and not self.prefetch
        return alone and self.keys <= GROUP_THREADS and self.ping_pong != EXPONENT_TURNS

    @property
    def fits(self) -> bool:
        return (
            self.groups <= MAX_GROUPS
            and self.dim_groups <= 2
            and self.cluster <= (1 if self.spec.batch_invariant else 2)
            and self.group_dims <= MAX_COLUMNS
            and self.group_dims * (self.dim_groups - 1) < self.spec.v_dim
            and self.keys % 16 == 0
            and self.keys <= MAX_COLUMNS
            and 2 <= self.stages <= 8
            and self.overlap <= 1
            and (not self.gathers or self._can_gather)
            and self.held_dims % 16 == 0
            and self.held_dims <= self.score_dims
            and (self.packed == 1 or (self.packed == 0 and self.spec.group > 1))
            and self.ping_pong <= (EXPONENT_TURNS if self.row_groups > 1 else 0)
            and self.fragment_registers + OTHER_REGISTERS[0] <= self.role_registers[1]
            and max(self.group_dims, self.keys) // 2 + PRODUCT_REGISTERS <= self.start_registers
            and self.shared_bytes <= self._room
        )

    def suits(self, shape: Shape) -> bool:
        rows, width = most_rows(self.spec, shape) // self.readers, max(self.spec.head_dim, self.spec.v_dim)
        return (
            rows >= (16 if self.packed else self.item_rows)
            and self.item_rows - GROUP_ROWS < rows
            and (self.dim_groups == 1 or self.group_dims >= 128)
            and (self.dim_groups > 1 or not (self.prefetch or self.held_dims))
            and self.keys * width * self.unit_blocks >= 6144
            and (self.groups * self.unit_blocks > 1 or rows <= 32 * GROUP_ROWS)
        )


def _whole_steps(registers: int) -> int:
    return min(registers, THREAD_REGISTERS) // REGISTER_STEP * REGISTER_STEP
