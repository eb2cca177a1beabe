"""CPUs through LLVM: a pool of threads, each working alone on vectors."""

import math
from collections.abc import Callable, Sequence

from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx
from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.arithmetic import bfloat16_bits, cos_sin_of_turns, polynomial
from attn_tune.kernels.dialects.dialect import Dialect, Floats, Launch, Place, turn_fraction
from attn_tune.kernels.dialects.fp8 import narrow_fp8, widen_fp8
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    as_expr,
    bits_as,
    cast,
    clamp,
    divide_up,
    emit,
    kernel_scope,
    lanes_of,
    let,
    minimum,
    pick,
    reinterpret,
    select,
    spread,
    stride_loop,
)
from attn_tune.kernels.memory import Memory, pointer_type
from attn_tune.problem.dtypes import FP8, item_bytes

ROUNDER = 1.5 * 2**23  # adding it leaves a float32 no fraction bits
LEAST_EXPONENT = -100.0  # weights below it become 0: their products would be subnormal, which is slow
ELEMENTS_PER_THREAD = 1024  # fewer are not worth waking a thread for
LINE_BYTES = 64
# (2^x - 1) / x from -1/2 to 1/2: its series, shortened to the terms that matter most as Chebyshev polynomials.
_SERIES = Polynomial([math.log(2) ** i / math.factorial(i) for i in range(1, 10)])
EXP2_SLOPE = [float(x.real) for x in _SERIES.convert([-0.5, 0.5], Chebyshev).cutdeg(4).convert(kind=Polynomial).coef]


def thread_count(own: Expr) -> Expr:
    """In host code: how many threads a launch gets, given the size of TVM's pool. See targets/llvm/threads.py."""
    return let("threads", T.call_extern("int32", "attn_tune_thread_count", own))


def word_on_stack() -> Memory:
    """In host code: a word that starts at zero, and that all threads of the launches share."""
    return Memory(let("word", reinterpret(pointer_type("int32"), T.address_of(Cell("word", 0).value))), "int32")


def draw_ticket(counter: Memory) -> Expr:
    return let("ticket", T.call_extern("int32", "attn_tune_draw", counter.pointer))


def prefetch(memory: Memory, offset: Expr, count: int) -> None:
    """So many elements, for reading."""
    for first in range(0, count, LINE_BYTES // item_bytes(memory.dtype)):
        emit(tirx.call_intrin("void", "tirx.prefetch", memory.address(offset + first), 0, 3, 1))  # into every level


def _widen_half(bits: Expr) -> Expr:
    return cast(bits_as(cast(bits, "uint16"), "float16"), "float32")


class CpuDialect(Dialect):
    columns, dlpack_device, is_host = 8, 1, True

    def launch(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            blocks = let("blocks", as_expr(launch.blocks))
            with T.If(blocks > 0), T.Then(), T.parallel(blocks) as block, kernel_scope():
                launch.body(Place(block, blocks, 0, 1))

    def elementwise(self, count: Expr, units: Expr, body: Callable[[Expr], None]) -> Launch:
        def walk(place: Place) -> None:
            share = let("share", divide_up(count, place.blocks))
            with stride_loop("index", place.block * share, minimum((place.block + 1) * share, count), 1) as index:
                body(index)

        return Launch(clamp(divide_up(count, ELEMENTS_PER_THREAD), 1, thread_count(units)), 1, walk)

    def load_floats(self, memory: Memory, offset: Expr, count: int, aligned: bool = False) -> Floats:
        stored = memory.load(let("offset", offset), count)
        if memory.dtype == "bfloat16":
            stored = bits_as(cast(stored, "uint32") << 16, "float32")
        elif memory.dtype != "float32":
            stored = widen_fp8(stored, _widen_half) if memory.dtype == FP8 else _widen_half(stored)
        return [let("values", stored)]

    def store_floats(self, memory: Memory, offset: Expr, values: Floats, aligned: bool = False) -> None:
        for value in values:
            value = let("values", as_expr(value))
            if memory.dtype == "bfloat16":
                value = cast(bfloat16_bits(value), "uint16")
            elif memory.dtype != "float32":
                value = narrow_fp8(value) if memory.dtype == FP8 else bits_as(cast(value, "float16"), "uint16")
            memory.store(let("offset", offset), value)
            offset = offset + lanes_of(value)

    def zeros(self) -> Floats:
        return [spread(0.0, self.columns)]

    def unzip(self, values: Floats) -> tuple[Floats, Floats]:
        count = sum(map(lanes_of, values))
        return [pick(values, range(0, count, 2))], [pick(values, range(1, count, 2))]

    def zip(self, even: Floats, odd: Floats) -> Floats:
        count = sum(map(lanes_of, even))
        return [pick([*even, *odd], [lane for i in range(count) for lane in (i, count + i)])]

    def exp2(self, value: Expr) -> Expr:
        """To 2e-7. LLVM's own exp2 would call the C library once per lane."""
        value = let("exponent", as_expr(value))
        bounded = let("bounded", select(value > 127.0, 127.0, value))
        shifted = let("shifted", bounded + (ROUNDER + 127))  # its low bits are the biased exponent
        fraction = let("fraction", bounded - let("whole", shifted - (ROUNDER + 127)))
        power = bits_as(bits_as(shifted, "int32") << 23, "float32")
        series = polynomial(fraction, [1.0, *EXP2_SLOPE])
        return select(value < LEAST_EXPONENT, 0.0, series * power)

    def cos_sin(self, turns: Memory, pair: Expr, count: int, position: Expr) -> tuple[Floats, Floats]:
        (low,), (high,) = self.unzip([let("frequency", turns.load(2 * pair, 2 * count))])
        cos, sin = cos_sin_of_turns(turn_fraction(low, high, position))
        return [cos], [sin]
