"""Statements and expressions of TIR, written from ordinary Python.

Generators run once, under TVM's IR builder. A Python `if` or `for` is therefore decided while generating, and leaves
no trace in the kernel; `when`, `loop` and `repeat_while` are the kernel's own control flow.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

from tvm import DataType, tirx
from tvm.ir import PrimType
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Expr = Any  # a TIR expression, or a Python number that stands for a constant one

INFINITY, NAN = math.inf, math.nan
_in_kernel = ContextVar("in_kernel", default=False)
_wide_integer, _name_prefix = ContextVar("wide_integer", default="int64"), ContextVar("name_prefix", default="")
ON_STACK = {"disable_lower_builtin": True}  # else host code would ask TVM's runtime for a workspace
emit = T.evaluate
reinterpret = T.reinterpret


def is_constant(value: Expr) -> bool:
    return isinstance(value, int | float)


def as_expr(value: Expr) -> Expr:
    if is_constant(value):
        return tirx.const(value, {bool: "bool", int: "int32", float: "float32"}[type(value)])
    return value.asobject() if hasattr(value, "asobject") else value


def dtype_of(value: Expr) -> str:
    return str(as_expr(value).ty.dtype)


def lanes_of(value: Expr) -> int:
    return DataType(dtype_of(value)).lanes


def widened(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def spread(value: Expr, lanes: int) -> Expr:
    return as_expr(value) if lanes_of(value) == lanes else tirx.Broadcast(as_expr(value), lanes)


def cast(value: Expr, dtype: str) -> Expr:
    """`dtype` is a scalar type; a vector keeps its lanes."""
    dtype = _wide_integer.get() if dtype == "int64" else dtype
    if is_constant(value):
        return tirx.const(value, dtype)
    return as_expr(value).astype(widened(dtype, lanes_of(value)))


def bits_as(value: Expr, dtype: str) -> Expr:
    return reinterpret(widened(dtype, lanes_of(value)), value)


def like(value: Expr, dtype: str) -> Expr:
    """A constant or scalar as a value of `dtype`, which may be a vector type."""
    return spread(cast(value, dtype.split("x")[0]) if is_constant(value) else value, DataType(dtype).lanes)


def let(name: str, value: Expr) -> Expr:
    """Computes `value` here, once.

    The value passes through a variable, because TVM's analyses substitute plain bindings into each other, at a cost
    that is exponential in their depth. Host code then binds it, so that a kernel can take it as a parameter.
    """
    if is_constant(value):
        return value
    value = as_expr(value)
    if isinstance(value.ty, PrimType):
        value = Cell(name, value).value
    return value if _in_kernel.get() else IRBuilder.name(name, T.Bind(value))


@contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def kernel_scope(wide_integer: str = "int64", name_prefix: str = "") -> Iterator[None]:
    """`wide_integer` is what a cast to int64 gives. The prefix keeps variables from a language's reserved words."""
    with holding(_in_kernel, True), holding(_wide_integer, wide_integer), holding(_name_prefix, name_prefix):
        yield


def _same_type(first: Expr, second: Expr, lanes: int = 1) -> tuple[Expr, Expr]:
    scalar = dtype_of(second if is_constant(first) else first).split("x")[0]
    dtype = widened(scalar, max(lanes, lanes_of(first), lanes_of(second)))
    return like(first, dtype), like(second, dtype)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Both sides may be evaluated."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    return tirx.Select(as_expr(condition), *_same_type(then, otherwise, lanes_of(condition)))


def guarded(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Only the chosen side is evaluated, so it may be a load that is otherwise out of bounds."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    return let("chosen", tirx.if_then_else(as_expr(condition), *_same_type(then, otherwise)))


def all_of(*conditions: Expr) -> Expr:
    if any(condition is False for condition in conditions):
        return False
    rest = [as_expr(condition) for condition in conditions if condition is not True]
    return reduce(tirx.And, rest) if rest else True


def any_of(*conditions: Expr) -> Expr:
    if any(condition is True for condition in conditions):
        return True
    rest = [as_expr(condition) for condition in conditions if condition is not False]
    return reduce(tirx.Or, rest) if rest else False


def negate(condition: Expr) -> Expr:
    return not condition if isinstance(condition, bool) else tirx.Not(as_expr(condition))


def minimum(first: Expr, second: Expr) -> Expr:
    return min(first, second) if is_constant(first) and is_constant(second) else T.min(*_same_type(first, second))


def maximum(first: Expr, second: Expr) -> Expr:
    return max(first, second) if is_constant(first) and is_constant(second) else T.max(*_same_type(first, second))


def clamp(value: Expr, least: Expr, most: Expr) -> Expr:
    return minimum(maximum(value, least), most)


def absolute(value: Expr) -> Expr:
    return T.abs(value)


def below(value: Expr, bound: Expr) -> Expr:
    """0 <= value < bound, in one comparison."""
    return cast(value, "uint32") < cast(bound, "uint32")


def divide(value: Expr, by: Expr) -> Expr:
    """Of int32 values that are not negative. Signed division would need fix-up code."""
    if is_constant(value) and is_constant(by):
        return value // by
    if is_constant(by) and by.bit_count() == 1:
        return value >> by.bit_length() - 1 if by > 1 else value
    return cast(tirx.truncdiv(cast(value, "uint32"), cast(by, "uint32")), "int32")


def remainder(value: Expr, by: Expr) -> Expr:
    if is_constant(by) and by.bit_count() == 1:
        return value & by - 1 if by > 1 else 0
    return value - divide(value, by) * by


def divide_up(value: Expr, by: Expr) -> Expr:
    return divide(value + (by - 1), by)


def tree(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """Reduces in pairs, which keeps chains of dependent instructions short."""
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


def ramp(first: Expr, lanes: int) -> Expr:
    """The vector first, first + 1, ..."""
    return as_expr(first) if lanes == 1 else tirx.Ramp(as_expr(first), like(1, dtype_of(first)), lanes)


def pick(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """The given lanes of the vectors laid end to end."""
    return tirx.Shuffle(list(vectors), list(lanes))


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(as_expr(condition)), T.Then():
            yield


@contextmanager
def either(condition: Expr) -> Iterator[tuple[Callable[[], Any], Callable[[], Any]]]:
    """One if with an else. Gives the two branches, to be entered in turn."""
    with T.If(as_expr(condition)):
        yield T.Then, T.Else


@contextmanager
def loop(name: str, count: Expr, unroll: int | None = None) -> Iterator[Expr]:
    """0 to count - 1. `unroll=1` forbids unrolling; None leaves it to the compiler."""
    with T.serial(as_expr(count), unroll=False if unroll == 1 else unroll) as index:
        yield IRBuilder.name(name, index)


@contextmanager
def stride_loop(name: str, first: Expr, end: Expr, step: Expr, unroll: int = 1) -> Iterator[Expr]:
    with loop("turn", let("turns", divide_up(maximum(end - first, 0), step)), unroll) as turn:
        yield let(name, first + turn * step)


def shared_out(name: str, worker: Expr, workers: int, count: Expr, most: int, unroll: int = 1) -> Iterator[Expr]:
    """For a Python `for`: this worker's part of 0 to count - 1. If `most` is few turns, they are written out."""
    if most > unroll * workers:
        with stride_loop(name, worker, count, workers, unroll) as index:
            yield index
        return
    for first in range(0, most, workers):
        with when((is_constant(count) and first + workers <= count) or worker + first < count):
            yield let(name, worker + first)


@contextmanager
def repeat_while(condition: Expr) -> Iterator[None]:
    with T.While(as_expr(condition)):
        yield


def require(condition: Expr, message: str) -> None:
    """In host code: fails the call with a ValueError."""
    if condition is not True:
        with T.Assert(as_expr(condition), message, "ValueError"):
            pass


class Local:
    """A thread's own array. On a GPU it stays in registers as long as every index is a Python number."""

    def __init__(self, name: str, shape: int | tuple[int, ...], dtype: str = "float32", fill: Expr = None) -> None:
        self.shape, self.dtype = (shape,) if isinstance(shape, int) else shape, dtype
        self._buffer = IRBuilder.name(
            _name_prefix.get() + name, T.alloc_local((math.prod(self.shape),), dtype, layout=None, annotations=ON_STACK)
        )
        if fill is not None:
            self.fill(fill)

    def _flat(self, index: Any) -> Expr:
        flat = 0
        for position, extent in zip(index if isinstance(index, tuple) else (index,), self.shape, strict=True):
            flat = flat * extent + position
        return flat

    def __getitem__(self, index: Any) -> Expr:
        return self._buffer[self._flat(index)]

    def __setitem__(self, index: Any, value: Expr) -> None:
        """A vector fills the elements from `index` on."""
        if is_constant(value) or DataType(self.dtype).lanes > 1:
            T.buffer_store(self._buffer, like(value, self.dtype), [self._flat(index)])
        else:
            T.buffer_store(self._buffer, as_expr(value), [ramp(self._flat(index), lanes_of(value))])

    def vector(self, index: Any, lanes: int) -> Expr:
        return self._buffer[ramp(self._flat(index), lanes)]

    def row(self, *index: Expr) -> list[Expr]:
        return [self[(*index, column)] for column in range(self.shape[-1])]

    def elements(self) -> list[Expr]:
        return [self._buffer[index] for index in range(math.prod(self.shape))]

    def fill(self, value: Expr) -> None:
        for index in range(math.prod(self.shape)):
            T.buffer_store(self._buffer, like(value, self.dtype), [index])


class Shared(Local):
    """An array of a block's threads, of a size that is fixed when the kernel is compiled."""

    def __init__(self, name: str, shape: int | tuple[int, ...], dtype: str = "float32") -> None:
        self.shape, self.dtype = (shape,) if isinstance(shape, int) else shape, dtype
        self._buffer = IRBuilder.name(
            name, T.alloc_buffer((math.prod(self.shape),), dtype, scope="shared", layout=None)
        )


class Cell:
    """A variable that can be assigned again."""

    def __init__(self, name: str, value: Expr, dtype: str | None = None) -> None:
        self._local = Local(name, 1, dtype or dtype_of(value), value)

    @property
    def value(self) -> Expr:
        return self._local[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._local[0] = value


def last_at_most(value: Expr, count: Expr, rising: Callable[[Expr], Expr]) -> Expr:
    """By bisection: the last index below `count` at which `rising` is at most `value`, or else 0."""
    low, high = Cell("low", 0), Cell("high", count)
    with repeat_while(high.value - low.value > 1):
        middle = let("middle", (low.value + high.value) >> 1)
        before = let("before", value < rising(middle))
        low.value, high.value = select(before, low.value, middle), select(before, middle, high.value)
    return low.value
