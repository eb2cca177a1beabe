"""The signatures of the steps around attention in TVM's PagedKVCache: splitting fused QKV, appending and merging."""

from dataclasses import dataclass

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
        given, lanes, columns = Unpacked(self.arguments, dialect), dialect.lanes, dialect.columns
        memories, tokens = given.memories, given.sizes["tokens"]
        require(cast(tokens, "int64") * self.heads * lanes < 2**30, "a call may merge at most 2^25 rows")

        def body(item: Expr) -> None:
            """A row belongs to lanes that run in step. Only the first reads its log-sum-exp, which it then replaces."""
            row, lane = let("row", divide(item, lanes)), let("lane", remainder(item, lanes))
            index = let("token", divide(row, self.heads)), let("head", remainder(row, self.heads))

            def top_of(lse: Memory) -> Expr:
                own = guarded(lane == 0, lse.load(lse.offset(*index)), 0.0)
                value = let("lse", bits_as(dialect.from_lane(bits_as(own, "int32"), 0), "float32"))
                return let("top", select(value == EMPTY_LSE, -INFINITY, value))

            parts = [(top_of(memories[f"lse{suffix}"]), memories[f"out{suffix}"]) for suffix in ("", "_other")]
            with stride_loop("column", lane * columns, self.dim, lanes * columns) as column:
                states = [
                    State(top, 1.0, dialect.load_floats(out, out.offset(*index) + column, columns, aligned=True))
                    for top, out in parts
                ]
                state, out = combine(dialect, states), memories["out"]
                dialect.store_floats(out, out.offset(*index) + column, normalized(state), aligned=True)
                with when(column == 0):
                    store_lse(LogSumExp(memories["lse"], 1.0, EMPTY_LSE), index, state)

        with when(tokens > 0):
            dialect.launch([dialect.elementwise(let("items", tokens * self.heads * lanes), self.units, body)])
