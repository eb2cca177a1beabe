"""One attention call on NumPy arrays, taken apart into its sequences."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Call:
    """`arrays` and `options` have the names of the public calls' arguments, with `k` and `v` for the pages too."""

    layout: str
    arrays: dict[str, np.ndarray]
    options: dict[str, Any]

    def with_arrays(self, **arrays: np.ndarray) -> "Call":
        return replace(self, arrays=self.arrays | arrays)

    def with_options(self, **options: Any) -> "Call":
        return replace(self, options=self.options | options)

    @cached_property
    def q(self) -> np.ndarray:
        """[all tokens, heads, dim] in every layout."""
        return self.arrays["q"].reshape(-1, *self.arrays["q"].shape[-2:])

    @property
    def kv_heads(self) -> int:
        return self.arrays["k"].shape[1 if self.options.get("kv_layout") == "HND" else -2]

    @property
    def scale(self) -> float:
        scale = self.options.get("scale")
        return self.q.shape[-1] ** -0.5 if scale is None else scale

    @cached_property
    def q_starts(self) -> np.ndarray:
        """[batch + 1] offsets into the rows of `q`."""
        if "q_indptr" in self.arrays:
            return self.arrays["q_indptr"]
        q = self.arrays["q"]
        return np.arange(len(q) + 1) * (q.shape[1] if self.layout == "dense" else 1)

    @cached_property
    def kv_starts(self) -> np.ndarray:
        """Where each sequence's keys begin along the token axis, unless they are paged."""
        if self.layout == "ragged":
            return self.arrays["kv_indptr"][:-1]
        return self.arrays.get("kv_starts", np.zeros(len(self.q_starts) - 1, int))

    @cached_property
    def kv_lens(self) -> np.ndarray:
        if self.layout == "paged":
            return self.arrays["kv_lens"]
        if self.layout == "ragged":
            return np.diff(self.arrays["kv_indptr"])
        return self.arrays.get("kv_ends", self.arrays["k"].shape[1]) - self.kv_starts

    def query_heads(self, kv_head: int) -> slice:
        group = self.q.shape[1] // self.kv_heads
        return slice(kv_head * group, (kv_head + 1) * group)

    def positions(self, sequence: int, tokens: np.ndarray) -> np.ndarray:
        """Where a sequence's queries sit among its keys: aligned to the last."""
        q_len = int(self.q_starts[sequence + 1] - self.q_starts[sequence])
        return tokens + (int(self.kv_lens[sequence]) - q_len)

    def cached(self, name: str, sequence: int, kv_head: int, keys: np.ndarray) -> np.ndarray:
        """The rows of `k` or `v` for some of a sequence's keys, as stored."""
        array = self.arrays[name]
        if self.layout != "paged":
            rows = array[sequence] if self.layout == "dense" else array
            return rows[self.kv_starts[sequence] + keys, kv_head]
        pages = array[:, kv_head] if self.options.get("kv_layout") == "HND" else array[:, :, kv_head]
        table = self.arrays["page_table"]
        own = table[int(self.arrays["page_indptr"][sequence]) :] if "page_indptr" in self.arrays else table[sequence]
        return pages[own[keys // pages.shape[1]], keys % pages.shape[1]]

    def cache_scale(self, name: str, sequence: int, kv_head: int) -> float:
        """What turns stored `k` or `v` into real values."""
        scale = self.arrays.get(f"{name}_scale", self.options.get(f"{name}_scale", 1.0))
        return float(np.broadcast_to(scale, (len(self.kv_lens), self.kv_heads))[sequence, kv_head])
