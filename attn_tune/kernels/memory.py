"""Arrays in global or shared memory, as a kernel sees them."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from tvm.ir import PointerType, PrimType
from tvm.tirx.script import builder as T

from attn_tune.kernels.emit import (
    Expr,
    all_of,
    as_expr,
    cast,
    guarded,
    is_constant,
    lanes_of,
    let,
    like,
    negate,
    ramp,
    select,
)
from attn_tune.problem.dtypes import FP8, item_bytes

# TVM's handling of the small floats differs from target to target, so they travel as bits and a dialect converts them.
STORAGE = {"float16": "uint16", "bfloat16": "uint16", FP8: "uint8", "bool": "uint8"}
UNBOUNDED = 2**60


class Binder(Protocol):
    """Stands in for pointers, in a kernel for a target that has none."""

    def present(self, memory: "Memory") -> Expr: ...

    def load(self, memory: "Memory", offset: Expr) -> Expr: ...

    def store(self, memory: "Memory", offset: Expr, value: Expr) -> None: ...


current_binder: ContextVar[Binder | None] = ContextVar("binder", default=None)


@dataclass(frozen=True)
class Memory:
    """Elements of one type behind a pointer. Offsets count elements, and are 64-bit wherever strides come in."""

    pointer: Expr
    dtype: str
    strides: tuple[Expr, ...] = ()
    base: Expr = 0
    scope: str = "global"
    optional: bool = False  # the pointer may be null

    @property
    def present(self) -> Expr:
        if self.optional and (binder := current_binder.get()):
            return binder.present(self)
        return negate(T.isnullptr(self.pointer)) if self.optional else True

    @property
    def storage(self) -> str:
        return STORAGE.get(self.dtype, self.dtype)

    def offset(self, *index: Expr) -> Expr:
        """Of an element, or with fewer indices, of the first element under them."""
        terms = [cast(i, "int64") * cast(stride, "int64") for i, stride in zip(index, self.strides, strict=False)]
        return sum(terms, cast(self.base, "int64"))

    def viewed_as(self, dtype: str) -> "Memory":
        return replace(self, dtype=dtype, strides=(), base=0)

    def _buffer(self) -> Expr:
        extent, align = (T.int64(UNBOUNDED),), item_bytes(self.dtype)
        return T.decl_buffer(extent, self.storage, data=self.pointer, scope=self.scope, align=align, layout=None)

    def load(self, offset: Expr, lanes: int = 1, aligned: bool = False) -> Expr:
        if binder := current_binder.get():
            assert lanes == 1
            return binder.load(self, offset)
        return self._buffer()[_span(offset, lanes, aligned)]

    def store(self, offset: Expr, value: Expr, aligned: bool = False) -> None:
        value = like(value, self.storage) if is_constant(value) else as_expr(value)
        if binder := current_binder.get():
            return binder.store(self, offset, value)
        T.buffer_store(self._buffer(), value, [_span(offset, lanes_of(value), aligned)])

    def address(self, offset: Expr) -> Expr:
        return T.address_of(self._buffer()[offset])


def _span(offset: Expr, lanes: int, aligned: bool) -> Expr:
    """TVM emits one wide access only when the index itself shows that it is a multiple of the width."""
    if aligned and lanes > 1 and not is_constant(offset):
        offset = (offset >> lanes.bit_length() - 1) * lanes
    return ramp(offset, lanes)


@dataclass(frozen=True)
class Indices:
    """An array of int32 or int64, as is known only at run time. Strides are int32, and count 32-bit words."""

    words: Memory
    wide: Expr = False

    @property
    def present(self) -> Expr:
        return self.words.present

    def _offset(self, *index: Expr) -> Expr:
        return let("offset", as_expr(sum(i * stride for i, stride in zip(index, self.words.strides, strict=True))))

    def fetch(self, *index: Expr, wanted: Expr = True) -> list[Expr]:
        """The low and high word. Nothing waits for the loads until `join` uses them."""
        offset = self._offset(*index)
        low = guarded(wanted, self.words.load(offset), 0)
        return [low, guarded(all_of(wanted, self.wide), self.words.load(offset + 1), 0)]

    @staticmethod
    def join(words: list[Expr]) -> Expr:
        """A value that is no int32 from 0 up comes out negative, so range checks catch it."""
        return words[0] | select(words[1] == 0, 0, -1)

    def at(self, *index: Expr) -> Expr:
        return self.join(self.fetch(*index))

    def at_or(self, default: Expr, *index: Expr) -> Expr:
        return select(self.present, self.join(self.fetch(*index, wanted=self.present)), default)

    def signed_or(self, default: Expr, *index: Expr) -> Expr:
        """For positions, which may be negative and address nothing."""
        return guarded(self.present, self.words.load(self._offset(*index)), default)


class Table(NamedTuple):
    """An index array's place in memory."""

    words: Memory
    rows: Expr
    row_words: Expr


def pointer_type(dtype: str) -> PointerType:
    return PointerType(PrimType(STORAGE.get(dtype, dtype)), "global")
