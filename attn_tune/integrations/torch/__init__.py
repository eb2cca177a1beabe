"""The calls for PyTorch models: they can be compiled and exported, and refuse to lose a gradient."""

from attn_tune.integrations.torch.calls import (
    append_kv,
    attention,
    merge_states,
    paged_attention,
    split_qkv,
    varlen_attention,
)
from attn_tune.integrations.torch.sdpa import scaled_dot_product_attention

__all__ = [
    "append_kv",
    "attention",
    "merge_states",
    "paged_attention",
    "scaled_dot_product_attention",
    "split_qkv",
    "varlen_attention",
]
