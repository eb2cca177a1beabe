"""The arguments of compiled kernels, as tables.

The runtime checks a call against a table to give a clear error, and the same table generates the kernel's own checks,
which guard callers that are not Python.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from attn_tune.problem.spec import Spec

INDEX_DTYPES = ("int32", "int64")
ALIGNED_ROWS = "have rows that start at multiples of"  # in a rejection, after which a call tries its unaligned spec


@dataclass(frozen=True)
class Size:
    """A run-time extent, `plus` more than its name. The first argument that has the name gives it its value."""

    name: str
    plus: int = 0

    def __str__(self) -> str:
        return f"{self.name} + {self.plus}" if self.plus else self.name


@dataclass(frozen=True)
class TensorArgument:
    name: str
    dtypes: tuple[str, ...]
    shape: tuple[int | Size, ...]
    optional: bool = False
    rows: bool = False  # the last axis is contiguous, and rows are aligned if the kernel was built for that
    written: bool = False
    broadcasts: bool = False  # axes may be missing in front, or be 1 long
    if_absent: tuple[str, str] | None = None  # two sizes that must then be equal

    @property
    def needs(self) -> str:
        shape = f"[{', '.join(map(str, self.shape))}]"
        return f"{' or '.join(self.dtypes)} {'that broadcasts to' if self.broadcasts else 'of shape'} {shape}"


@dataclass(frozen=True)
class Arguments:
    """In the order of the call: the tensors, then the scalars."""

    tensors: tuple[TensorArgument, ...]
    scalars: dict[str, str]  # name: dtype
    aligned: bool

    @property
    def names(self) -> list[str]:
        return [*(tensor.name for tensor in self.tensors), *self.scalars]


BATCH, TOKENS, PAGES = Size("batch"), Size("tokens"), Size("pages")
OFFSETS, Q_LEN, KV_LEN = Size("batch", 1), Size("q_len"), Size("kv_len")


def page_axes(kv_layout: str, page_size: int | Size, heads: int) -> tuple[int | Size, ...]:
    return (PAGES, page_size, heads) if kv_layout == "NHD" else (PAGES, heads, page_size)


@cache
def attention_arguments(spec: Spec) -> Arguments:
    present = {
        "scale": ("float32", True),
        "window": ("int32", spec.window),
        "sink_tokens": ("int32", spec.sink_tokens),
        "softcap": ("float32", spec.softcap),
        "rope_factor": ("float32", spec.rotary_dim > 0),
        "k_scale": ("float32", spec.fp8),
        "v_scale": ("float32", spec.fp8),
        "prefix_len": ("int32", bool(spec.prefix_part)),
        "least_q_len": ("int32", spec.batch_invariant),
        "most_q_len": ("int32", spec.batch_invariant),
        "beside": ("int32", spec.batch_invariant),
        "units": ("int32", True),
        "blocks": ("int32", True),
        "partitions": ("int32", True),
        "partition_keys": ("int32", True),
    }
    scalars = {name: dtype for name, (dtype, used) in present.items() if used}
    return Arguments(tuple(_attention_tensors(spec)), scalars, spec.aligned)


def _attention_tensors(spec: Spec) -> Iterator[TensorArgument]:
    q_len, tokens = (1, BATCH) if spec.decode else (Q_LEN, TOKENS)
    queries = (BATCH, q_len) if spec.layout == "dense" else (tokens,)
    cache = {
        "dense": (BATCH, KV_LEN, spec.kv_heads),
        "ragged": (Size("kv_tokens"), spec.kv_heads),
        "paged": page_axes(spec.kv_layout, spec.page_size, spec.kv_heads),
    }[spec.layout]
    yield TensorArgument("q", (spec.dtype,), (*queries, spec.q_heads, spec.head_dim), rows=True)
    yield TensorArgument("k", (spec.kv_dtype,), (*cache, spec.head_dim), rows=True)
    yield TensorArgument("v", (spec.kv_dtype,), (*cache, spec.v_dim), rows=True)
    yield TensorArgument("out", (spec.dtype,), (*queries, spec.q_heads, spec.v_dim), rows=True, written=True)
    yield TensorArgument("lse", ("float32",), (*queries, spec.q_heads), optional=True, written=True)
    yield from _length_tensors(spec)

    per_head = tuple(dict.fromkeys(("float32", spec.dtype))), (spec.q_heads,)
    if spec.sinks:
        yield TensorArgument("sinks", *per_head)
    if spec.alibi:
        yield TensorArgument("alibi_slopes", *per_head)
    if spec.mask and spec.layout == "dense":
        yield TensorArgument("mask", (spec.mask,), (BATCH, spec.q_heads, q_len, KV_LEN), broadcasts=True)
    elif spec.mask:
        yield TensorArgument("mask", (spec.mask,), (tokens, Size("mask_width")))
        yield TensorArgument("mask_lens", INDEX_DTYPES, (BATCH,), optional=True)
    if spec.rotary_dim:
        yield rope_turns(spec.rotary_dim)
        yield TensorArgument("q_positions", INDEX_DTYPES, queries, optional=True)
        yield TensorArgument("kv_offsets", INDEX_DTYPES, (BATCH,), optional=True)
    if spec.fp8:
        yield from cache_scales((BATCH, spec.kv_heads))
    if spec.prefix_part:
        yield TensorArgument("prefix_indptr", INDEX_DTYPES, (Size("groups", 1),), optional=True)
        yield TensorArgument("prefix_lens", INDEX_DTYPES, (Size("groups"),), optional=True, broadcasts=True)
    if spec.prefix_part == "own":
        yield TensorArgument("prefix_lse", ("float32",), (*queries, spec.q_heads))
    yield TensorArgument("partials", ("float32",), (Size("partial_floats"),), optional=True)
    yield TensorArgument("counters", ("int32",), (Size("counter_words"),))


def _length_tensors(spec: Spec) -> Iterator[TensorArgument]:
    if spec.layout == "dense":
        yield TensorArgument("kv_starts", INDEX_DTYPES, (BATCH,), optional=True)
        yield TensorArgument("kv_ends", INDEX_DTYPES, (BATCH,), optional=True)
    elif spec.layout == "ragged":
        yield TensorArgument("q_indptr", INDEX_DTYPES, (OFFSETS,))
        yield TensorArgument("kv_indptr", INDEX_DTYPES, (OFFSETS,))
    else:
        yield TensorArgument("kv_lens", INDEX_DTYPES, (BATCH,))
        if not spec.decode:
            yield TensorArgument("q_indptr", INDEX_DTYPES, (OFFSETS,), optional=True, if_absent=("tokens", "batch"))
        if spec.page_list == "csr":
            yield TensorArgument("page_table", INDEX_DTYPES, (Size("listed_pages"),))
            yield TensorArgument("page_indptr", INDEX_DTYPES, (OFFSETS,))
        else:
            yield TensorArgument("page_table", INDEX_DTYPES, (BATCH, Size("listed_pages")))


def rope_turns(rotary_dim: int) -> TensorArgument:
    """Each pair's frequency in turns per position, as the low and high word of a 64-bit binary fraction."""
    return TensorArgument("rope_turns", ("int32",), (rotary_dim,), rows=True)


def cache_scales(shape: tuple[int | Size, ...]) -> Iterator[TensorArgument]:
    """Arrays that multiply the scalars k_scale and v_scale."""
    return (TensorArgument(f"{name}_scales", ("float32",), shape, optional=True, broadcasts=True) for name in "kv")
