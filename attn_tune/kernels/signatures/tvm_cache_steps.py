"""The signatures of the steps around attention in TVM's PagedKVCache: splitting fused QKV, appending and merging."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from attn_tune.kernels.arguments import TOKENS, Arguments, TensorArgument
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import (
    INFINITY,
    Expr,
    bits_as,
    cast,
    divide,
    guarded,
    let,
    remainder,
    require,
    select,
    stride_loop,
    when,
)
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import LogSumExp
from attn_tune.kernels.pieces.output import normalized, store_lse
from attn_tune.kernels.pieces.softmax import State, combine
from attn_tune.kernels.programs import Program, Scatter
from attn_tune.kernels.scatter import scatter_tokens
from attn_tune.kernels.signatures.own_memory import own_memory
from attn_tune.kernels.signatures.tvm_cache import EMPTY_LSE, INT32, halves_of, pages_argument
from attn_tune.kernels.signatures.unpack import Unpacked

Index = tuple[Expr, Expr]  # a row's token and head


@dataclass(frozen=True)
class CacheSplit(Program):
    scatter: Scatter  # out of a fused tensor, into no pages
    units: int
    turns: tuple[int, ...] = ()

    @property
    def arguments(self) -> Arguments:
        qkv, *parts = self.scatter.arguments.tensors[:4]
        return Arguments((qkv, TensorArgument("positions", INT32, (TOKENS,)), *parts), {"apply_rope": "int64"}, True)

    def emit(self, dialect: Dialect) -> None:
        given, rotates = Unpacked(self.arguments, dialect), int(self.scatter.rotary_dim > 0)
        require(given.scalars["apply_rope"] == rotates, f"this kernel was built for an apply_rope of {rotates}")
        given.scalars |= {"units": self.units, "rope_factor": 1.0}
        if not rotates:
            scatter_tokens(self.scatter, dialect, given)
            return
        with own_memory(dialect, given.device_id, self.turns) as own:
            given.memories["rope_turns"] = own.table
            scatter_tokens(self.scatter, dialect, given)


@dataclass(frozen=True)
class CacheAppend(Program):
    scatter: Scatter  # out of k and v, into HND pages
    units: int

    @property
    def arguments(self) -> Arguments:
        scatter, (k, v, *_, slots) = self.scatter, self.scatter.arguments.tensors
        pages = pages_argument(scatter.dtype, scatter.kv_heads, scatter.head_dim, written=True)
        return Arguments((pages, k, v, slots), {}, True)

    def emit(self, dialect: Dialect) -> None:
        given = Unpacked(self.arguments, dialect)
        given.memories["k_pages"], given.memories["v_pages"] = halves_of(given.memories["pages"])
        given.scalars["units"] = self.units
        scatter_tokens(self.scatter, dialect, given)


@dataclass(frozen=True)
class CacheMerge(Program):
    """Joins a second result into the first, in place."""

    dtype: str
    heads: int
    dim: int
    units: int

    @property
    def arguments(self) -> Arguments:
        tensors = (
            TensorArgument(
                f"{name}{suffix}", (dtype,), (TOKENS, self.heads, *width), rows=bool(width), written=not suffix
            )
            for suffix in ("", "_other")
            for name, dtype, width in (("out", self.dtype, (self.dim,)), ("lse", "float32", ()))
        )
        return Arguments(tuple(tensors), {}, True)

    def emit(self, dialect: Dialect) -> None:
        given = Unpacked(self.arguments, dialect)
        merge, tokens = _Merge(self, dialect, given.memories), given.sizes["tokens"]
        threads = dialect.lanes if dialect.runs_in_step else self.dim // dialect.columns  # of a row
        most = 2**30 // threads
        require(cast(tokens, "int64") * self.heads < most, f"a call may merge at most {most:,} rows")
        steps = [(threads, merge.in_step)] if dialect.runs_in_step else [(threads, merge.columns), (1, merge.lse)]
        with when(tokens > 0):
            for each, step in steps:
                body = partial(self._in_row, each, step)
                dialect.launch([dialect.elementwise(let("items", tokens * self.heads * each), self.units, body)])

    def _in_row(self, threads: int, step: Callable[[Index, Expr], None], item: Expr) -> None:
        row, lane = let("row", divide(item, threads)), let("lane", remainder(item, threads))
        step((let("token", divide(row, self.heads)), let("head", remainder(row, self.heads))), lane)


@dataclass(frozen=True)
class _Merge:
    """A row's log-sum-exp may be replaced only when all of its threads have read it.

    Where they cannot be relied on to run in step, a second launch does that.
    """

    program: CacheMerge
    dialect: Dialect
    memories: dict[str, Memory]

    def in_step(self, index: Index, lane: Expr) -> None:
        """The first lane alone reads it."""
        dialect = self.dialect

        def shared(value: Expr) -> Expr:
            return bits_as(dialect.from_lane(bits_as(guarded(lane == 0, value, 0.0), "int32"), 0), "float32")

        tops, columns = self._tops(index, shared), dialect.columns
        with stride_loop("column", lane * columns, self.program.dim, dialect.lanes * columns) as column:
            state = self._join(index, column, tops)
            with when(column == 0):
                self._store_lse(index, state)

    def columns(self, index: Index, part: Expr) -> None:
        self._join(index, part * self.dialect.columns, self._tops(index))

    def lse(self, index: Index, _: Expr) -> None:
        self._store_lse(index, combine(self.dialect, [State(top, 1.0, []) for top in self._tops(index)]))

    def _tops(self, index: Index, read: Callable[[Expr], Expr] = lambda value: value) -> list[Expr]:
        lses = (self.memories[name] for name in ("lse", "lse_other"))
        values = (let("lse", read(lse.load(lse.offset(*index)))) for lse in lses)
        return [let("top", select(value == EMPTY_LSE, -INFINITY, value)) for value in values]

    def _join(self, index: Index, column: Expr, tops: list[Expr]) -> State:
        dialect, outs = self.dialect, [self.memories[name] for name in ("out", "out_other")]
        states = [
            State(top, 1.0, dialect.load_floats(out, out.offset(*index) + column, dialect.columns, aligned=True))
            for top, out in zip(tops, outs, strict=True)
        ]
        state = combine(dialect, states)
        dialect.store_floats(outs[0], outs[0].offset(*index) + column, normalized(state), aligned=True)
        return state

    def _store_lse(self, index: Index, state: State) -> None:
        store_lse(LogSumExp(self.memories["lse"], 1.0, EMPTY_LSE), index, state)
