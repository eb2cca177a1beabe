import re
from dataclasses import replace
from pathlib import Path

import pytest

from attn_tune.errors import InputError
from attn_tune.problem.cost import cost_of
from attn_tune.problem.grid import default_workloads, model_grid
from attn_tune.problem.models import Model, read_model
from attn_tune.problem.presets import PRESETS
from attn_tune.problem.workload import read_workloads

ROOT = Path(__file__).parents[2]
BARE = {"hidden_size": 512, "num_attention_heads": 8}


def grid(preset, **options):
    return model_grid(read_model(preset), **options)


def phases(workloads):
    return {workload.name.split("/")[0] for workload in workloads}


def heads(workloads):
    return {(workload.spec.q_heads, workload.spec.kv_heads) for workload in workloads}


@pytest.mark.parametrize("is_host", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_grid_is_compact_distinct_and_affordable(preset, is_host):
    model = read_model(preset)
    workloads = model_grid(model, is_host=is_host)
    kinds = sum(layer.decodes for layer in model.layers)
    assert len(workloads) / kinds in ((4, 5) if is_host else (9, 10, 11))
    assert len({w.name for w in workloads}) == len({w.key for w in workloads}) == len(workloads)
    assert phases(workloads) == {"decode", "prefill", "chunk"} | (set() if is_host else {"verify"})
    for workload in workloads:
        spec, ((count, q_len, kv_len),) = workload.spec, workload.batch
        assert re.fullmatch(rf"\w+/{preset}(-[a-z]+)?/{count}x({q_len}on)?{kv_len}", workload.name)
        assert spec.causal and q_len <= kv_len <= model.context
        assert count * kv_len * spec.kv_heads * (spec.head_dim + spec.v_dim * (not spec.v_in_k)) * 2 <= 1.2e9
        assert not is_host or cost_of(workload).operations <= 2.5e9


def test_presets_cover_the_benchmark():
    for row in read_workloads(ROOT / "benchmarks" / "workloads.json"):
        spec, preset = row.spec, row.name.split("/")[1]
        options = {"dtype": "float32"} if preset.endswith("-fp32") else {}
        ours = grid(preset.removesuffix("-fp32"), layout=spec.layout, kv_layout=spec.kv_layout, **options)
        # The benchmark times gpt-oss without its sinks, which the peers lack.
        assert (spec, row.window) in {(replace(w.spec, sinks=False), w.window) for w in ours}, row.name


def test_same_name_as_a_benchmark_row_means_the_same_workload():
    rows = {row.name: row for row in read_workloads(ROOT / "benchmarks" / "workloads.json")}
    assert rows["decode/llama3-8b/8x2048"] in grid("llama3-8b", kv_layout="HND")


def test_layers_bring_their_options():
    def options(workloads):
        return {(w.name.split("/")[1], w.spec.head_dim, w.window, w.scale, w.spec.sinks) for w in workloads}

    assert options(grid("gemma4-e2b")) == {
        ("gemma4-e2b-local", 256, 512, 1, False),
        ("gemma4-e2b-global", 512, None, 1, False),
    }
    assert options(grid("gpt-oss")) == {
        ("gpt-oss-local", 64, 128, None, True),
        ("gpt-oss-global", 64, None, None, True),
    }
    capped = Model.from_config("capped", BARE | {"attn_logit_softcapping": 50, "alibi": True})
    assert {(w.softcap, w.spec.alibi) for w in model_grid(capped)} == {(50, True)}


def test_a_scale_per_layer_adds_no_workloads():
    falling = Model.from_config("gpt2", PRESETS["gpt2"] | {"scale_attn_by_inverse_layer_idx": True, "n_layer": 12})
    assert model_grid(falling) == grid("gpt2")


def test_mla_decodes_from_the_cache_and_prefills_outside_it():
    forms = {
        (w.name.split("/")[0], w.spec.head_dim, w.spec.v_dim, w.spec.v_in_k, w.spec.layout, w.spec.fp8)
        for w in grid("deepseek-v3", kv_dtype="float8_e4m3fn")
    }
    assert forms == {
        *((phase, 576, 512, True, "paged", True) for phase in ("decode", "verify")),
        *((phase, 192, 128, False, "ragged", False) for phase in ("prefill", "chunk")),
    }


@pytest.mark.parametrize(
    ("preset", "devices", "expected"),
    [
        ("llama3-70b", 2, {(32, 4)}),
        ("llama3-70b", 16, {(4, 1)}),
        ("qwen2.5-7b", 4, {(7, 1)}),
        ("deepseek-v3", 8, {(16, 1), (16, 16)}),
    ],
)
def test_tensor_parallel(preset, devices, expected):
    assert heads(grid(preset, tensor_parallel=devices)) == expected


def test_sharded_preset_equals_sharding_the_whole_one():
    assert grid("llama3-70b", tensor_parallel=8) == grid("llama3-70b-tp8")


def test_storage_options_reach_the_spec():
    workloads = grid("llama3-8b", dtype="bfloat16", kv_dtype="float8_e4m3fn", kv_layout="HND", page_size=64)
    assert {(s.dtype, s.fp8, s.kv_layout, s.page_size) for s in (w.spec for w in workloads)} == {
        ("bfloat16", True, "HND", 64)
    }
    assert {w.spec.layout for w in grid("llama3-8b", layout="dense")} == {"dense"}


def test_dtype_comes_from_the_argument_then_the_config():
    def dtype(config, **options):
        return model_grid(Model.from_config("mine", BARE | config), **options)[0].spec.dtype

    assert dtype({"torch_dtype": "bfloat16"}) == "bfloat16"
    assert dtype({"torch_dtype": "float64"}, dtype="float32") == "float32"
    assert dtype({}) == "float16"
    with pytest.raises(InputError, match="dtype in the config of mine: 'float64'"):
        dtype({"torch_dtype": "float64"})


@pytest.mark.parametrize(("max_context", "longest"), [(1, 1), (3, 3), (1000, 1000), (10**6, 32768)])
def test_max_context(max_context, longest):
    workloads = grid("qwen2.5-7b", max_context=max_context)
    assert max(w.kv_lens.max() for w in workloads) == longest
    assert all((w.q_lens <= w.kv_lens).all() for w in workloads)
    assert len({w.key for w in workloads}) == len(workloads)


def test_large_pages_count_against_the_memory_limit():
    assert max(len(w.kv_lens) for w in grid("llama3-8b", page_size=65536)) == 4  # of 256 MiB each


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("falcon-7b", {"tensor_parallel": 2}, "tensor_parallel is 2; it must divide the 71 query heads"),
        ("qwen2.5-7b", {"tensor_parallel": 7}, "must divide the 4 KV heads or be a multiple"),
        ("gpt2", {"tensor_parallel": 0}, "tensor_parallel is 0"),
        ("gpt2", {"max_context": 0}, "max_context is 0"),
        ("gpt2", {"dtype": "bfloat"}, "did you mean 'bfloat16'"),
        ("gpt2", {"kv_dtype": "int8"}, "kv_dtype 'int8'"),
        ("gpt2", {"layout": "pages"}, "did you mean 'paged'"),
        ("gpt2", {"page_size": 0}, "page_size is 0"),
        ("gpt2", {"page_size": 2**20}, "one page must fit"),
    ],
)
def test_bad_option_is_named(preset, options, message):
    with pytest.raises(InputError, match=message):
        grid(preset, **options)


def test_head_that_no_kernel_serves_names_the_model():
    with pytest.raises(InputError, match=r"odd: head_dim is 100.*multiple of 8"):
        model_grid(Model.from_config("odd", BARE | {"head_dim": 100}))


@pytest.mark.parametrize(("is_host", "count"), [(False, 4), (True, 3)])
def test_default_workloads_share_the_spec_of_llama3(is_host, count):
    workloads = default_workloads(is_host)
    assert len({w.key for w in workloads}) == len(workloads) == count
    assert {w.spec for w in workloads} == {w.spec for w in grid("llama3-8b")}
    assert phases(workloads) >= {"decode", "prefill"}
    assert not is_host or max(cost_of(w).operations for w in workloads) < 1e9


def test_manual_lists_every_preset():
    manual = (ROOT / "docs" / "models.md").read_text()
    assert [preset for preset in PRESETS if f"| `{preset}` |" not in manual] == []
