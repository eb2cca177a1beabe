"""Finds the index or length that is outside its array. It reads the arrays on the host, and so waits for the device."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from attn_tune.errors import InputError
from attn_tune.problem.fields import INT32_MAX
from attn_tune.problem.spec import Spec
from attn_tune.runtime.checks import Tensors

Reader = Callable[[str], np.ndarray]


def _within(name: str, values: np.ndarray, least: int | np.ndarray, most: int | np.ndarray, why: str) -> None:
    least, most = np.broadcast_to(least, values.shape), np.broadcast_to(most, values.shape)
    for at in map(tuple, np.argwhere((values < least) | (values > most))[:1]):
        index = ", ".join(map(str, at))
        raise InputError(f"{name}[{index}] is {values[at]}; it must be from {least[at]} to {most[at]}: {why}")


def _lengths(name: str, offsets: np.ndarray, total: int, of: str) -> np.ndarray:
    previous: np.ndarray = np.r_[0, offsets[:-1]]
    _within(name, offsets, previous.clip(0), total, f"offsets rise, and end within {of}")
    return np.diff(offsets)


def check_attention_indices(spec: Spec, prefix_len: int | None, tensors: Tensors, read: Reader) -> None:
    q_lens = _lengths("q_indptr", read("q_indptr"), tensors["q"].shape[0], "q") if "q_indptr" in tensors else 1
    if spec.layout == "dense":
        batch, capacity = tensors["k"].shape[:2]
        ends = read("kv_ends") if "kv_ends" in tensors else np.full(batch, capacity)
        _within("kv_ends", ends, 0, capacity, "the length of k")
        if "kv_starts" in tensors:
            _within("kv_starts", read("kv_starts"), 0, ends, "a sequence starts before it ends")
    elif spec.layout == "ragged":
        _lengths("kv_indptr", read("kv_indptr"), tensors["k"].shape[0], "k")
    else:
        _check_pages(spec, tensors, read)
    if prefix_len or "prefix_lens" in tensors:
        _check_prefixes(prefix_len, np.maximum(read("kv_lens") - (q_lens - 1) * spec.causal, 0), tensors, read)
    if spec.mask and spec.layout != "dense":
        name, covered = ("mask_lens", read("mask_lens")) if "mask_lens" in tensors else ("q_len", np.atleast_1d(q_lens))
        _within(name, covered, 0, tensors["mask"].shape[1], "the width of mask")


def _check_pages(spec: Spec, tensors: Tensors, read: Reader) -> None:
    table, kv_lens = read("page_table"), read("kv_lens")
    if spec.page_list == "csr":
        starts = read("page_indptr")
        listed = _lengths("page_indptr", starts, len(table), "page_table")
    else:
        starts, listed = np.arange(len(table) + 1) * table.shape[1], np.full(len(table), table.shape[1])
    _within("kv_lens", kv_lens, 0, listed * spec.page_size, "the room in the sequence's pages")
    used = np.zeros(table.size, bool)
    for start, kv_len in zip(starts, kv_lens, strict=False):
        used[start : start - (-kv_len // spec.page_size)] = True
    if not spec.window:  # else pages that have left the window may have been given back
        pages = tensors["k"].shape[0]
        _within("page_table", np.where(used.reshape(table.shape), table, 0), 0, max(pages - 1, 0), "the cache's pages")


def _check_prefixes(length: int | None, seen_by_all: np.ndarray, tensors: Tensors, read: Reader) -> None:
    edges = read("prefix_indptr") if "prefix_indptr" in tensors else np.array([0, len(seen_by_all)])
    _lengths("prefix_indptr", edges, len(seen_by_all), "the batch")
    room = np.array([seen_by_all[start:end].min(initial=INT32_MAX) for start, end in pairwise(edges)])
    lengths = np.broadcast_to(length or read("prefix_lens"), room.shape)
    _within("shared_prefix", lengths, 0, room, "every query of the group must see all of it")


def check_slots(capacity: int, tensors: Tensors, read: Reader) -> None:
    _within("slots", np.maximum(read("slots"), -1), -1, capacity - 1, "the cache's slots, or negative to skip")
