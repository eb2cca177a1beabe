"""Well-known models, each as the part of its `config.json` that bears on attention."""

from typing import Any


def _config(model_type: str, q_heads: int, kv_heads: int, context: int, **fields: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_attention_heads": q_heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "dtype": "float16",
    } | fields


PRESETS: dict[str, dict[str, Any]] = {
    "llama2-7b": _config("llama", 32, 32, 4096, hidden_size=4096),
    "llama3-8b": _config("llama", 32, 8, 131072, hidden_size=4096),
    "llama3-70b": _config("llama", 64, 8, 131072, hidden_size=8192),
    "llama3-70b-tp8": _config("llama", 8, 1, 131072, head_dim=128),
    "qwen2.5-7b": _config("qwen2", 28, 4, 32768, hidden_size=3584),
    "gpt-oss": _config("gpt_oss", 64, 8, 131072, head_dim=64, sliding_window=128),
    "falcon-7b": _config("falcon", 71, 1, 2048, hidden_size=4544),
    "gemma3-12b": _config("gemma3_text", 16, 8, 131072, head_dim=256, sliding_window=1024),
    "gemma4-e2b": _config("gemma4_text", 8, 1, 131072, head_dim=256, global_head_dim=512, sliding_window=512),
    "gpt2": _config("gpt2", 12, 12, 1024, hidden_size=768),
    "phi-3-mini": _config("phi3", 32, 32, 4096, hidden_size=3072, sliding_window=2047, dtype="bfloat16"),
    "deepseek-v3": _config(
        "deepseek_v3",
        128,
        128,
        163840,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rope_scaling={"type": "yarn", "factor": 40, "mscale_all_dim": 1.0},
        dtype="bfloat16",
    ),
}
