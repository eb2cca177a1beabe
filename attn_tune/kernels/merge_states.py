"""Joins attention results over different keys, by their log-sum-exp."""

import math

from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import Expr, cast, divide, let, remainder, require, when
from attn_tune.kernels.pieces.access import LogSumExp
from attn_tune.kernels.pieces.output import finished, normalized, store_lse
from attn_tune.kernels.pieces.softmax import State, combine, combine_in_loop
from attn_tune.kernels.programs import MergeStates
from attn_tune.kernels.signatures.unpack import Unpacked


def emit_merge_states(program: MergeStates, dialect: Dialect) -> None:
    given = Unpacked(program.arguments, dialect)
    memories = given.memories
    extents = [
        *(given.sizes[name] for name in ("batch", "tokens", "heads")[-program.rank :]),
        program.dim // dialect.columns,
    ]
    count = let("count", math.prod(cast(extent, "int64") for extent in extents))
    require(count < 2**30, "a call may merge at most 2^32 elements")

    def body(item: Expr) -> None:
        index: list[Expr] = []
        for extent in reversed(extents):
            index.insert(0, let("index", remainder(item, extent)))
            item = let("item", divide(item, extent))
        row, column = tuple(index[:-1]), index[-1] * dialect.columns

        def load(suffix: str, *part: Expr) -> State:
            outs, lses = memories[f"outs{suffix}"], memories[f"lses{suffix}"]
            lse = let("lse", lses.load(lses.offset(*part, *row)))
            values = dialect.load_floats(outs, outs.offset(*part, *row) + column, dialect.columns, program.aligned)
            return finished(lse, values)

        if program.parts:
            state = combine(dialect, [load(suffix) for suffix in program.suffixes])
        else:
            state = combine_in_loop(dialect, given.sizes["parts"], lambda part: load("", part))
        out = memories["out"]
        dialect.store_floats(out, out.offset(*row) + column, normalized(state), program.aligned)
        with when(column == 0):
            store_lse(LogSumExp(memories["lse"], math.log(2)), row, state)

    with when(count > 0):
        dialect.launch([dialect.elementwise(let("items", cast(count, "int32")), given.scalars["units"], body)])
