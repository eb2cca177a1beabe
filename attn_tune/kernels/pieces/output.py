"""From a row's final state to its output and log-sum-exp."""

from dataclasses import replace

from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.dialect import Dialect, Floats, Place
from attn_tune.kernels.emit import (
    INFINITY,
    NAN,
    Expr,
    all_of,
    any_of,
    divide,
    let,
    remainder,
    select,
    spread,
    stride_loop,
    when,
)
from attn_tune.kernels.pieces.access import Access, LogSumExp
from attn_tune.kernels.pieces.scores import LOG2_E
from attn_tune.kernels.pieces.softmax import State, base_of, combine
from attn_tune.kernels.pieces.tile import Tile


def normalized(state: State, scale: Expr = 1.0) -> Floats:
    """Zeros for a row that saw no key."""
    factor = let("factor", select(state.total == 0.0, 0.0, scale / state.total))
    return [value * factor for value in state.sums]


def finished(lse: Expr, out: Floats) -> State:
    """A result, as a state again. Other libraries leave anything in the output of a row that saw no key."""
    empty = let("empty", lse == -INFINITY)
    return State(lse * LOG2_E, select(empty, 0.0, 1.0), [select(empty, 0.0, value) for value in out])


def store_lse(lse: LogSumExp, index: tuple[Expr, ...], state: State) -> None:
    value = select(state.total == 0.0, lse.empty, (base_of(state.top) + T.log2(state.total)) * lse.unit)
    lse.memory.store(lse.memory.offset(*index), value)


def poisoned(access: Access, total: Expr, bad: Expr) -> Expr:
    """A row's total, made NaN if an index was outside its array. The NaN reaches the whole row through any merge."""
    if access.fault is not None and bad is not False:
        with when(bad):
            access.fault.store(0, 1)
    return let("total", select(bad, NAN, total))


def store_row(tile: Tile, dialect: Dialect, row: Expr, column: Expr, state: State) -> None:
    scale = tile.access.v_scale.at(tile.sequence, tile.kv_head)
    _store(tile.access, dialect, tile.row(row).index, column, state, scale)


def _store(access: Access, dialect: Dialect, index: tuple[Expr, ...], column: Expr, state: State, scale: Expr) -> None:
    out = let("out", access.out.offset(*index) + column)
    if access.prefix_lse is not None:
        earlier = dialect.load_floats(access.out, out, dialect.columns, access.spec.aligned)
        prefix = finished(let("prefix_lse", access.prefix_lse.load(access.prefix_lse.offset(*index))), earlier)
        state, scale = combine(dialect, [replace(state, sums=[x * scale for x in state.sums]), prefix]), 1.0
    if access.sinks is not None:
        sink = State(access.sinks.at(dialect, index[-1]) * LOG2_E, 1.0, [0.0] * len(state.sums))
        state = combine(dialect, [state, sink])
    dialect.store_floats(access.out, out, normalized(state, scale), access.spec.aligned)
    with when(all_of(column == 0, access.lse.memory.present)):
        store_lse(access.lse, index, state)


def fill_padding(access: Access, dialect: Dialect, place: Place, broken: Expr) -> None:
    """Rows of q outside q_indptr see no key. If q_indptr is `broken`, all rows become NaN."""
    if not access.queries.listed:
        return
    spec, used = access.spec, access.queries.used()
    owned = let("owned", select(broken, 0, used.length))
    with stride_loop("padding", place.block, access.queries.tokens - owned, place.blocks) as padding:
        token = let("token", select(padding < used.start, padding, padding + owned))
        total = poisoned(access, 0.0, any_of(broken, used.bad))
        parts = spec.v_dim // dialect.columns
        with stride_loop("part", place.thread, spec.q_heads * parts, place.threads) as part:
            sums = [zero + total for zero in dialect.zeros()]  # TVM would fold a constant 0 times NaN to 0
            state = State(let("top", spread(-INFINITY, 1)), total, sums)
            column = let("column", remainder(part, parts) * dialect.columns)
            _store(access, dialect, (token, let("head", divide(part, parts))), column, state, 1.0)
