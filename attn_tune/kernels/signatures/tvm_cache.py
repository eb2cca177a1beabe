"""The signatures with which TVM's PagedKVCache calls its attention kernels.

Pages are [pages, 2, kv_heads, page_size, dim], or [pages, page_size, dim] for MLA. They are listed in CSR form, with
the length of each sequence's last page. The log-sum-exp is in base 2, and -50000 for an empty row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attn_tune.kernels.arguments import BATCH, OFFSETS, PAGES, TOKENS, Arguments, Size, TensorArgument
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import Expr, all_of, any_of, below, divide, guarded, let, maximum, negate, require, select
from attn_tune.kernels.memory import Indices, Memory
from attn_tune.kernels.pieces.access import Access, LogSumExp, Mask, Rotation
from attn_tune.kernels.pieces.keys import MAX_KEYS, Keys, PagedKeys, RaggedKeys
from attn_tune.kernels.pieces.queries import Extent, Queries
from attn_tune.kernels.programs import Program
from attn_tune.kernels.signatures.native import by_token_and_head
from attn_tune.kernels.signatures.routes import PlacedQueries, Route, emit_routes
from attn_tune.kernels.signatures.unpack import Unpacked
from attn_tune.problem.spec import Spec

EMPTY_LSE = -50000.0
PAGE_SIZE = 16  # TVM's other kernels fix it
INT32 = ("int32",)
TREES = (
    TensorArgument("tree_indptr", INT32, (Size("trees", 1),)),
    TensorArgument("tree_order", INT32, (Size("nodes"), 2)),
)
LENGTH_ARRAYS = ("q_indptr", "kv_indptr", "page_indptr", "length_info", "page_values")


def pages_argument(dtype: str, kv_heads: int, head_dim: int, written: bool = False) -> TensorArgument:
    return TensorArgument("pages", (dtype,), (PAGES, 2, kv_heads, PAGE_SIZE, head_dim), rows=True, written=written)


def halves_of(pages: Memory) -> tuple[Memory, Memory]:
    """The keys and the values, each in the HND layout."""
    page_stride, half_stride, *inner = pages.strides
    k = replace(pages, strides=(page_stride, *inner))
    return k, replace(k, base=half_stride)


class _CacheCall(Unpacked):
    """The paged tree kernel takes its trees after the scalars, so its table lists them as such."""

    def __init__(self, arguments: Arguments, dialect: Dialect) -> None:
        super().__init__(arguments, dialect)
        for tensor in TREES:
            if tensor.name in self.scalars:
                self._unpack(tensor, self.scalars.pop(tensor.name))


@dataclass(frozen=True)
class CacheAttention(Program):
    """The spec says which of the cache's kernels it is: ragged or paged, decode, with a tree as its mask, or MLA."""

    spec: Spec
    routes: tuple[Route, ...]
    units: int
    sliding: bool = False  # the spec's pages are then 1 long: consecutive keys may lie apart
    layer_window: int = 0  # of a sliding prefill that is called as causal
    turns: tuple[int, ...] = ()  # of inline RoPE

    @property
    def arguments(self) -> Arguments:
        spec = self.spec
        causal = {} if spec.decode or spec.mask else {"causal": "int32"}
        rope = {} if spec.v_in_k else {"rotary_mode": "int32", "rope_scale": "float32", "rope_theta": "float32"}
        late = {tensor.name: "handle" for tensor in TREES if spec.paged and spec.mask}
        return Arguments(tuple(self._tensors()), causal | rope | {"sm_scale": "float32"} | late, spec.aligned)

    def _tensors(self) -> Iterator[TensorArgument]:
        spec, floats, tokens = self.spec, (self.spec.dtype,), BATCH if self.spec.decode else TOKENS
        positions, offsets = (
            TensorArgument("q_positions", INT32, (tokens,)),
            TensorArgument("k_offsets", INT32, (BATCH,)),
        )
        yield TensorArgument("q", floats, (tokens, spec.q_heads, spec.head_dim), rows=True)
        if not spec.decode:
            yield TensorArgument("q_indptr", INT32, (OFFSETS,))
        if spec.paged:
            latents = TensorArgument("pages", floats, (PAGES, PAGE_SIZE, spec.head_dim), rows=True)
            yield latents if spec.v_in_k else pages_argument(spec.dtype, spec.kv_heads, spec.head_dim)
            yield TensorArgument("page_indptr", INT32, (OFFSETS,))
            yield TensorArgument("page_values", INT32, (Size("listed_pages"),))
            yield TensorArgument("length_info", INT32, (3, BATCH) if self.sliding else (BATCH,))
            yield from () if spec.v_in_k else (offsets, positions)
        else:
            for name, width in (("k", spec.head_dim), ("v", spec.v_dim)):
                yield TensorArgument(name, floats, (Size("kv_tokens"), spec.kv_heads, width), rows=True)
            yield TensorArgument("kv_indptr", INT32, (OFFSETS,))
            yield from (positions, *TREES) if spec.mask else (positions, offsets)
        yield TensorArgument("out", floats, (tokens, spec.q_heads, spec.v_dim), rows=True, written=True)
        yield TensorArgument("lse", ("float32",), (tokens, spec.q_heads), written=True)

    def emit(self, dialect: Dialect) -> None:
        spec, given = self.spec, _CacheCall(self.arguments, dialect)
        memories, scalars, batch = given.memories, given.scalars, given.sizes["batch"]
        if "rotary_mode" in scalars:
            mode = int(spec.rotary_dim > 0)
            require(scalars["rotary_mode"] == mode, f"this kernel was built for a rotary_mode of {mode}")
        rotation = None
        if spec.rotary_dim:
            rotation = Rotation(Memory(None, "int32"), 1.0, given.indices("q_positions"), given.indices("k_offsets"))
        keys = self._keys(given)
        access = Access(
            spec,
            self._queries(given),
            keys,
            memories["q"],
            *self._k_and_v(given),
            memories["out"],
            LogSumExp(memories["lse"], 1.0, EMPTY_LSE),
            scalars["sm_scale"],
            self.units,
            tables=tuple(given.table(name) for name in LENGTH_ARRAYS if name in memories),
            window=let("window", select(scalars["causal"] > 0, self.layer_window, MAX_KEYS)) if spec.window else None,
            mask=_tree_mask(given) if spec.mask else None,
            rotation=rotation,
        )
        emit_routes(self.routes, dialect, given, access, divide(keys.capacity, maximum(batch, 1)), self.turns)

    def _queries(self, given: Unpacked) -> Queries:
        batch = given.sizes["batch"]
        if self.spec.decode:
            return Queries(batch, batch)

        def place(q_len: Expr, kv_len: Expr) -> Expr:
            """Queries that follow all the keys see them all, so the causal kernel also serves calls that are not."""
            if self.spec.mask:
                return kv_len - q_len
            return kv_len if self.spec.window else kv_len - select(given.scalars["causal"] > 0, q_len, 0)

        return PlacedQueries(batch, given.sizes["tokens"], indptr=given.indices("q_indptr"), place=place)

    def _k_and_v(self, given: Unpacked) -> tuple[Memory, Memory]:
        memories, spec = given.memories, self.spec
        if spec.v_in_k:
            page_stride, token_stride, _ = memories["pages"].strides
            latents = by_token_and_head(replace(memories["pages"], strides=(page_stride, token_stride, 0, 1)), "NHD")
            return latents, latents
        k, v = halves_of(memories["pages"]) if spec.paged else (memories["k"], memories["v"])
        return by_token_and_head(k, spec.kv_layout), by_token_and_head(v, spec.kv_layout)

    def _keys(self, given: Unpacked) -> Keys:
        if not self.spec.paged:
            return RaggedKeys(given.sizes["kv_tokens"], given.indices("kv_indptr"))
        info = given.indices("length_info")

        def length(sequence: Expr, own_pages: Expr) -> Expr:
            last = info.at(0, sequence) if self.sliding else info.at(sequence)
            return select(own_pages > 0, (own_pages - 1) * PAGE_SIZE + last, 0)

        table, indptr = given.indices("page_values"), given.indices("page_indptr")
        layout = PAGE_SIZE, given.sizes["pages"], table, given.sizes["listed_pages"], length, indptr
        return _SlidKeys(*layout, info=info) if self.sliding else PagedKeys(*layout)


@dataclass(frozen=True, kw_only=True)
class _SlidKeys(PagedKeys):
    """A sequence's pages hold its sinks, then keys that have slid out of its window, then the window."""

    info: Indices  # its rows 1 and 2: where the window starts in those pages, and the number of sinks

    def extent(self, sequence: Expr) -> Extent:
        """`start` also carries the sinks and the gap after them."""
        stored = super().extent(sequence)
        window_at, sinks = (let("slid", select(stored.length > 0, self.info.at(row, sequence), 0)) for row in (1, 2))
        good = let("good", all_of(sinks >= 0, sinks <= window_at, window_at <= stored.length))
        gap = let("gap", select(good, window_at - sinks, stored.length))
        return Extent((stored.start, sinks, gap), let("length", stored.length - gap), any_of(stored.bad, negate(good)))

    def run_length(self, keys: int) -> int:
        return 1

    @staticmethod
    def _stored(extent: Extent, key: Expr) -> tuple[Extent, Expr]:
        start, sinks, gap = extent.start
        return Extent(start, extent.length + gap), let("stored_key", key + select(key < sinks, 0, gap))

    def look_up(self, extent: Extent, key: Expr, wanted: Expr = True) -> list[Expr]:
        return super().look_up(*self._stored(extent, key), wanted)

    def locate(self, sequence: Expr, extent: Extent, key: Expr, entry: list[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        return super().locate(sequence, *self._stored(extent, key), entry)


class _Differences(Indices):
    """Lengths, from offsets."""

    def at_or(self, default: Expr, *index: Expr) -> Expr:
        return self.at(index[0] + 1) - self.at(index[0])


def _tree_mask(given: Unpacked) -> Mask:
    """A tree's nodes are its sequence's last keys. Each has its number in depth-first order and its subtree's end."""
    indptr, order, nodes = given.indices("tree_indptr"), given.memories["tree_order"], given.sizes["nodes"]
    require(given.sizes["trees"] >= given.sizes["batch"], "tree_indptr must have a tree for each sequence")

    def sees(sequence: Expr, query: Expr, key: Expr) -> Expr:
        root = let("root", indptr.at(sequence))
        number, first, end = (
            guarded(below(root + node, nodes), order.load(order.offset(root + node, column)), 0)
            for node, column in ((query, 0), (key, 0), (key, 1))
        )
        return all_of(number >= first, number < end)

    return Mask(order, nodes, _Differences(indptr.words, indptr.wide), sees)
