"""Sizes and names that the wgmma family's rules and its generator have in common."""

from attn_tune.problem.spec import Spec

GROUP_THREADS, GROUP_ROWS, MAX_COLUMNS = 128, 64, 256
WARP_ROWS = 16
PANEL = 64  # columns. A tile in shared memory is panels of [rows, PANEL], each row one swizzled line
SWIZZLE_ROWS = 8
TRAY_BYTES = 512  # through which a warp lines up its output
TENSOR_TURNS, EXPONENT_TURNS = 1, 2  # the values of ping_pong


def gathers(spec: Spec) -> bool:
    """Whether the loading warps copy keys themselves. TMA cannot change them, and is slow on a few at a time."""
    return spec.fp8 or spec.rotary_dim > 0 or (spec.paged and spec.page_size % SWIZZLE_ROWS > 0)
