"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor

from attn_tune.errors import InputError
from attn_tune.integrations.torch.sdpa import attend_from_top_left, attend_heads_first, refuse_dropout
from attn_tune.integrations.transformers.masks import Visibility

# Keywords with which some models change the result, in ways that no option expresses.
UNSERVED = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "a sink for each token",
    "head_mask": "masked heads",
}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim] and no attention weights.

    As in eager attention, the mask alone says where the window is.
    """
    refuse_dropout("dropout", dropout)
    for name in others:
        if name in UNSERVED and others[name] is not None:
            raise InputError(
                f"{type(module).__name__} passes {name}, for {UNSERVED[name]}, which attn-tune does not compute; "
                'use attn_implementation="eager"'
            )
    attend = attend_heads_first
    if isinstance(attention_mask, Visibility):
        options = {"scale": scaling, **attention_mask.options}
    elif attention_mask is not None:
        options = {"scale": scaling, "mask": attention_mask[..., : key.shape[2]]}
    else:
        options = {"scale": scaling}
        if query.shape[2] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            attend = attend_from_top_left
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if position_bias is not None:
        options["mask"] = _biased(options.get("mask"), position_bias)
    return attend(query, key, value, options), None


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias
