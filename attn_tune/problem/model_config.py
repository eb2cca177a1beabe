"""The fields of a Hugging Face `config.json`, under whichever name and at whichever depth a model keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from attn_tune.errors import InputError
from attn_tune.problem.fields import INT32_MAX, finite, flag, whole

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
_OTHER_NAMES = {
    "num_attention_heads": ("n_head",),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "hidden_size": ("n_embd", "n_embed"),
    "num_hidden_layers": ("n_layer",),
    "max_position_embeddings": ("n_positions", "seq_length"),
    "dtype": ("torch_dtype",),
    "rope_parameters": ("rope_scaling",),
}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_SLIDING_GEMMA = _GEMMA | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
# What a model type means by leaving a field out. Published Gemma 3 configs omit even the head's width.
TYPE_DEFAULTS: dict[str, dict[str, Any]] = {
    "bloom": {"alibi": True},
    "cohere2": {"sliding_window_pattern": 4},
    "falcon": {"multi_query": True, "max_position_embeddings": 2048},
    "flint": {"sliding_window_pattern": 4, "attention_sinks": True},
    "gemma": {"head_dim": 256},
    "gemma2": _SLIDING_GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0},
    "gemma3_text": _SLIDING_GEMMA | {"sliding_window_pattern": 6, "max_position_embeddings": 131072},
    "gemma3n_text": {"sliding_window_pattern": 5, "attention_multiplier": 1.0},
    "gemma4_text": _GEMMA | {"sliding_window_pattern": 6, "global_head_dim": 512, "attention_multiplier": 1.0},
    "gpt_bigcode": {"multi_query": True},
    "gpt_oss": {"head_dim": 64, "sliding_window_pattern": 2, "attention_sinks": True},
    "granite_swa": {"sliding_window_pattern": 4, "attention_sinks": True},
    "granitemoe_swa": {"sliding_window_pattern": 4, "attention_sinks": True},
    "mimo_v2_flash": {
        "sliding_window_pattern": 6,
        "sliding_attention_sinks": True,
        "sliding_key_value_heads_factor": 2,
    },
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"head_dim": 128, "use_sliding_window": False},
}


@dataclass(frozen=True)
class ModelConfig:
    """A field that is null counts as absent. Asking for the value of an absent field raises an error that names it."""

    fields: Mapping[str, Any]
    prefix: str = ""  # where the fields sit in the file

    @classmethod
    def of_language_model(cls, document: Any) -> "ModelConfig":
        """Descends to a multimodal model's text section, which inherits only the dtype."""
        if not isinstance(document, Mapping):
            raise InputError(f"a model config must be an object, not {document!r:.60}")
        config = cls(document)
        while name := next(filter(config.has, _TEXT_SECTIONS), None):
            inner = config.section(name)
            config = inner.updated({"dtype": inner.get("dtype") or config.get("dtype")})
        return replace(config, fields={**TYPE_DEFAULTS.get(config.model_type, {}), **config.fields})

    @property
    def model_type(self) -> str:
        return str(self.get("model_type") or "")

    def updated(self, fields: Mapping[str, Any]) -> "ModelConfig":
        return replace(self, fields={**self.fields, **fields})

    def get(self, name: str) -> Any:
        return self.fields.get(self._key(name))

    def has(self, name: str) -> bool:
        return self.get(name) is not None

    def count(self, name: str, least: int = 1, most: int = INT32_MAX) -> int:
        return whole(self.path(name), self._required(name), least, most)

    def number(self, name: str) -> float:
        return finite(self.path(name), self._required(name), positive=True)

    def is_on(self, name: str, default: bool = False) -> bool:
        return flag(self.path(name), self.get(name)) if self.has(name) else default

    def section(self, name: str) -> "ModelConfig":
        """A nested object; an empty one if it is absent."""
        fields = self.get(name) if self.has(name) else {}
        if not isinstance(fields, Mapping):
            raise InputError(f"{self.path(name)} is {fields!r:.60}; it must be an object")
        return ModelConfig(fields, f"{self.path(name)}.")

    def path(self, name: str) -> str:
        """The field as the file spells it."""
        return self.prefix + self._key(name)

    def _key(self, name: str) -> str:
        return next((key for key in (name, *_OTHER_NAMES.get(name, ())) if self.fields.get(key) is not None), name)

    def _required(self, name: str) -> Any:
        if not self.has(name):
            others = f" (or {', '.join(_OTHER_NAMES[name])})" if name in _OTHER_NAMES else ""
            raise InputError(f"the config lacks {self.path(name)}{others}")
        return self.get(name)
