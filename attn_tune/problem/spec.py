"""The spec: all that is fixed when a kernel is compiled."""

import json
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property
from typing import Any

from attn_tune.errors import InputError
from attn_tune.problem.dtypes import FLOATS, FP8
from attn_tune.problem.fields import one_of, whole

LAYOUTS = ("dense", "ragged", "paged")
KV_LAYOUTS = ("NHD", "HND")
PAGE_LISTS = ("table", "csr")
MASK_DTYPES = ("bool", *FLOATS)
MAX_HEADS, MAX_HEAD_DIM, MAX_PAGE_SIZE = 1024, 576, 2**20
ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Spec:
    """Heads, widths, types, layout and which options are present. Lengths and the options' values are not here."""

    q_heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    dtype: str
    kv_dtype: str
    layout: str
    kv_layout: str = "NHD"
    page_size: int = 1
    page_list: str = "table"
    decode: bool = False  # each sequence has one query, and there is no q_indptr
    causal: bool = False
    window: bool = False
    sink_tokens: bool = False
    sinks: bool = False
    softcap: bool = False
    alibi: bool = False
    mask: str | None = None  # its dtype
    rotary_dim: int = 0  # 0: no RoPE inside the kernel
    rope_interleaved: bool = False
    v_in_k: bool = False  # V is the first v_dim columns of K, as in MLA, and is read once
    batch_invariant: bool = False
    prefix_part: str | None = None  # which launch of a call with shared prefixes: "shared" or "own"
    aligned: bool = True  # every row of q, k, v and out starts at a multiple of ALIGNMENT_BYTES

    def __post_init__(self) -> None:
        self._check_whole("q_heads", 1, MAX_HEADS)
        self._check_whole("kv_heads", 1, MAX_HEADS)
        if self.q_heads % self.kv_heads:
            raise InputError(f"q_heads is {self.q_heads}; it must be a multiple of kv_heads, {self.kv_heads}")
        for name in ("head_dim", "v_dim"):
            if (width := self._check_whole(name, 8, MAX_HEAD_DIM)) % 8:
                raise InputError(f"{name} is {width}; it must be a multiple of 8")
        one_of("dtype", self.dtype, FLOATS)
        one_of("kv_dtype", self.kv_dtype, (self.dtype, FP8))
        one_of("layout", self.layout, LAYOUTS)
        one_of("kv_layout", self.kv_layout, KV_LAYOUTS)
        one_of("page_list", self.page_list, PAGE_LISTS)
        self._check_whole("page_size", 1, MAX_PAGE_SIZE)
        if self.mask is not None:
            one_of("mask dtype", self.mask, MASK_DTYPES)
        if self._check_whole("rotary_dim", 0, self.head_dim) % 2:
            raise InputError(f"rotary_dim is {self.rotary_dim}; it must be even")
        if self.fp8 and (self.head_dim | self.v_dim) % ALIGNMENT_BYTES:  # then consecutive rows cannot all be
            object.__setattr__(self, "aligned", False)
        if self.prefix_part is not None:
            one_of("prefix_part", self.prefix_part, ("shared", "own"))
        if self.v_in_k and self.v_dim > self.head_dim:
            raise InputError(f"v_dim is {self.v_dim}; as a view of K it must be at most head_dim, {self.head_dim}")

    def _check_whole(self, name: str, least: int, most: int) -> int:
        """Also makes it a Python integer, as the key needs."""
        object.__setattr__(self, name, number := whole(name, getattr(self, name), least, most))
        return number

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q_heads // self.kv_heads

    @property
    def paged(self) -> bool:
        return self.layout == "paged"

    @property
    def fp8(self) -> bool:
        return self.kv_dtype == FP8

    def with_one_query_each(self) -> "Spec":
        """A lone query is the last of its sequence, so one kernel serves decode with and without the causal mask.

        A batch-invariant call keeps the general kernel, which must give the same bits inside a mixed batch.
        """
        return self if self.batch_invariant or self.layout == "ragged" else replace(self, decode=True, causal=True)

    def to_json(self) -> dict[str, Any]:
        """Leaves out fields at their defaults, so that a later option does not change stored keys."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if field.default is MISSING or value != field.default}

    @cached_property
    def key(self) -> str:
        return json.dumps(self.to_json(), sort_keys=True)

    def __str__(self) -> str:
        return " ".join(name if value is True else f"{name}={value}" for name, value in self.to_json().items())
