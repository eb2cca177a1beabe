"""split_qkv and append_kv: bias, RoPE and log-n scaling of new tokens, and their way into the cache, in one launch."""

from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.dialect import Dialect, Floats
from attn_tune.kernels.emit import (
    Expr,
    any_of,
    below,
    cast,
    divide,
    let,
    loop,
    maximum,
    minimum,
    remainder,
    require,
    select,
    when,
)
from attn_tune.kernels.memory import Indices
from attn_tune.kernels.pieces.access import CacheScale
from attn_tune.kernels.pieces.rope import Rotator
from attn_tune.kernels.programs import Scatter
from attn_tune.kernels.signatures.native import by_token_and_head
from attn_tune.kernels.signatures.unpack import Unpacked

COLUMNS = 8  # of one row, for one thread


def emit_scatter(program: Scatter, dialect: Dialect) -> None:
    scatter_tokens(program, dialect, Unpacked(program.arguments, dialect))


def scatter_tokens(program: Scatter, dialect: Dialect, given: Unpacked) -> None:
    scatter = _Scatter(program, dialect, given)
    shapes = {
        "q": (program.q_heads, program.head_dim),
        "k": (program.kv_heads, program.head_dim),
        "v": (program.kv_heads, program.v_dim),
    }
    per_token = sum(heads * width // COLUMNS for heads, width in shapes.values())
    require(cast(given.sizes["tokens"], "int64") * per_token < 2**30, "a call may move at most 2^33 elements")

    def body(item: Expr) -> None:
        token = let("token", divide(item, per_token))
        part, first_part, first_head = let("part", item - token * per_token), 0, 0
        for name, (heads, width) in shapes.items():
            parts = width // COLUMNS
            if heads:
                with when(below(part - first_part, heads * parts)):
                    head, column = divide(part - first_part, parts), remainder(part - first_part, parts) * COLUMNS
                    scatter.move(name, token, let("head", head), first_head, let("column", column))
            first_part, first_head = first_part + heads * parts, first_head + heads

    with when(given.sizes["tokens"] > 0):
        if program.pages and dialect.is_host:
            scatter.check_slots()
        dialect.launch([dialect.elementwise(given.sizes["tokens"] * per_token, given.scalars["units"], body)])


class _Scatter:
    def __init__(self, program: Scatter, dialect: Dialect, given: Unpacked) -> None:
        self._program, self._dialect, self._given, self._memories = program, dialect, given, given.memories
        if "positions" in given.memories:
            self._positions = given.indices("positions")
        if pages := program.pages:
            self._slots = given.indices("slots")
            self._capacity = let(
                "capacity", cast(minimum(cast(given.sizes["pages"], "int64") * pages.page_size, 2**31 - 1), "int32")
            )
            self._pages = {name: by_token_and_head(given.memories[f"{name}_pages"], pages.kv_layout) for name in "kv"}

    def check_slots(self) -> None:
        """Before anything is written."""
        with loop("token", self._given.sizes["tokens"]) as token:
            words = self._slots.fetch(token)
            skipped = select(self._slots.wide, words[1] < 0, words[0] < 0)
            require(any_of(skipped, below(Indices.join(words), self._capacity)), "a slot is outside the cache")

    def move(self, name: str, token: Expr, head: Expr, first_head: int, column: Expr) -> None:
        program, dialect, aligned = self._program, self._dialect, self._program.aligned
        rows = self._memories[name]
        if program.q_heads:
            values = self._transformed(name, token, first_head + head, column)
            dialect.store_floats(rows, rows.offset(token, head) + column, values, aligned)
        else:
            values = dialect.load_floats(rows, rows.offset(token, head) + column, COLUMNS, aligned)
        if program.pages is None or name == "q":
            return
        slot, pages, page_size = let("slot", self._slots.at(token)), self._pages[name], program.pages.page_size
        with when(below(slot, self._capacity)):
            if program.fp8:
                scale = let(
                    "scale",
                    CacheScale(self._given.scalars[f"{name}_scale"], self._memories[f"{name}_scales"]).at(token, head),
                )
                values = [value / scale for value in values]
            dialect.store_floats(
                pages, pages.offset(divide(slot, page_size), remainder(slot, page_size), head) + column, values, aligned
            )

    def _transformed(self, name: str, token: Expr, fused_head: Expr, column: Expr) -> Floats:
        program, dialect, qkv, scalars = self._program, self._dialect, self._memories["qkv"], self._given.scalars
        start = qkv.offset(token) + fused_head * program.head_dim if program.flat else qkv.offset(token, fused_head)

        def load(first: Expr, count: int) -> Floats:
            values = dialect.load_floats(qkv, start + first, count, program.aligned)
            if not program.bias:
                return values
            bias = dialect.load_floats(
                self._memories["bias"], fused_head * program.head_dim + first, count, program.aligned
            )
            return [value + term for value, term in zip(values, bias, strict=True)]

        def position(pair: Expr | None) -> Expr:
            if not program.same_axis:
                return self._positions.signed_or(token, token)
            axis = 0 if pair is None else minimum(self._memories["rope_axes"].load(pair), self._given.sizes["axes"] - 1)
            return self._positions.signed_or(0, axis, token)

        if program.rotary_dim and name != "v":
            rotator = Rotator(
                dialect,
                self._memories["rope_turns"],
                scalars["rope_factor"],
                program.rotary_dim,
                program.rope_interleaved,
            )
            values = rotator.columns(load, column, COLUMNS, position, program.same_axis)
        else:
            values = load(column, COLUMNS)
        if program.logn and name == "q":
            seen = maximum(cast(position(None) + 1, "float32"), scalars["logn_length"])
            factor = let("logn", T.log2(seen) / T.log2(scalars["logn_length"]))
            values = [value * factor for value in values]
        return values
