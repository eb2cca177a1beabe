"""The package's calls, by way of their operators whenever PyTorch is tracing. Eager calls skip that cost."""

from typing import Any, Unpack

import torch
from torch import Tensor

import attn_tune as at
from attn_tune.integrations.torch.operators import as_keywords, refuse_gradients
from attn_tune.problem.rope import Rope
from attn_tune.runtime.options import Options

_operators = torch.ops.attn_tune


def _needs_operator(lead: Tensor) -> bool:
    """Whether the tensors may have no memory, or something records operators and would miss a direct call."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or (lead.is_meta if type(lead) is Tensor else isinstance(lead, Tensor))
    )


def attend(name: str, tensors: tuple[Any, ...], out: Tensor | None, options: Any) -> Any:
    """The attention call of that name."""
    if not _needs_operator(tensors[0]):
        if torch.is_grad_enabled():
            refuse_gradients((*tensors, *options.values()))
        return getattr(at, name)(*tensors, out=out, **options)
    result, *lse = getattr(_operators, name)(*tensors, **as_keywords(options))
    result = result if out is None else out.copy_(result)
    return (result, *lse) if lse else result


def attention(q: Tensor, k: Tensor, v: Tensor, *, out: Tensor | None = None, **options: Unpack[Options]) -> Any:
    return attend("attention", (q, k, v), out, options)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_indptr: Tensor,
    kv_indptr: Tensor,
    *,
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    return attend("varlen_attention", (q, k, v, q_indptr, kv_indptr), out, options)


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_indptr: Tensor | None = None,
    kv_layout: str = "NHD",
    *,
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    tensors = q, k_pages, v_pages, page_table, kv_lens, q_indptr
    return attend("paged_attention", tensors, out, {**options, "kv_layout": kv_layout})


def append_kv(
    k: Tensor, v: Tensor, k_pages: Tensor, v_pages: Tensor, slots: Tensor, kv_layout: str = "NHD", **options: Any
) -> None:
    if _needs_operator(k):
        _operators.append_kv(k, v, k_pages, v_pages, slots, kv_layout=kv_layout, **as_keywords(options))
    else:
        refuse_gradients((k, v, k_pages, v_pages))
        at.append_kv(k, v, k_pages, v_pages, slots, kv_layout, **options)


def split_qkv(
    qkv: Tensor,
    q_heads: int,
    kv_heads: int,
    bias: Tensor | None = None,
    rope: Rope | None = None,
    positions: Tensor | None = None,
    logn_length: int | None = None,
    *,
    k_pages: Tensor | None = None,
    v_pages: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    options.update(bias=bias, rope=rope, positions=positions, logn_length=logn_length)
    if _needs_operator(qkv):
        return _operators.split_qkv(qkv, q_heads, kv_heads, k_pages, v_pages, **as_keywords(options))
    refuse_gradients((qkv, bias, k_pages, v_pages))
    return at.split_qkv(qkv, q_heads, kv_heads, k_pages=k_pages, v_pages=v_pages, **options)


def merge_states(outs: Any, lses: Any, out: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
    stacked = isinstance(outs, Tensor)
    parts = (outs, lses) if stacked else (*outs, *lses)
    if not parts or not _needs_operator(parts[0]):
        refuse_gradients(parts)
        return at.merge_states(outs, lses, out, **options)
    operator = _operators.merge_states.stacked if stacked else _operators.merge_states.default
    result, lse = operator(outs, lses, **as_keywords(options))
    return result if out is None else out.copy_(result), lse
