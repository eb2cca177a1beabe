import json
from dataclasses import replace

import pytest

from attn_tune.errors import InputError
from attn_tune.problem.layers import Layer
from attn_tune.problem.model_config import TYPE_DEFAULTS
from attn_tune.problem.models import Model, read_model

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "num_hidden_layers": 28,
    "max_position_embeddings": 131072,
    "sliding_window": 32768,
    "max_window_layers": 21,
    "use_sliding_window": False,
}
FALCON = {"model_type": "falcon", "hidden_size": 4544, "num_attention_heads": 71, "num_kv_heads": 71}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "head_dim": 64,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
GPT2 = {"model_type": "gpt2", "n_head": 12, "n_embd": 768, "n_layer": 3, "n_positions": 1024}


def layers(config):
    return list(Model.from_config("model", config).layers)


def layer(q_heads, kv_heads, width, scale=None, window=None, **options):
    kind = "local" if window else "global"
    return Layer(kind, q_heads, kv_heads, width, width, (scale or width**-0.5,), window, **options)


def without(config, name):
    return {key: value for key, value in config.items() if key != name}


def local_and_global(window, *shape, **options):
    return [layer(*shape, window=window, **options), layer(*shape, **options)]


CASES = {
    "llama": (LLAMA, [layer(32, 8, 128)]),
    "null means absent": (
        LLAMA | {"head_dim": None, "num_key_value_heads": None, "sliding_window": None, "text_config": None},
        [layer(32, 32, 128)],
    ),
    "multimodal": (
        {"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 64, "text_config": LLAMA},
        [layer(32, 8, 128)],
    ),
    "nested twice": ({"thinker_config": {"text_config": LLAMA}}, [layer(32, 8, 128)]),
    "qwen3 head_dim": (
        {"model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32, "head_dim": 128},
        [layer(32, 32, 128)],
    ),
    "qwen2.5 window off": (QWEN, [layer(28, 4, 128)]),
    "qwen2.5 window on": (QWEN | {"use_sliding_window": True}, local_and_global(32768, 28, 4, 128)[::-1]),
    "qwen2.5 window on in no layer": (
        QWEN | {"use_sliding_window": True, "max_window_layers": 28},
        [layer(28, 4, 128)],
    ),
    "gemma 2": (
        {
            "model_type": "gemma2",
            "hidden_size": 4608,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "head_dim": 128,
            "query_pre_attn_scalar": 144,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "sliding_window": 4096,
        },
        local_and_global(4096, 32, 16, 128, 1 / 12, softcap=50.0),
    ),
    "gemma 3 omits head_dim": (
        {
            "model_type": "gemma3",
            "text_config": {
                "model_type": "gemma3_text",
                "hidden_size": 3840,
                "num_attention_heads": 16,
                "num_key_value_heads": 8,
                "num_hidden_layers": 48,
                "sliding_window": 1024,
            },
        },
        local_and_global(1024, 16, 8, 256),
    ),
    "gemma 4": (GEMMA4 | {"global_head_dim": 512}, [layer(8, 1, 256, 1, 512), layer(8, 1, 512, 1)]),
    "gemma 4 global KV heads": (
        GEMMA4 | {"num_key_value_heads": 4, "num_global_key_value_heads": 2, "attention_k_eq_v": True},
        [layer(8, 4, 256, 1, 512), layer(8, 2, 512, 1)],
    ),
    "per-layer fields": (
        GEMMA4 | {"per_layer_config": {"02": {"sliding_window": 64}, "04": {"head_dim": 384}}},
        [layer(8, 1, 256, 1, 512), replace(layer(8, 1, 256, 1, 64), kind="local2"), layer(8, 1, 384, 1)],
    ),
    "falcon 7b": (FALCON | {"multi_query": True}, [layer(71, 1, 64)]),
    "falcon 40b": (
        {"hidden_size": 8192, "n_head": 128, "num_kv_heads": 8, "multi_query": True, "new_decoder_architecture": True},
        [layer(128, 8, 64)],
    ),
    "falcon rw": (FALCON | {"multi_query": False, "alibi": True}, [layer(71, 71, 64, alibi=True)]),
    "phi-3": (
        {"hidden_size": 3072, "num_attention_heads": 32, "sliding_window": 2047, "max_position_embeddings": 4096},
        [layer(32, 32, 96, window=2047)],
    ),
    "window past the context": (LLAMA | {"sliding_window": 4096, "max_position_embeddings": 4096}, [layer(32, 8, 128)]),
    "gpt-oss": (
        {
            "model_type": "gpt_oss",
            "hidden_size": 2880,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "sliding_window": 128,
            "layer_types": ["sliding_attention", "full_attention"] * 12,
        },
        local_and_global(128, 64, 8, 64, sinks=True),
    ),
    "mimo": (
        LLAMA | {"model_type": "mimo_v2_flash", "sliding_window": 128, "sliding_window_pattern": 2},
        [replace(layer(32, 16, 128), kind="local", window=128, sinks=True), replace(layer(32, 8, 128), kind="global")],
    ),
    "gpt-2": (GPT2, [layer(12, 12, 64)]),
    "gpt-2 unscaled": (GPT2 | {"scale_attn_weights": False}, [layer(12, 12, 64, 1)]),
    "gpt-2 scale by layer": (
        GPT2 | {"scale_attn_by_inverse_layer_idx": True},
        [replace(layer(12, 12, 64), scales=(1 / 8, 1 / 16, 1 / 24))],
    ),
    "granite": (LLAMA | {"attention_multiplier": 1 / 128}, [layer(32, 8, 128, 1 / 128)]),
    "hybrid": (LLAMA | {"layer_types": ["linear_attention", "mamba", "full_attention"]}, [layer(32, 8, 128)]),
    "llama 4": (LLAMA | {"layer_types": ["chunked_attention", "full_attention"]}, [layer(32, 8, 128)]),
}


@pytest.mark.parametrize("name", CASES)
def test_config(name):
    config, expected = CASES[name]
    assert layers(config) == expected


@pytest.mark.parametrize(
    ("rope", "scale"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}}, 0.13523),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 40, "mscale_all_dim": 1.0}}, 0.13523),
        ({"rope_scaling": None}, 0.07217),
    ],
)
def test_mla_has_one_form_for_decode_and_one_for_prefill(rope, scale):
    scales = (pytest.approx(scale, abs=5e-6),)
    assert layers(DEEPSEEK | rope) == [
        Layer("latent", 128, 1, 576, 512, scales, v_in_k=True, prefills=False),
        Layer("expanded", 128, 128, 192, 128, scales, decodes=False),
    ]


def test_presets_equal_their_full_configs():
    names = {
        "gemma3-12b": "gemma 3 omits head_dim",
        "gemma4-e2b": "gemma 4",
        "phi-3-mini": "phi-3",
        "gpt-oss": "gpt-oss",
    }
    for preset, case in names.items():
        assert list(read_model(preset).layers) == CASES[case][1]
    assert read_model("deepseek-v3").layers[0].scales == (pytest.approx(0.13523, abs=5e-6),)


@pytest.mark.parametrize("model_type", TYPE_DEFAULTS)
def test_omitted_fields_mean_what_transformers_says(model_type):
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type)
    saved = json.loads(config.to_json_string(use_diff=False))
    implied = {*TYPE_DEFAULTS[model_type], "layer_types", "per_layer_config"}
    assert set(layers({key: value for key, value in saved.items() if key not in implied})) == set(layers(saved))


def test_context_and_dtype():
    def read(config):
        model = Model.from_config("model", config)
        return model.context, model.dtype

    assert read(LLAMA) == (None, None)
    assert read(GPT2 | {"torch_dtype": "float32"}) == (1024, "float32")
    assert read({"torch_dtype": "bfloat16", "text_config": QWEN}) == (131072, "bfloat16")
    assert read({"dtype": "float32", "text_config": LLAMA | {"torch_dtype": "float16"}}) == (None, "float16")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([LLAMA], "must be an object"),
        ({}, r"lacks num_attention_heads \(or n_head\)"),
        (without(LLAMA, "hidden_size"), "lacks hidden_size"),
        (LLAMA | {"text_config": {"model_type": "llama"}}, "lacks text_config.num_attention_heads"),
        ({"text_config": "llama"}, "text_config is 'llama'"),
        (LLAMA | {"hidden_size": 4100}, "lacks head_dim"),
        (LLAMA | {"num_key_value_heads": 5}, "num_key_value_heads is 5"),
        (GPT2 | {"n_head": "12"}, "n_head is '12'"),
        (GPT2 | {"n_head": 0}, "n_head is 0"),
        (without(GPT2, "n_layer") | {"scale_attn_by_inverse_layer_idx": True}, "lacks num_hidden_layers"),
        (GPT2 | {"n_layer": 10**9, "scale_attn_by_inverse_layer_idx": True}, "n_layer is 1000000000"),
        (without(GEMMA4, "sliding_window"), "lacks sliding_window"),
        (without(DEEPSEEK, "v_head_dim"), "lacks v_head_dim"),
        (DEEPSEEK | {"rope_scaling": {"mscale_all_dim": 1}}, "lacks rope_scaling.factor"),
        (QWEN | {"use_sliding_window": "no"}, "use_sliding_window is 'no'"),
        (LLAMA | {"query_pre_attn_scalar": -1}, "query_pre_attn_scalar is -1"),
        (LLAMA | {"layer_types": "full_attention"}, "layer_types is"),
        (LLAMA | {"layer_types": ["indexed_attention"]}, "layer_types: 'indexed_attention'"),
        (LLAMA | {"layer_types": ["mamba"]}, "no layer with softmax attention"),
        (LLAMA | {"architectures": ["MPNetForMaskedLM"]}, "architectures is .* not a causal decoder"),
        (LLAMA | {"model_type": "xlm-roberta"}, "model_type is .* not a causal decoder"),
        (LLAMA | {"is_encoder_decoder": True}, "is_encoder_decoder is true"),
        (LLAMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
    ],
)
def test_unreadable_config_names_the_field(config, message):
    with pytest.raises(InputError, match=message):
        layers(config)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub, where only `acme/tiny-1.5b` exists. Yields the requests made."""
    requests = []

    def download(repository, filename):
        requests.append((repository, filename))
        if repository != "acme/tiny-1.5b":
            raise OSError("404 Client Error.\n\nRepository Not Found")
        (tmp_path / "blob").write_text(json.dumps(LLAMA))
        return str(tmp_path / "blob")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return requests


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_or_folder(tmp_path, hub, encoding):
    folder = tmp_path / "acme" / "mine"
    folder.mkdir(parents=True)
    for path in (folder / "config.json", tmp_path / "mine.json"):
        path.write_bytes(json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode(encoding))
    for source in (str(folder), "acme/mine", "acme/mine/", "acme/mine/config.json", "mine.json"):
        assert read_model(source) == Model("mine", (layer(32, 8, 128),), None, None)
    assert not hub


def test_preset_comes_before_a_folder_of_its_name(tmp_path, hub):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text(json.dumps(LLAMA))
    assert [read_model(source).layers[0].q_heads for source in ("gpt2", "GPT2", "./gpt2")] == [12, 12, 32]


def test_hugging_face_id(hub):
    assert read_model("acme/tiny-1.5b") == Model("tiny-1.5b", (layer(32, 8, 128),), None, None)
    assert hub == [("acme/tiny-1.5b", "config.json")]
    with pytest.raises(InputError, match=r"'acme/absent' is not a file.*404 Client Error. Repository Not Found"):
        read_model("acme/absent")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lama3-8b", "did you mean 'llama3-8b'"),
        ("phi3-mini", "did you mean 'phi-3-mini'"),
        ("", "unknown model ''"),
        ("models/config.json", "cannot read models.config.json"),
        ("./absent", "not a file, a folder or a Hugging Face id"),
        (".", "cannot read config.json"),
        ("broken.json", "broken.json: .*line 1"),
        ("empty.json", "empty.json: the config lacks num_attention_heads"),
        pytest.param("x" * 5000, "model 'xxx", id="long"),
    ],
)
def test_bad_source_is_explained_without_asking_the_hub(tmp_path, hub, source, message):
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "empty.json").write_text("{}")
    with pytest.raises(InputError, match=message):
        read_model(source)
    assert not hub
