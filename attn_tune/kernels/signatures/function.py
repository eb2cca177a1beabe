"""Turns a signature's statements into a TIR function."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm.script.ir_builder import IRBuilder
from tvm.tirx import PrimFunc
from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.dialect import Dialect, Launch
from attn_tune.kernels.emit import require
from attn_tune.kernels.family import Tiling
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access


def build_function(symbol: str, dialect: Dialect, emit_body: Callable[[Dialect], None]) -> PrimFunc:
    with IRBuilder() as builder, T.prim_func():
        T.func_name(symbol)
        T.func_attr({"global_symbol": symbol})
        emit_body(dialect)
    return builder.get().with_attrs(dialect.attributes)


@contextmanager
def reporting_faults(dialect: Dialect, word: Memory) -> Iterator[Memory | None]:
    """Gives a CPU kernel a word in which to note a bad index, and fails the call afterwards if it did."""
    if not dialect.is_host:
        yield None
        return
    word.store(0, 0)
    yield word
    require(word.load(0) == 0, "an index or a length is outside its array")


def launches_of(tiling: Tiling, access: Access, dialect: Dialect) -> list[Launch]:
    return importlib.import_module(tiling.generator).generate(access, tiling, dialect)
