"""The distinct kinds of attention in a model's layers."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from attn_tune.errors import InputError
from attn_tune.problem.fields import one_of
from attn_tune.problem.model_config import ModelConfig

MAX_LAYERS = 4096
# A chunked layer is full attention over sequences that end with the chunk.
_FULL_TYPES = ("full_attention", "attention", "chunked_attention")
_TYPES_WITHOUT_SOFTMAX = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")


@dataclass(frozen=True)
class Layer:
    """The attention that some of a model's layers share."""

    kind: str  # "global" or "local"; with MLA, "expanded" or "latent"
    q_heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    scales: tuple[float, ...]  # those that its layers use, in order; one kernel serves them all
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    v_in_k: bool = False
    decodes: bool = True
    prefills: bool = True

    def shard(self, devices: int) -> "Layer":
        """One device's heads under tensor parallelism. With fewer KV heads than devices, each holds a copy of one."""
        if self.q_heads % devices:
            raise InputError(f"tensor_parallel is {devices}; it must divide the {self.q_heads} query heads")
        if self.kv_heads % devices and devices % self.kv_heads:
            raise InputError(
                f"tensor_parallel is {devices}; it must divide the {self.kv_heads} KV heads or be a multiple of them"
            )
        return replace(self, q_heads=self.q_heads // devices, kv_heads=max(self.kv_heads // devices, 1))


def read_layers(config: ModelConfig) -> tuple[Layer, ...]:
    """One Layer for each distinct attention, in the order in which they first occur."""
    scales: dict[Layer, list[float]] = {}
    overrides = _per_layer_fields(config)
    for index, layer_type in enumerate(_layer_types(config)):
        if layer_type not in _TYPES_WITHOUT_SOFTMAX:
            own = config.updated(overrides.get(str(index), {}))
            for layer in _attention_of(own, index, sliding=layer_type == "sliding_attention"):
                scales.setdefault(replace(layer, scales=()), []).extend(layer.scales)
    if not scales:
        raise InputError(f"{config.path('layer_types')} lists no layer with softmax attention")
    layers, seen = [], Counter[str]()
    for layer, used in scales.items():
        seen[layer.kind] += 1
        kind = layer.kind + (str(seen[layer.kind]) if seen[layer.kind] > 1 else "")
        layers.append(replace(layer, kind=kind, scales=tuple(dict.fromkeys(used))))
    return tuple(layers)


def _layer_types(config: ModelConfig) -> list[str]:
    """The type of each layer, or of just one when they are all alike."""
    if config.has("layer_types"):
        name, types = config.path("layer_types"), config.get("layer_types")
        if not isinstance(types, list) or len(types) > MAX_LAYERS:
            raise InputError(f"{name} is {types!r:.60}; it must be a list of at most {MAX_LAYERS} names")
        known = (*_FULL_TYPES, "sliding_attention", *_TYPES_WITHOUT_SOFTMAX)
        return [one_of(f"entry in {name}:", entry, known) for entry in types]
    slides = bool(config.get("sliding_window")) and config.is_on("use_sliding_window", default=True)
    if config.has("sliding_window_pattern"):
        period = config.count("sliding_window_pattern", most=MAX_LAYERS)
        depth = _depth(config) if config.has("num_hidden_layers") else period
        local = [(index + 1) % period > 0 for index in range(depth)]
    elif slides and config.has("max_window_layers"):
        local = [index >= config.count("max_window_layers", least=0) for index in range(_depth(config))]
    elif config.is_on("scale_attn_by_inverse_layer_idx") or config.has("per_layer_config"):
        local = [slides] * _depth(config)
    else:
        local = [slides]
    return ["sliding_attention" if is_local else "full_attention" for is_local in local]


def _depth(config: ModelConfig) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def _per_layer_fields(config: ModelConfig) -> dict[str, dict[str, object]]:
    """Keyed by the layer's index, which the file pads with zeros."""
    section = config.section("per_layer_config")
    return {key.lstrip("0") or "0": dict(section.section(key).fields) for key in section.fields}


def _attention_of(config: ModelConfig, index: int, sliding: bool) -> list[Layer]:
    config = _with_local_heads(config) if sliding else _with_global_heads(config)
    window = _window(config) if sliding else None
    latent = config.has("kv_lora_rank")
    q_heads = config.count("num_attention_heads")
    head_dim = config.count("qk_nope_head_dim") + config.count("qk_rope_head_dim") if latent else _head_dim(config)
    layer = Layer(
        kind="local" if window else "global",
        q_heads=q_heads,
        kv_heads=q_heads if latent else _kv_heads(config),
        head_dim=head_dim,
        v_dim=config.count("v_head_dim") if latent or config.has("v_head_dim") else head_dim,
        scales=(_scale(config, head_dim, index) * (_yarn_gain(config) if latent else 1),),
        window=window,
        softcap=config.number("attn_logit_softcapping") if config.get("attn_logit_softcapping") else None,
        sinks=config.is_on("attention_sinks"),
        alibi=config.is_on("alibi"),
    )
    if not latent:
        return [layer]
    # MLA prefills on keys expanded for each head, and decodes on the cached latent vectors, which all heads share.
    rank = config.count("kv_lora_rank")
    width = rank + config.count("qk_rope_head_dim")
    return [
        replace(layer, kind="latent", kv_heads=1, head_dim=width, v_dim=rank, v_in_k=True, prefills=False),
        replace(layer, kind="expanded", decodes=False),
    ]


def _with_local_heads(config: ModelConfig) -> ModelConfig:
    """MiMo's local layers have more KV heads than its global ones, and they alone have sinks."""
    if config.has("sliding_key_value_heads_factor"):
        heads = _kv_heads(config) * config.count("sliding_key_value_heads_factor")
        config = config.updated({"num_key_value_heads": heads})
    return config.updated({"attention_sinks": True}) if config.is_on("sliding_attention_sinks") else config


def _with_global_heads(config: ModelConfig) -> ModelConfig:
    """Gemma 4's global layers have heads of their own, which newer files state in `per_layer_config`."""
    if config.has("per_layer_config"):
        return config
    if config.has("global_head_dim"):
        config = config.updated({"head_dim": config.count("global_head_dim")})
    if config.has("num_global_key_value_heads") and config.is_on("attention_k_eq_v"):
        config = config.updated({"num_key_value_heads": config.count("num_global_key_value_heads")})
    return config


def _window(config: ModelConfig) -> int | None:
    """None if it is switched off, or so wide that it hides no key."""
    if not config.is_on("use_sliding_window", default=True):
        return None
    window = config.count("sliding_window")
    covers_context = config.has("max_position_embeddings") and window >= config.count("max_position_embeddings")
    return None if covers_context else window


def _head_dim(config: ModelConfig) -> int:
    if config.has("head_dim"):
        return config.count("head_dim")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if width % heads:
        raise InputError(
            f"the config lacks {config.path('head_dim')}, and {config.path('hidden_size')}, {width}, "
            f"is no multiple of its {heads} heads"
        )
    return width // heads


def _kv_heads(config: ModelConfig) -> int:
    # Falcon 7B's file also says num_kv_heads = 71, which only the new decoder heeds.
    if config.is_on("multi_query") and not config.is_on("new_decoder_architecture"):
        return 1
    q_heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads") if config.has("num_key_value_heads") else q_heads
    if q_heads % kv_heads:
        raise InputError(f"{config.path('num_key_value_heads')} is {kv_heads}; it must divide the {q_heads} heads")
    return kv_heads


def _scale(config: ModelConfig, head_dim: int, index: int) -> float:
    if config.has("attention_multiplier"):
        scale = config.number("attention_multiplier")
    elif config.has("query_pre_attn_scalar"):
        scale = config.number("query_pre_attn_scalar") ** -0.5
    else:
        scale = head_dim**-0.5 if config.is_on("scale_attn_weights", default=True) else 1.0
    return scale / (index + 1) if config.is_on("scale_attn_by_inverse_layer_idx") else scale


def _yarn_gain(config: ModelConfig) -> float:
    """MLA puts YaRN's temperature into the scale, since only part of each head is rotated."""
    rope = config.section("rope_parameters")
    if not rope.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))) ** 2
