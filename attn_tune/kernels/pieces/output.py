"""From a row's final state to its output and log-sum-exp."""

from collections.abc import Callable

from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.dialect import Dialect, Floats, Place
from attn_tune.kernels.emit import (
    INFINITY,
    NAN,
    Expr,
    all_of,
    any_of,
    divide,
    lanes_of,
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


def _inverse(total: Expr) -> Expr:
    return let("factor", select(total == 0.0, 0.0, 1.0 / total))


def normalized(state: State) -> Floats:
    """Zeros for a row that saw no key."""
    factor = _inverse(state.total)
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


class RowEnd:
    """Finishes a row from its top and total: all that its columns have in common is worked out once."""

    def __init__(
        self, access: Access, dialect: Dialect, index: tuple[Expr, ...], top: Expr, total: Expr, scale: Expr
    ) -> None:
        self._access, self._dialect, self._index = access, dialect, index
        self.start = let("out", access.out.offset(*index))
        # The "sums" of these states are the factors of this launch's sums and of what `out` holds.
        states = [State(top, total, [let("scale", scale), 0.0])]
        if (lse := access.prefix_lse) is not None:
            states.append(finished(let("prefix_lse", lse.load(lse.offset(*index))), [0.0, 1.0]))
        if access.sinks is not None:
            states.append(State(access.sinks.at(dialect, index[-1]) * LOG2_E, 1.0, [0.0, 0.0]))
        self._state = combine(dialect, states)
        self._own, self._earlier = (let("factor", factor) for factor in normalized(self._state))

    @classmethod
    def of(cls, tile: Tile, dialect: Dialect, row: Expr, top: Expr, total: Expr) -> "RowEnd":
        scale = tile.access.v_scale.at(tile.sequence, tile.kv_head)
        return cls(tile.access, dialect, tile.row(row).index, top, total, scale)

    def leave_open(self, final: Expr, total: Expr) -> None:
        """Unless `final`, values are only divided by the `total`, and whoever merges them finishes the row."""
        self._own = let("factor", select(final, self._own, _inverse(total)))
        self._earlier = let("factor", select(final, self._earlier, 0.0))

    def values(self, column: Expr, sums: Floats) -> Floats:
        access, values = self._access, [value * self._own for value in sums]
        if access.prefix_lse is None:
            return values
        earlier = self._dialect.load_floats(
            access.out, self.start + column, sum(map(lanes_of, sums)), access.spec.aligned
        )
        return [value + other * self._earlier for value, other in zip(values, earlier, strict=True)]

    def store_lse(self, wanted: Expr) -> None:
        with when(all_of(wanted, self._access.lse.memory.present)):
            store_lse(self._access.lse, self._index, self._state)

    def store(self, column: Expr, sums: Floats) -> None:
        self._dialect.store_floats(
            self._access.out, self.start + column, self.values(column, sums), self._access.spec.aligned
        )
        self.store_lse(column == 0)


def store_row(tile: Tile, dialect: Dialect, row: Expr, column: Expr, state: State) -> None:
    RowEnd.of(tile, dialect, row, state.top, state.total).store(column, state.sums)


def store_or_send(
    tile: Tile, dialect: Dialect, row: Expr, column: Expr, state: State, send: Callable[[Expr, Expr, State], None]
) -> None:
    """To the output when the tile is whole. Else `send` takes the state to this partition's slot."""
    with when(tile.partition.count == 1):
        store_row(tile, dialect, row, column, state)
    if tile.access.split:
        with when(tile.partition.count > 1):
            send(row, column, state)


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
            end = RowEnd(
                access, dialect, (token, let("head", divide(part, parts))), let("top", spread(-INFINITY, 1)), total, 1.0
            )
            end.store(let("column", remainder(part, parts) * dialect.columns), sums)
