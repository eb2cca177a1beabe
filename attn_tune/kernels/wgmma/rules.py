"""Which configs of the wgmma family are legal, and which is good without tuning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from attn_tune.kernels.family import Tiling, ceil_to, likely_rows, mean_rows, most_rows, unevenness
from attn_tune.kernels.gpu_rules import FEW_KEYS, LINE_BYTES, RESERVED_BYTES, THREAD_REGISTERS, UNIT_REGISTERS
from attn_tune.problem.spec import ALIGNMENT_BYTES, Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.device import Device

GROUP_THREADS, GROUP_ROWS, MAX_COLUMNS = 128, 64, 256
WARP_ROWS = 16
PANEL = 64  # columns. A tile in shared memory is panels of [rows, PANEL], each row one swizzled line
SWIZZLE_ROWS = 8
CONTROL_BYTES = 1024  # barriers and work orders
TRAY_BYTES = 512  # through which a warp lines up its output
MAX_GROUPS, REGISTER_STEP = 3, 8
PRODUCT_REGISTERS = 32  # that a wgmma needs beside its accumulator
LOADING_REGISTERS = 32, 56  # what a loading thread needs, and what keeps it from spilling
GATHERING_REGISTERS = 56, 88
OTHER_REGISTERS = 24, 56  # the same for a computing thread, beside its fragments
TENSOR_TURNS, EXPONENT_TURNS = 1, 2  # the values of ping_pong
BRIEF_KEYS, MOST_BRIEF_WAVES = 1100, 12  # up to which starting an uneven call's tiles is much of its time
LEAST_WORK = 2**28  # multiplications in a call, about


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

    @classmethod
    def wants(cls, spec: Spec, shape: Shape, device: Device) -> bool:
        """It needs rows to fill its tiles, and enough work to repay its longer start."""
        work = shape.queries * spec.q_heads * shape.kv_capacity * (spec.head_dim + spec.v_dim)
        is_tiny = shape.kv_capacity < 128 and shape.queries * spec.q_heads <= WARP_ROWS * device.units
        is_prompt = spec.v_dim > PANEL and mean_rows(spec, shape) >= 2 * GROUP_ROWS and not is_tiny
        is_usual = not gathers(spec) and PANEL <= spec.v_dim <= MAX_COLUMNS and not is_tiny
        if likely_rows(spec, shape) <= GROUP_ROWS // 2:  # mma would need a second wave of blocks with twice the warps
            return is_usual and likely_rows(spec, shape) > WARP_ROWS and _is_crowded(spec, shape, device)
        is_too_much = unevenness(spec, shape) > 1 or shape.kv_capacity >= 2 * FEW_KEYS  # for mma's choice of tiles
        return work >= LEAST_WORK or is_prompt or (is_usual and is_too_much)

    @classmethod
    def preferred(cls, spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
        knobs = {"dim_groups": 1, "prefetch": 0, "overlap": 1, "packed": 1, "held_dims": 0, "unit_blocks": 1}
        knobs |= _wide_tiles(spec, shape) if spec.v_dim > MAX_COLUMNS else _usual_tiles(spec, shape, device)
        small_tiles = knobs["row_groups"] == 1 and not gathers(spec)
        return knobs | {
            "ping_pong": TENSOR_TURNS if knobs["row_groups"] > 1 else 0,
            "cluster": 1,
            "order_megabytes": 24,
            "blocks": knobs["unit_blocks"],
            "partitions": 3 if knobs["row_groups"] * spec.v_dim <= MAX_COLUMNS else 2,
            "partition_keys": 64 if spec.rotary_dim else 128 if spec.v_dim > 128 or small_tiles else 256,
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
    def block_threads(self) -> int:
        return GROUP_THREADS * (1 + self.groups)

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
        return UNIT_REGISTERS // (self.resident * self.block_threads) // REGISTER_STEP * REGISTER_STEP

    @property
    def role_registers(self) -> tuple[int, int]:
        """Of a loading thread and of a computing one."""
        if self.start_registers >= THREAD_REGISTERS:
            return THREAD_REGISTERS, THREAD_REGISTERS
        pool = self.start_registers * (1 + self.groups)
        loading = GATHERING_REGISTERS if self.gathers else LOADING_REGISTERS
        most, plenty = ((pool - x) // self.groups // REGISTER_STEP * REGISTER_STEP for x in loading)
        computing = min(most, max(plenty, ceil_to(self.fragment_registers + OTHER_REGISTERS[1], REGISTER_STEP)))
        return pool - computing * self.groups, computing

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


def gathers(spec: Spec) -> bool:
    """Whether the loading warps copy keys themselves. TMA cannot change them, and is slow on a few at a time."""
    return spec.fp8 or spec.rotary_dim > 0 or (spec.paged and spec.page_size % SWIZZLE_ROWS > 0)


def _is_crowded(spec: Spec, shape: Shape, device: Device) -> bool:
    """Whether there are more tiles than multiprocessors however large they are, and two blocks would fit on each."""
    return shape.batch * spec.kv_heads > device.units and _can_pair(spec)


def _can_pair(spec: Spec) -> bool:
    return not gathers(spec) and max(spec.head_dim, spec.v_dim) <= 128


def _wants_pairs(spec: Spec, shape: Shape, device: Device, waves: float) -> bool:
    """Two small blocks on a multiprocessor hide each other's starts, and waste less on a decode among prompts."""
    brief = shape.kv_capacity <= BRIEF_KEYS and waves <= MOST_BRIEF_WAVES
    if unevenness(spec, shape) > 1:
        tiles = waves * device.units + shape.batch * spec.kv_heads  # at most
        return _can_pair(spec) and (brief or waves <= 1.5) and (tiles > device.units or shape.kv_capacity > FEW_KEYS)
    return likely_rows(spec, shape) <= GROUP_ROWS and _is_crowded(spec, shape, device)


def _usual_tiles(spec: Spec, shape: Shape, device: Device) -> dict[str, int]:
    width, rows = max(spec.head_dim, spec.v_dim), likely_rows(spec, shape)
    waves = shape.queries * spec.q_heads / (GROUP_ROWS * device.units)  # of one warpgroup's tiles
    unit_keys = waves * shape.kv_capacity

    def short_steps(row_groups: int) -> dict[str, int]:
        """They start sooner."""
        return {"row_groups": row_groups, "keys": 64, "stages": 3 if width <= 128 or row_groups == 1 else 2}

    if _wants_pairs(spec, shape, device, waves):
        return {"row_groups": 1, "keys": 64, "stages": 2, "unit_blocks": 2}
    if waves <= 1 and shape.kv_capacity <= FEW_KEYS:
        return short_steps(1)
    if rows <= GROUP_ROWS and gathers(spec) and width <= 128:  # which then keeps more bytes on their way
        return {"row_groups": 1, "keys": 128, "stages": 2}
    is_little = width > 64 and unit_keys <= FEW_KEYS * (2.5 if width == 256 and not gathers(spec) else 1)
    if rows <= GROUP_ROWS or (is_little and not gathers(spec)):
        return short_steps(1) | ({"stages": 2} if width > 128 else {})
    if rows <= 2 * GROUP_ROWS:
        return short_steps(2)
    if is_little and waves <= 0.5:
        return short_steps(1)
    if width == 128 and (unit_keys <= 2 * FEW_KEYS or (waves <= 3.6 and shape.kv_capacity < 2 * FEW_KEYS)):
        return short_steps(2)
    if gathers(spec) and width > 128:
        return {"row_groups": 2, "keys": 64, "stages": 3 if width <= 192 and not spec.fp8 else 2}
    if gathers(spec):
        return {
            "row_groups": 2,
            "keys": 96 if width > 64 and (spec.fp8 or spec.softcap or spec.mask) else 128,
            "stages": 3,
        }
    # A third warpgroup leaves no registers for changes to the scores, and lengthens each tile's diagonal.
    if waves >= 9 and not (spec.softcap or spec.alibi or spec.mask):
        if width == 64 and mean_rows(spec, shape) >= 2**13:
            return {"row_groups": 3, "keys": 96, "stages": 4}
        if width == 128 and mean_rows(spec, shape) >= 2**15 and not spec.window:
            return {"row_groups": 3, "keys": 80, "stages": 3}
    keys = 128 if width <= (64 if spec.softcap or spec.mask else 128) else 96 if width <= 192 else 80
    return {"row_groups": 2, "keys": keys, "stages": 3 if width <= 64 else 2}


def _wide_tiles(spec: Spec, shape: Shape) -> dict[str, int]:
    knobs = {"row_groups": 1, "dim_groups": 2, "keys": 32, "stages": 4 if spec.v_in_k else 2, "held_dims": 128}
    if gathers(spec):  # whose loading warps need the registers
        return knobs | {"held_dims": 0}
    if not spec.v_in_k or likely_rows(spec, shape) > 2 * GROUP_ROWS:
        return knobs
    # Decode waits for memory, and overlap would hold a second stage. Small pages make too many copies to prefetch.
    long_steps = {"keys": 64, "stages": 2, "held_dims": 0, "prefetch": 1} if spec.page_size >= 64 else {}
    return knobs | {"overlap": 0} | long_steps
