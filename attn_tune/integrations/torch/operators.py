"""The calls as operators, torch.ops.attn_tune.*, each with a fake implementation that gives its results' shapes.

A schema has no unions and no objects. So an option that takes a number or a tensor has two names, and a Rope is passed
as its fields.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import attn_tune as at
from attn_tune.errors import InputError
from attn_tune.problem.rope import Rope
from attn_tune.runtime.options import ARRAY_NAMES, OPTION_NAMES, Options

ROPE_FIELDS = {
    "base": "float",
    "frequencies": "float[]",
    "factor": "float",
    "rotary_dim": "int",
    "interleaved": "bool",
    "axes": "int[]",
}
# An option that is not named here is a tensor.
_TYPES = {
    **dict.fromkeys(("causal", "batch_invariant", "return_lse"), "bool"),
    **dict.fromkeys(("scale", "softcap", "k_scale", "v_scale"), "float"),
    **dict.fromkeys(("window", "sink_tokens", "shared_prefix", "max_q_len", "max_kv_len", "logn_length"), "SymInt"),
    "kv_layout": "str",
}
_ATTENTION = [name for name in Options.__annotations__ if name not in ("stream", "target")]
_CACHE = ["kv_layout", "k_scale", "v_scale"]
HEEDS_OFFSETS_OF_INPUTS = "2.13"
_rope = lru_cache(256)(Rope)


def refuse_gradients(tensors: Iterable[Any]) -> None:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise InputError(
                    "an input requires a gradient, and attn-tune has no backward pass; "
                    "call it under torch.inference_mode() or torch.no_grad()"
                )


def as_keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    """An operator's keywords for a call's options."""
    keywords = {}
    for name, value in options.items():
        if name == "stream" and value is not None:
            raise InputError("stream was given, but a traced call runs on the current stream; use torch.cuda.stream")
        if isinstance(value, Rope):
            keywords.update({f"rope_{field}": getattr(value, field) for field in ROPE_FIELDS})
        elif value is not None:
            keywords[ARRAY_NAMES.get(name, name) if isinstance(value, Tensor) else name] = value
    return keywords


def _as_options(keywords: dict[str, Any]) -> dict[str, Any]:
    if "rope_base" in keywords:
        fields = {field: keywords.pop(f"rope_{field}") for field in ROPE_FIELDS if f"rope_{field}" in keywords}
        keywords["rope"] = _rope(**{field: tuple(x) if isinstance(x, list) else x for field, x in fields.items()})
    for array in keywords.keys() & OPTION_NAMES:
        keywords[OPTION_NAMES[array]] = keywords.pop(array)
    return keywords


def _declared(option: str) -> list[str]:
    if option == "rope":
        return [f"{kind}? rope_{field}=None" for field, kind in ROPE_FIELDS.items()]
    as_tensor = [f"Tensor? {ARRAY_NAMES[option]}=None"] if option in ARRAY_NAMES else []
    return [f"{_TYPES.get(option, 'Tensor')}? {option}=None", *as_tensor]


def _define(
    name: str, positional: str, options: list[str], results: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    def refusing(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        listed = (part for parts in arguments if isinstance(parts, list) for part in parts)
        refuse_gradients((*arguments, *listed, *keywords.values()))
        return function(*arguments, **_as_options(keywords))

    keywords = ["*", *(keyword for option in options for keyword in _declared(option))] if options else []
    torch.library.define(f"attn_tune::{name}", f"({', '.join([positional, *keywords])}) -> {results}")
    torch.library.impl(f"attn_tune::{name}", "default", partial(refusing, run))
    torch.library.register_fake(f"attn_tune::{name}", partial(refusing, fake))


def _attend(name: str, *tensors: Tensor, **options: Any) -> list[Tensor]:
    result = getattr(at, name)(*tensors, **options)
    return list(result) if options.get("return_lse") else [result]


def _fake_attend(q: Tensor, k: Tensor, v: Tensor, *_: Tensor, return_lse: bool = False, **__: Any) -> list[Tensor]:
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    return [out, q.new_empty(q.shape[:-1], dtype=torch.float32)] if return_lse else [out]


def _secure_views(*written: Tensor | None) -> None:
    """Inductor writes to the wrong place in two cases: a view's offset is symbolic, or an input has an offset."""
    for tensor in (tensor for tensor in written if tensor is not None):
        if isinstance(offset := tensor.storage_offset(), torch.SymInt):
            for symbol in offset.node.expr.free_symbols:
                offset.node.shape_env.evaluate_expr(symbol)  # which guards it, and makes it a constant
        if torch.__version__ < HEEDS_OFFSETS_OF_INPUTS and any(map(Tensor.storage_offset, _inputs_under(tensor))):
            raise InputError(
                f"the pages come from an input that starts inside a larger tensor, and PyTorch {torch.__version__} "
                f"would compile a write to the wrong place; pass the whole tensor and index it inside, or use "
                f"PyTorch {HEEDS_OFFSETS_OF_INPUTS} or later"
            )


def _inputs_under(tensor: Tensor) -> list[Tensor]:
    """Those of the graph that is being compiled which share the tensor's memory."""
    shapes = getattr(getattr(tensor, "fake_mode", None), "shape_env", None)
    inputs = (tracked.fake for tracked in getattr(shapes, "tracked_fakes", None) or ())
    return [x for x in inputs if isinstance(x, Tensor) and x.untyped_storage() is tensor.untyped_storage()]


def _split(qkv: Tensor, q_heads: int, kv_heads: int, *cache: Tensor | None, **options: Any) -> tuple[Tensor, ...]:
    k_pages, v_pages = cache
    return at.split_qkv(qkv, q_heads, kv_heads, k_pages=k_pages, v_pages=v_pages, **options)


def _fake_split(qkv: Tensor, q_heads: int, kv_heads: int, *cache: Tensor | None, **_: Any) -> tuple[Tensor, ...]:
    _secure_views(*cache)
    head_dim = qkv.shape[1:].numel() // (q_heads + 2 * kv_heads)
    return tuple(qkv.new_empty((qkv.shape[0], heads, head_dim)) for heads in (q_heads, kv_heads, kv_heads))


def _fake_merge(outs: Any, lses: Any) -> tuple[Tensor, ...]:
    return tuple(x[0].new_empty(x[0].shape) for x in (outs, lses))


for _name, _positional, _options in (
    ("attention", "Tensor q, Tensor k, Tensor v", _ATTENTION),
    ("varlen_attention", "Tensor q, Tensor k, Tensor v, Tensor q_indptr, Tensor kv_indptr", _ATTENTION),
    (
        "paged_attention",
        "Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor kv_lens, Tensor? q_indptr=None",
        ["kv_layout", *_ATTENTION],
    ),
):
    _define(_name, _positional, _options, "Tensor[]", partial(_attend, _name), _fake_attend)
_define(
    "append_kv",
    "Tensor k, Tensor v, Tensor(a!) k_pages, Tensor(b!) v_pages, Tensor slots",
    _CACHE,
    "()",
    lambda *tensors, **options: at.append_kv(*tensors, **options),
    lambda k, v, k_pages, v_pages, slots, **_: _secure_views(k_pages, v_pages),
)
_define(
    "split_qkv",
    "Tensor qkv, int q_heads, int kv_heads, Tensor(a!)? k_pages, Tensor(b!)? v_pages",
    ["bias", "rope", "positions", "logn_length", "slots", *_CACHE],
    "(Tensor, Tensor, Tensor)",
    _split,
    _fake_split,
)
for _name, _kind in (("merge_states", "Tensor[]"), ("merge_states.stacked", "Tensor")):
    _define(_name, f"{_kind} outs, {_kind} lses", [], "(Tensor, Tensor)", lambda *x: at.merge_states(*x), _fake_merge)
