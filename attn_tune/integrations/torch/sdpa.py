"""PyTorch's scaled_dot_product_attention: heads before tokens, broadcasting, and a causal rule from the top left."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_tune.errors import InputError
from attn_tune.integrations.torch.calls import attend

WIDTH_STEP = 8
HINT_BITS = 4  # the leading bits of a length that choose a kernel


def refuse_dropout(name: str, probability: float) -> None:
    if probability:
        raise InputError(f"{name} is {probability}; attn-tune is for inference, so it must be 0, as after model.eval()")


def attend_heads_first(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], by_head: bool = False
) -> Tensor:
    """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim], at any width and under autocast.

    `by_head` asks for a result that has the heads first in memory, where that is free.
    """
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    (batch, q_len, heads, head_dim), (_, kv_len, _, v_dim) = q.shape, v.shape
    if not torch.compiler.is_compiling() and type(kv_len) is int:  # a growing cache then seldom needs a new plan
        options["max_kv_len"] = kv_len & -1 << max(kv_len.bit_length() - HINT_BITS, 0)
    if head_dim % WIDTH_STEP == 0 and v_dim % WIDTH_STEP == 0:
        out = q.new_empty((batch, heads, q_len, v_dim)).transpose(1, 2) if by_head and q_len > 1 else None
        return attend("attention", (q, k, v), out, options)
    if options.get("scale") is None:
        options["scale"] = head_dim**-0.5
    q, k, v = pad(q, (0, -head_dim % WIDTH_STEP)), pad(k, (0, -head_dim % WIDTH_STEP)), pad(v, (0, -v_dim % WIDTH_STEP))
    return attend("attention", (q, k, v), None, options)[..., :v_dim].contiguous()


def attend_from_top_left(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], by_head: bool = False
) -> Tensor:
    """Causal, with query i on keys 0 to i. The two alignments agree on a square, and later queries see every key."""
    q_len, kv_len, mask = query.size(2), key.size(2), options.get("mask")
    if q_len == kv_len:
        return attend_heads_first(query, key, value, {**options, "causal": True}, by_head)
    side = min(q_len, kv_len)
    square = {**options, "causal": True, "mask": None if mask is None else mask[..., :side, :side]}
    out = attend_heads_first(query[:, :, :side], key[:, :, :side], value[:, :, :side], square, by_head)
    if q_len < kv_len:
        return out
    below = {**options, "mask": mask if mask is None or mask.size(-2) == 1 else mask[..., side:, :]}
    return torch.cat((out, attend_heads_first(query[:, :, side:], key, value, below)), 1)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for torch.nn.functional's, without dropout and gradients."""
    refuse_dropout("dropout_p", dropout_p)
    q, k, v = query.shape, key.shape, value.shape
    usual = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    leading = None
    if not (usual and (q[1] == k[1] or (enable_gqa and k[1] and q[1] % k[1] == 0))):
        leading, query, key, value, attn_mask = _as_four_axes(query, key, value, attn_mask, enable_gqa)
    options: dict[str, Any] = {"scale": scale}
    if attn_mask is not None:
        options["mask"] = attn_mask if attn_mask.dim() > 1 else attn_mask.view(1, -1)
    by_head = leading is not None or query.is_contiguous()  # like PyTorch's, the result is laid out as the query is
    aligned = attend_from_top_left if is_causal else attend_heads_first
    out = aligned(query, key, value, options, by_head).transpose(1, 2)
    out = out.contiguous() if by_head else out
    return out if leading is None else out.view(*leading, *out.shape[2:])


def _as_four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor, Tensor | None]:
    """Broadcasts the axes in front of the heads and joins them. Also gives the result's axes in front of its tokens."""
    ranks = [query.dim(), key.dim(), value.dim()]
    if min(ranks) < 2:
        raise InputError(f"query, key and value have {ranks} axes; each needs at least [tokens, dim]")
    query, key, value = (x if x.dim() > 2 else x[None] for x in (query, key, value))
    q_heads, k_heads, v_heads = query.size(-3), key.size(-3), value.size(-3)
    heads = q_heads if enable_gqa else max(q_heads, k_heads, v_heads)
    if any(heads % x if enable_gqa else x not in (1, heads) for x in (q_heads, k_heads, v_heads)):
        raise InputError(
            f"query, key and value have {q_heads}, {k_heads} and {v_heads} heads; "
            + ("the last two must divide the first" if enable_gqa else "grouped heads need enable_gqa=True")
        )
    try:
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    except RuntimeError as error:
        raise InputError(f"the batch axes of query, key and value do not broadcast: {error}") from None

    def joined(x: Tensor, count: int) -> Tensor:
        if x.size(-3) not in (1, count):
            x = x.repeat_interleave(count // x.size(-3), -3)
        return x.expand(*batch, count, *x.shape[-2:]).reshape(math.prod(batch), count, *x.shape[-2:])

    if mask is not None and mask.dim() > 3 and len(batch) > 1:
        mask = joined(mask, mask.size(-3))
    kv_heads = k_heads if k_heads == v_heads else heads
    leading = (*batch, heads) if max(ranks) > 2 else ()
    return leading, joined(query, heads), joined(key, kv_heads), joined(value, kv_heads), mask
