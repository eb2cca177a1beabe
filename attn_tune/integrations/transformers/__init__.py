"""Importing this registers attn_implementation="attn_tune" with Hugging Face's transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from attn_tune.integrations.transformers.attention import attention_forward
from attn_tune.integrations.transformers.masks import make_mask

NAME = "attn_tune"

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)  # without one, transformers passes no padding
