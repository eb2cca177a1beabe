"""Scratch and tables for a function whose caller can pass none, as TVM's runtime cannot.

A CPU function borrows them from TVM's workspace on each call. A GPU kernel needs its scratch as the last call left it,
so there the function keeps a block for each device and stream, which it prepares on first use and never frees.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.cuda import EMPTY
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.dialects.portable import PortableDialect
from attn_tune.kernels.dialects.workspace import allocate, release, static_word
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    all_of,
    cast,
    let,
    reinterpret,
    repeat_while,
    select,
    when,
)
from attn_tune.kernels.family import ceil_to
from attn_tune.kernels.memory import Memory, pointer_type

HOST, ALIGNMENT_WORDS = 1, 64
ENTRY = NEXT, STREAM, DEVICE, BLOCK = range(4)  # the 64-bit words of an entry in the list of blocks


class OwnMemory(NamedTuple):
    table: Memory
    counters: Memory
    partials: Memory


@contextmanager
def own_memory(
    dialect: Dialect, device_id: Expr, table: Sequence[int], floats: int = 0, words: int = 0
) -> Iterator[OwnMemory]:
    """`table` holds the given int32 values. `floats` and `words` are as from Tiling.scratch_size."""
    if isinstance(dialect, PortableDialect):  # whose kernels use no counters
        with dialect.borrowed(table, floats) as (values, partials):
            yield OwnMemory(values, values, partials)
        return
    counters_at = ceil_to(len(table), ALIGNMENT_WORDS)
    partials_at = counters_at + ceil_to(words, ALIGNMENT_WORDS)
    size = partials_at + floats
    if dialect.is_host:
        block = allocate(HOST, 0, 4 * size)
        _store_table(_at(block, "int32"), table)
    else:
        block = _block_of_stream(dialect, device_id, table, partials_at, size)
    yield OwnMemory(_at(block, "int32"), _at(block, "int32", counters_at), _at(block, "float32", partials_at))
    if dialect.is_host:
        release(HOST, 0, block)


def _at(address: Expr, dtype: str, words: int = 0) -> Memory:
    return Memory(let("own", reinterpret(pointer_type(dtype), address + cast(4 * words, "uint64"))), dtype)


def _store_table(memory: Memory, table: Sequence[int]) -> None:
    for index, word in enumerate(table):
        memory.store(index, word)


def _block_of_stream(dialect: Dialect, device_id: Expr, table: Sequence[int], partials_at: int, size: int) -> Expr:
    """The list takes no lock. An entry is whole before it joins, and one that is lost in a race is made again."""
    head = static_word("uint64")
    stream = T.call_extern("handle", "TVMFFIEnvGetStream", dialect.dlpack_device, device_id)
    owner = {STREAM: let("stream", reinterpret("uint64", stream)), DEVICE: cast(device_id, "uint64")}
    address, block = Cell("entry", head.load(0)), Cell("block", 0, "uint64")
    with repeat_while(all_of(address.value != 0, block.value == 0)):
        entry = _at(address.value, "uint64")
        block.value = select(all_of(*(entry.load(i) == value for i, value in owner.items())), entry.load(BLOCK), 0)
        address.value = entry.load(NEXT)
    with when(block.value == 0):
        block.value = allocate(dialect.dlpack_device, device_id, 4 * size)
        address.value = allocate(HOST, 0, 8 * len(ENTRY))
        entry, memory = _at(address.value, "uint64"), _at(block.value, "int32")
        for index, value in (owner | {NEXT: head.load(0), BLOCK: block.value}).items():
            entry.store(index, value)

        def prepare(index: Expr) -> None:
            with when(index == 0):
                _store_table(memory, table)
            with when(index >= len(table)):
                memory.viewed_as("uint32").store(index, select(index < partials_at, 0, cast(EMPTY, "uint32")))

        dialect.launch([dialect.elementwise(size, dialect.device.units, prepare)])
        head.store(0, address.value)
    return let("block", block.value)
