"""FP8 e4m3 by integer arithmetic, for devices without conversion instructions."""

from collections.abc import Callable

from attn_tune.kernels.emit import NAN, Expr, absolute, bits_as, cast, let, minimum, select
from attn_tune.problem.dtypes import FP8_MAX

NAN_BITS, LEAST_NORMAL = 0x7F, 2.0**-6


def widen_fp8(byte: Expr, widen_half: Callable[[Expr], Expr]) -> Expr:
    """Moved into the fields of a float16, the bits read as the value over 256."""
    bits = let("fp8", cast(byte, "int32"))
    return select((bits & NAN_BITS) == NAN_BITS, NAN, widen_half((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256.0)


def narrow_fp8(value: Expr) -> Expr:
    return cast(fp8_bits(value), "uint8")


def fp8_bits(value: Expr) -> Expr:
    """As an int32. Rounds to nearest even and saturates."""
    bits = let("bits", bits_as(value, "int32"))
    size = let("size", minimum(absolute(value), FP8_MAX))
    size_bits = let("size_bits", bits_as(size, "int32"))
    normal = ((size_bits + 0x7FFFF + (size_bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = bits_as(size + 2.0**14, "int32") & 0xF  # the sum's last place is worth 2^-9, as FP8's is
    code = select((bits & 0x7FFFFFFF) > 0x7F800000, NAN_BITS, select(size < LEAST_NORMAL, subnormal, normal))
    return code | (bits >> 24 & 0x80)
