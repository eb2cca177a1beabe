"""Which calls the wgmma family takes without measurements, and with which knobs. Fitted to sweeps on an H100."""

from collections.abc import Mapping

from attn_tune.kernels.family import crowded_batch, likely_rows, mean_rows, unevenness
from attn_tune.kernels.gpu_rules import FEW_KEYS
from attn_tune.kernels.wgmma.sizes import GROUP_ROWS, MAX_COLUMNS, PANEL, TENSOR_TURNS, WARP_ROWS, gathers
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.device import Device

BRIEF_KEYS, MOST_BRIEF_WAVES = 1100, 12  # up to which starting an uneven call's tiles is much of its time
LEAST_WORK = 2**28  # multiplications in a call, about


def wants(spec: Spec, shape: Shape, device: Device) -> bool:
    """It needs rows to fill its tiles, and enough work to repay its longer start."""
    work = shape.queries * spec.q_heads * shape.kv_capacity * (spec.head_dim + spec.v_dim)
    is_tiny = shape.kv_capacity < 128 and shape.queries * max(spec.q_heads, 8) <= WARP_ROWS * device.units
    is_prompt = spec.v_dim > PANEL and mean_rows(spec, shape) >= 2 * GROUP_ROWS and not is_tiny
    is_usual = PANEL <= spec.v_dim <= MAX_COLUMNS and not is_tiny
    if likely_rows(spec, shape) <= GROUP_ROWS // 2:  # mma would need a second wave of blocks with twice the warps
        return is_usual and likely_rows(spec, shape) > WARP_ROWS and _is_crowded(spec, shape, device)
    if unevenness(spec, shape) > 1:  # mma's tiles cannot suit both kinds, but it gathers decodes faster
        suits_mma = gathers(spec) and shape.queries < 3 * shape.batch
    else:
        suits_mma = spec.decode or shape.kv_capacity <= (FEW_KEYS // 2 if gathers(spec) else FEW_KEYS)
    return work >= LEAST_WORK or is_prompt or (is_usual and not suits_mma)


def preferred(spec: Spec, shape: Shape, device: Device) -> Mapping[str, int]:
    knobs = {"dim_groups": 1, "prefetch": 0, "overlap": 1, "packed": 1, "held_dims": 0, "unit_blocks": 1}
    waves = _waves(spec, shape, device)
    knobs |= _wide_tiles(spec, shape) if spec.v_dim > MAX_COLUMNS else _usual_tiles(spec, shape, device)
    if knobs["row_groups"] == knobs["unit_blocks"] == 1 and knobs["keys"] == 64 and _wants_halves(spec, waves):
        knobs |= {"dim_groups": 2, "stages": 2}
    return knobs | {
        "ping_pong": TENSOR_TURNS if knobs["row_groups"] > 1 else 0,
        "cluster": 1,
        "order_megabytes": 24,
        "blocks": knobs["unit_blocks"],
        "partitions": 3 if knobs["row_groups"] * spec.v_dim <= MAX_COLUMNS else 2,
        "partition_keys": _partition_keys(spec, waves, knobs),
    }


def _waves(spec: Spec, shape: Shape, device: Device) -> float:
    """Of one warpgroup's tiles, if they were all full."""
    return shape.queries * spec.q_heads / (GROUP_ROWS * device.units)


def _wants_halves(spec: Spec, waves: float) -> bool:
    """Few tiles are split finely, and then a second warpgroup halves the time of their stores and merges."""
    return spec.v_dim > 128 and not spec.rotary_dim and waves <= (0.6 if spec.v_dim == MAX_COLUMNS else 0.125)


def _partition_keys(spec: Spec, waves: float, knobs: Mapping[str, int]) -> int:
    """Slow steps repay a merge sooner, but only while multiprocessors are idle."""
    if spec.v_dim > MAX_COLUMNS:
        return 128
    if waves <= 0.6 and (spec.rotary_dim or spec.fp8):
        return 64
    if spec.v_dim > 128:
        return 128 if waves <= 0.75 else 256
    return 128 if knobs["unit_blocks"] == 2 or (knobs["row_groups"] == 1 and waves <= 1 and not gathers(spec)) else 256


def _is_crowded(spec: Spec, shape: Shape, device: Device) -> bool:
    """Whether there are more tiles than multiprocessors however large they are, and two blocks would fit on each."""
    return shape.batch >= crowded_batch(spec, device.units) and _can_pair(spec)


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
    waves = _waves(spec, shape, device)
    unit_keys = waves * shape.kv_capacity

    def short_steps(row_groups: int) -> dict[str, int]:
        """They start sooner."""
        return {"row_groups": row_groups, "keys": 64, "stages": 3 if width <= 128 or row_groups == 1 else 2}

    if _wants_pairs(spec, shape, device, waves):
        return {"row_groups": 1, "keys": 64, "stages": 2, "unit_blocks": 2}
    if waves <= 1 and shape.kv_capacity <= FEW_KEYS:
        return short_steps(1)
    is_mostly_decode = waves <= 0.3 and shape.batch > 1
    if spec.rotary_dim and (is_mostly_decode or unit_keys <= FEW_KEYS * (12 if width > 192 else 1.5)):
        return short_steps(1)  # which leaves more registers to the warps that rotate
    if rows <= GROUP_ROWS and gathers(spec) and width <= 128:  # which then keeps more bytes on their way
        return {"row_groups": 1, "keys": 128, "stages": 2}
    is_little = width > 64 and unit_keys <= FEW_KEYS * (2.5 if width == 256 else 1)
    if rows <= GROUP_ROWS or (is_little and (width > 128 or not gathers(spec))):
        return short_steps(1) | ({"stages": 2} if width > 128 else {})
    if rows <= 2 * GROUP_ROWS:
        return short_steps(2)
    is_long_prompt = spec.causal and 2 * FEW_KEYS <= shape.kv_capacity < 2 * mean_rows(spec, shape) / spec.group
    if is_little and waves <= 0.5:
        return short_steps(1)
    if is_long_prompt and width >= 128 and 1 < waves <= 1.6:  # of larger tiles, the longest would outlast all others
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
