import importlib
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import attn_tune as at

pytestmark = pytest.mark.usefixtures("one_cpu_kernel_for_each_spec")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
masks = importlib.import_module("attn_tune.integrations.transformers.masks")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "initializer_range": 0.2, "eos_token_id": None, "bos_token_id": None}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": GROUPED | {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
    # Chunks, which only a dense mask can say.
    "llama4_text": GROUPED | {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32},
    "doge": GROUPED | {"keep_window_size": 8},  # computes with the mask before attention
    "bloom": SMALL,  # has attention of its own, and uses only the mask
    "bert": SMALL,
    "modernbert": SMALL | {"local_attention": 6, "global_attn_every_n_layers": 2},
    "t5": {"vocab_size": 99, "d_model": 64, "d_ff": 32, "d_kv": 16, "num_layers": 1, "num_heads": 4},
}
PADDINGS = {
    "none": ["111111111111", "111111111111"],
    "left": ["111111111111", "000000001111"],
    "right": ["111111111111", "111100000000"],
    "holes": ["011111111110", "110010011101"],
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def both(name, device="cpu", kind=transformers.AutoModelForCausalLM):
    """The same random model with eager attention and with ours."""
    for implementation in "eager", "attn_tune":
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
        yield kind.from_config(config, attn_implementation=implementation).eval().to(device)


def batch(padding, device="cpu"):
    real = torch.tensor([list(map(int, row)) for row in PADDINGS[padding]])
    tokens = torch.randint(1, 99, real.shape, generator=torch.manual_seed(1))
    return {"input_ids": tokens.to(device), "attention_mask": real.to(device)}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def generated_logits(model, inputs, **options):
    options |= {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**inputs, **options).logits)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call."""
    seen, attention = [], at.attention
    monkeypatch.setattr(at, "attention", lambda *x, **options: seen.append(options) or attention(*x, **options))
    return seen


@pytest.mark.parametrize("name", CONFIGS)
def test_a_forward_pass_gives_eager_attentions_values(name, calls):
    models = list(
        both(name, kind=transformers.AutoModel if name != "llama4_text" else transformers.AutoModelForCausalLM)
    )
    for padding in PADDINGS:
        inputs = batch(padding)
        inputs |= {"decoder_input_ids": inputs["input_ids"]} if name == "t5" else {}
        expected, found = (model(**inputs)[0][inputs["attention_mask"] == 1] for model in models)
        assert_close(found, expected)
    assert bool(calls) == (name != "bloom")


@on_each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_generation_gives_the_same_logits_and_needs_no_mask(name, cache, device, calls):
    eager, ours = both(name, device)
    short = {key: x[:1, :3] for key, x in batch("none", device).items()}  # it outgrows the window on the way
    for inputs in batch("left", device), short:
        options = {"cache_implementation": cache, "disable_compile": True}
        assert_close(generated_logits(ours, inputs, **options), generated_logits(eager, inputs, **options))
    assert calls and not any("mask" in options for options in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_with_holes_is_one_row_of_mask(cache, calls):
    inputs = batch("holes")
    inputs["attention_mask"][:, -1] = 1
    expected, found = (generated_logits(x, inputs, cache_implementation=cache) for x in both("gemma2"))
    assert_close(found, expected)
    assert {options["mask"].shape[1:3] for options in calls if "mask" in options} == {(1, 1)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_may_come_in_chunks(cache):
    options = {"cache_implementation": cache, "prefill_chunk_size": 5}
    expected, found = (generated_logits(model, batch("left"), **options) for model in both("gemma2"))
    assert_close(found, expected)


def test_packed_sequences_and_a_mask_of_ones_own():
    tokens, positions = batch("none")["input_ids"], torch.tensor([[*range(5), *range(7)]])
    own = torch.where(torch.rand(2, 1, 12, 12) < 0.6, 0.0, -1e9)
    for options in {"position_ids": positions}, {"attention_mask": own}:
        expected, found = (model(tokens, use_cache=False, **options).logits for model in both("llama"))
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_generation_with_a_static_cache_compiles_once(device, backend):
    torch.compiler.reset()
    (eager, ours), inputs = both("llama", device), batch("left", device)
    config = transformers.CompileConfig(fullgraph=True, backend=backend, **({"mode": None} if device == "cpu" else {}))
    config._compile_all_devices = True
    with torch._dynamo.config.patch(recompile_limit=1):
        found = generated_logits(ours, inputs, cache_implementation="static", compile_config=config)
    assert_close(found, generated_logits(eager, inputs))


def test_a_whole_model_compiles_with_its_masks(calls):
    torch.compiler.reset()
    (eager, ours), inputs = both("gemma2"), batch("left")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    expected, found = (x(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1] for x in (eager, compiled))
    assert_close(found, expected)
    assert [options.get("window") for options in calls] == [6, None]


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("q_length", "q_offset", "kv_offset"), [(12, 0, 0), (3, 9, 2), (1, torch.tensor(7), 0), (4, 9, 0)]
)
def test_the_options_say_what_the_eager_mask_says(padding, q_length, q_offset, kv_offset):
    utils = transformers.masking_utils
    sizes = {"batch_size": 2, "q_length": q_length, "kv_length": 12 - kv_offset, "q_offset": q_offset}
    given = sizes | {"kv_offset": kv_offset, "attention_mask": batch(padding)["attention_mask"].bool(), "local_size": 3}
    for rule in (
        utils.causal_mask_function,
        utils.bidirectional_mask_function,
        utils.sliding_window_causal_mask_function(3),
        utils.sliding_window_causal_mask_function(4),
        utils.sliding_window_bidirectional_mask_function(3),
        utils.chunked_causal_mask_function(3, torch.zeros(2, dtype=torch.long)),
    ):
        assert torch.equal(masks.make_mask(mask_function=rule, **given), utils.eager_mask(mask_function=rule, **given))


def test_what_it_cannot_compute_is_refused():
    _, model = both("llama")
    tokens = batch("none")["input_ids"]
    with pytest.raises(at.InputError, match="LlamaAttention passes indices"):
        model(tokens, indices=tokens)
    with torch.enable_grad(), pytest.raises(at.InputError, match="requires a gradient"):
        model(tokens)
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(at.InputError, match=r"dropout is 0\.1.*model\.eval"):
        model.train()(tokens)


PROMPTS = ["The three laws of motion, as Newton first wrote them down, say that", "Paris is"]


@pytest.mark.parametrize(
    ("repository", "changes"),
    [
        ("openai-community/gpt2", {}),
        ("openai-community/gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {}),
    ],
    ids=["gpt2", "gpt2-scale-by-layer", "smollm2"],
)
def test_real_weights_generate_the_same_greedy_tokens(repository, changes, calls):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32, **changes)
    except OSError as error:
        pytest.skip(f"{repository} could not be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    for prompts in PROMPTS[:1], PROMPTS:
        inputs, tokens = tokenizer(prompts, return_tensors="pt", padding=True), []
        for implementation in "eager", "attn_tune":
            model.set_attn_implementation(implementation)
            tokens.append(model.generate(**inputs, min_new_tokens=12, max_new_tokens=12, do_sample=False).tolist())
        assert tokens[0] == tokens[1]
    assert len(calls) == 2 * 12 * model.config.num_hidden_layers


def test_the_benchmark_times_both(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script = importlib.import_module("generation")
    monkeypatch.setitem(script.MODELS, "cpu", ((1, 64, 32, 4, 2), 99))
    options = ["--target=cpu", "--case=2x20", "--tokens=3", "--turns=1", "--cache=dynamic", "--cache=static", "--json"]
    report = json.loads(CliRunner().invoke(script.main, options, catch_exceptions=False).stdout)
    assert len(report["rows"]) == 2 and all(report["geometric_means"].values())
