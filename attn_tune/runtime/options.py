"""The options of the attention calls, and the checks that other calls share with them."""

from functools import cache
from typing import Any, TypedDict

import numpy as np
import tvm_ffi

from attn_tune.errors import InputError
from attn_tune.problem.fields import finite, one_of
from attn_tune.problem.rope import Rope
from attn_tune.problem.spec import KV_LAYOUTS
from attn_tune.runtime.checks import Tensors
from attn_tune.runtime.libraries import Tensor
from attn_tune.targets.target import Target

Settings = dict[str, Any]  # the arguments that are not tensors

# Options that take a number or a tensor, with a kernel's name for the tensor.
SCALES = {"k_scale": "k_scales", "v_scale": "v_scales"}
ARRAY_NAMES = SCALES | {"shared_prefix": "prefix_lens"}
OPTION_NAMES = {array: option for option, array in ARRAY_NAMES.items()}
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Options(TypedDict, total=False):
    """docs/calls.md gives their meanings."""

    causal: bool
    scale: float | None
    kv_starts: Tensor | None
    kv_ends: Tensor | None
    window: int | None
    sink_tokens: int
    sinks: Tensor | None
    softcap: float | None
    alibi_slopes: Tensor | None
    mask: Tensor | None
    mask_lens: Tensor | None
    rope: Rope | None
    q_positions: Tensor | None
    kv_offsets: Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    page_indptr: Tensor | None
    shared_prefix: int | Tensor | None
    prefix_indptr: Tensor | None
    batch_invariant: bool
    max_q_len: int | None
    max_kv_len: int | None
    return_lse: bool
    stream: Any
    target: str | None


def float32(name: str, value: Any, positive: bool = False) -> float:
    if abs(number := finite(name, value, positive)) > FLOAT32_MAX or (positive and np.float32(number) == 0):
        raise InputError(f"{name} is {value!r}; it must be within the range of float32")
    return number


def cache_scale_constants(fp8: bool, tensors: Tensors, settings: Settings) -> dict[str, float]:
    for option, array in SCALES.items():
        if not fp8 and (array in tensors or settings.get(option, 1) != 1):
            raise InputError(f"{option} was given, but it scales only a float8_e4m3fn cache")
    return {option: float32(option, settings.get(option, 1.0), positive=True) for option in SCALES}


def kv_layout_of(settings: Settings) -> str:
    return one_of("kv_layout", settings.get("kv_layout", "NHD"), KV_LAYOUTS)


def rope_of(settings: Settings) -> Rope | None:
    if not isinstance(rope := settings.get("rope"), Rope | None):
        raise InputError(f"rope is {rope!r}; it must be an attn_tune.Rope")
    return rope


def rope_constants(rope: Rope | None, head_dim: int, target: Target) -> dict[str, Any]:
    if rope is None:
        return {}
    turns = np.array([int(turn * 2.0**64) % 2**64 for turn in rope.table(head_dim) / (2 * np.pi)], np.uint64)
    tables = {"rope_turns": turns.view(np.int32)} | ({"rope_axes": np.array(rope.axes, np.int32)} if rope.axes else {})
    return {name: _resident(table.tobytes(), target) for name, table in tables.items()} | {
        "rope_factor": float(rope.factor)
    }


@cache
def _resident(words: bytes, target: Target) -> tvm_ffi.Tensor:
    """Never freed, since a captured graph may read it."""
    return target.upload(np.frombuffer(words, np.int32))
