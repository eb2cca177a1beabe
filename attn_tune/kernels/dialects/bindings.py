"""Tensors as bound buffers of 32-bit words, for targets whose kernels have no pointers to do arithmetic on.

A kernel gets each tensor as a buffer and a byte offset, which is negative if the tensor is absent. How a buffer is
declared depends on all of its accesses, so the body is generated with placeholders, and those are replaced afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx.script import builder as T

from attn_tune.kernels.addresses import WORD_BYTES
from attn_tune.kernels.arguments import ALIGNED_ROWS
from attn_tune.kernels.emit import (
    Expr,
    all_of,
    any_of,
    as_expr,
    bits_as,
    cast,
    emit,
    let,
    pick,
    reinterpret,
    require,
    widened,
)
from attn_tune.kernels.memory import Memory, pointer_type
from attn_tune.problem.dtypes import item_bytes

LOAD, STORE = "attn_tune_load", "attn_tune_store"
MOST_WORDS = 4


class Host(Protocol):
    """How host code finds buffers. Each comes as an address, and a tensor's start in it as the kernel takes it."""

    def buffers_of(self, memories: Sequence[Memory], written: int) -> list[tuple[Expr, Expr]]:
        """Each tensor's own, and its start. The kernel writes to the first `written`."""

    def gathered(self, memories: Sequence[Memory]) -> tuple[Expr, list[Expr]]:
        """One with a copy of them all, and their starts."""


@dataclass
class _Tensor:
    memory: Memory
    start: tirx.Var  # in bytes, within its buffer
    width: int = MOST_WORDS  # of the buffer's elements: the words of its narrowest access
    written: bool = False
    buffer: Expr = None


def _quotient(value: Expr, by: int) -> Expr:
    """Of a multiple of `by`. Terms that show it are divided one by one, so that constants stay constants."""

    def exact(term: Expr) -> Expr | None:
        if isinstance(term, tirx.IntImm) and term.value % by == 0:
            return tirx.const(term.value // by, term.ty.dtype)
        if isinstance(term, tirx.Mul) and (factor := exact(term.b)) is not None:
            return term.a * factor
        if isinstance(term, tirx.Add) and (first := exact(term.a)) is not None:
            return None if (second := exact(term.b)) is None else first + second
        if isinstance(term, tirx.Cast) and (inner := exact(term.value)) is not None:
            return inner.astype(term.ty.dtype)
        return None

    shown = value if by == 1 else exact(as_expr(value))
    return value >> by.bit_length() - 1 if shown is None else shown


class Bindings:
    """Of one kernel. Past `most`, the tensors that are only read are copied into one buffer before the launch."""

    def __init__(self, offset_type: str, most: int) -> None:
        self._offset_type, self._most = offset_type, most
        self._tensors: list[_Tensor] = []

    def _number(self, memory: Memory) -> int:
        for number, tensor in enumerate(self._tensors):
            if tensor.memory.pointer.same_as(memory.pointer):
                return number
        self._tensors.append(_Tensor(memory, tirx.Var(f"{memory.pointer.name}_start", self._offset_type)))
        return len(self._tensors) - 1

    def _start(self, memory: Memory) -> Expr:
        return self._tensors[self._number(memory)].start

    def _place(self, memory: Memory, offset: Expr, words: int) -> tuple[int, Expr]:
        """The tensor's number, and the index of the run of `words` words that starts at element `offset`."""
        number, size = self._number(memory), words * WORD_BYTES
        tensor = self._tensors[number]
        tensor.width = min(tensor.width, words)
        return number, _quotient(tensor.start, size) + _quotient(as_expr(offset), size // item_bytes(memory.dtype))

    def load_words(self, memory: Memory, offset: Expr, count: int) -> list[Expr]:
        """One, two or four, from an address that is a multiple of their size."""
        number, index = self._place(memory, offset, count)
        words = let("words", T.call_extern(widened("uint32", count), LOAD, number, let("index", index)))
        return [words] if count == 1 else [pick([words], [i]) for i in range(count)]

    def store_words(self, memory: Memory, offset: Expr, words: Expr, count: int) -> None:
        number, index = self._place(memory, offset, count)
        self._tensors[number].written = True
        emit(T.call_extern("int32", STORE, number, let("index", index), let("words", words)))

    def present(self, memory: Memory) -> Expr:
        return self._start(memory) >= 0

    def load(self, memory: Memory, offset: Expr) -> Expr:
        """One expression, since a caller may guard it. A narrow element comes as the low bits of a uint32."""
        if (size := item_bytes(memory.dtype)) == WORD_BYTES:
            word = T.call_extern("uint32", LOAD, *self._place(memory, offset, 1))
            return bits_as(word, "float32") if memory.dtype == "float32" else cast(word, memory.dtype)
        byte = self._start(memory) + offset * size
        number, _ = self._place(memory, 0, 1)
        word = T.call_extern("uint32", LOAD, number, byte >> 2)
        return word >> cast((byte & 3) * 8, "uint32") & 256**size - 1

    def store(self, memory: Memory, offset: Expr, value: Expr) -> None:
        self.store_words(memory, offset, bits_as(let("value", value), "uint32"), 1)

    def pass_tensors(self, host: Host) -> list[tuple[Expr, list[_Tensor]]]:
        """In host code. Gives each buffer with the tensors that are in it."""
        ranked = sorted(self._tensors, key=lambda x: (not x.written, -x.width, x.memory.dtype == "int32"))
        count = len(ranked) if len(ranked) <= self._most else self._most - 1
        own, rest, buffers = ranked[:count], ranked[count:], []
        found = host.buffers_of([tensor.memory for tensor in own], sum(tensor.written for tensor in own))
        for tensor, (address, start) in zip(own, found, strict=True):
            T.add_to_parent(tirx.Bind(tensor.start, start))
            if tensor.written:
                self._require_whole_words(tensor)
            buffers.append((_handle(f"{tensor.memory.pointer.name}_words", address, tensor.width), [tensor]))
        if rest:
            address, starts = host.gathered([tensor.memory for tensor in rest])
            for tensor, start in zip(rest, starts, strict=True):
                assert not tensor.written
                T.add_to_parent(tirx.Bind(tensor.start, start))
                tensor.width = 1
            buffers.append((_handle("gathered", address, 1), rest))
        return buffers

    @staticmethod
    def _require_whole_words(tensor: _Tensor) -> None:
        """Two threads cannot store to the halves of one word."""
        if (size := item_bytes(tensor.memory.dtype)) < WORD_BYTES:
            strides = (any_of(x == 1, (x * size & WORD_BYTES - 1) == 0) for x in tensor.memory.strides)
            require(
                all_of((tensor.start & WORD_BYTES - 1) == 0, *strides),
                f"{tensor.memory.pointer.name} must {ALIGNED_ROWS} {WORD_BYTES} bytes",
            )

    def resolved(self, body: tirx.Stmt, buffers: list[tuple[Expr, list[_Tensor]]]) -> tirx.Stmt:
        """In the kernel: declares the buffers, and gives `body` with its accesses going to them."""
        for handle, tensors in buffers:
            extent, dtype = (2**31 - 1,), widened("uint32", tensors[0].width)
            buffer = T.decl_buffer(extent, dtype, data=handle, align=WORD_BYTES * tensors[0].width, layout=None)
            for tensor in tensors:
                tensor.buffer = buffer
        return tvm_ffi.structural_map(body, [(ir.Call, self._resolved_load), (tirx.Evaluate, self._resolved_store)])

    def _elements(self, call: Expr, words: int) -> tuple[_Tensor, list[Expr]]:
        tensor = self._tensors[call.args[1].value]
        parts = words // tensor.width
        return tensor, [call.args[2] * parts + part for part in range(parts)]

    def _resolved_load(self, call: Expr) -> Expr:
        if not _is_call_of(call, LOAD):
            return call
        tensor, indices = self._elements(call, words := call.ty.dtype.lanes)
        parts = [as_expr(tensor.buffer[index]) for index in indices]
        return parts[0] if len(parts) == 1 else pick(parts, range(words))

    def _resolved_store(self, statement: tirx.Evaluate) -> tirx.Stmt:
        if not _is_call_of(call := statement.value, STORE):
            return statement
        words = call.args[3]
        tensor, indices = self._elements(call, words.ty.dtype.lanes)
        if len(indices) == 1:
            return tirx.BufferStore(tensor.buffer, words, indices)
        parts = (pick([words], range(i * tensor.width, (i + 1) * tensor.width)) for i in range(len(indices)))
        return tirx.SeqStmt([tirx.BufferStore(tensor.buffer, x, [i]) for x, i in zip(parts, indices, strict=True)])


def _handle(name: str, address: Expr, width: int) -> Expr:
    return let(name, reinterpret(pointer_type(widened("uint32", width)), address))


def _is_call_of(call: Expr, name: str) -> bool:
    return isinstance(call, ir.Call) and len(call.args) > 0 and getattr(call.args[0], "value", None) == name
