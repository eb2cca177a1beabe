"""Functions and roundings from plain arithmetic, for targets whose own are missing, slow or inexact."""

import math
from collections.abc import Sequence

from attn_tune.kernels.emit import Expr, absolute, bits_as, let, minimum, select

SIZE_BITS, INFINITY_BITS = 0x7FFFFFFF, 0x7F800000


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


def _sin_of_turns(turns: Expr) -> Expr:
    """For at most a quarter turn either way."""
    angle = let("angle", turns * math.tau)
    return let(
        "sin",
        angle * polynomial(let("square", angle * angle), [(-1) ** i / math.factorial(2 * i + 1) for i in range(6)]),
    )


def cos_sin_of_turns(turns: Expr) -> tuple[Expr, Expr]:
    """For at most half a turn either way."""
    folded = select(turns > 0.25, 0.5 - turns, select(turns < -0.25, -0.5 - turns, turns))
    return _sin_of_turns(0.25 - absolute(turns)), _sin_of_turns(folded)


def bfloat16_bits(value: Expr) -> Expr:
    """In the low half of an int32. Rounds to nearest even."""
    bits = let("bits", bits_as(value, "int32"))
    rounded = select((bits & SIZE_BITS) > INFINITY_BITS, 0x7FFF0000, bits) + 0x7FFF + (bits >> 16 & 1)
    return rounded >> 16 & 0xFFFF


def float16_bits(value: Expr) -> Expr:
    """In the low half of an int32. Rounds to nearest even, which WGSL's and OpenCL's conversions need not do."""
    bits = let("bits", bits_as(value, "int32"))
    size = let("size", bits & SIZE_BITS)
    normal = minimum((size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    subnormal = bits_as(let("shifted", absolute(value) + 0.5), "int32") & 0x7FF  # the last place is worth 2^-24
    return (
        select(size > INFINITY_BITS, 0x7E00, select(size < (127 - 14) << 23, subnormal, normal)) | bits >> 16 & 0x8000
    )
