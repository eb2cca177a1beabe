"""The scripts that judge the tuner and ship its results, on spaces of one build."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from runtime.examples import CPU, DECODE, GPU, default, plant, workload, workload_file

import attn_tune as at
from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.measure.rig import input_bytes
from attn_tune.problem.grid import model_grid
from attn_tune.problem.models import read_model
from attn_tune.space.search_space import SearchSpace
from attn_tune.store.results import parse_results
from attn_tune.tuner.candidates import Candidates


@pytest.fixture(autouse=True)
def one_build(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    at.Dispatcher().warmup([DECODE], "cpu")  # builders find it in the cache
    knobs = {name: (value,) for name, value in default(DECODE).values} | {"partition_keys": (16, 32, 64, 128, 256)}
    monkeypatch.setattr(CpuTiling, "space", classmethod(lambda _: SearchSpace("cpu", knobs)))


def run(script, *arguments, status=0):
    result = CliRunner().invoke(importlib.import_module(script).main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_a_sweep_is_recorded_and_replayed(tmp_path):
    file = tmp_path / "sweep.json"
    run("sweep", "--target", "cpu", "--workloads", workload_file(tmp_path, DECODE), "--configs", 4, "-o", file)
    rows = (document := json.loads(file.read_text()))["sweeps"][0]["default_first"]
    assert len(rows) == 4 and rows[0][:-1] == ["cpu", *default(DECODE).knobs.values()] and all(x[-1] > 0 for x in rows)

    for row, time_us in zip(rows, (20, None, 10, 15), strict=True):
        row[-1] = time_us
    file.write_text(json.dumps(document))
    (figures,) = json.loads(run("replay", file, "--seeds", 1, "--json").stdout)
    assert [figures[name] for name in ("configs", "near", "default", "search")] == [4, 1, 2, 3]

    del rows[1]
    file.write_text(json.dumps(document))
    assert "record it again" in run("replay", file, status=2).stderr


def test_a_gpus_sweep_has_every_family_and_few_builds():
    case = workload((1, 8192), q_heads=32, kv_heads=8, head_dim=128)
    candidates = Candidates(case, GPU, importlib.import_module("sweep").spaces_for(case, GPU, 500, 0))
    assert 500 <= len(candidates) < 1000 and len(candidates.settings) < 100
    assert candidates.builds.keys() == {"mma", "simt"} and default(case, GPU) in candidates


def test_shipped_results_keep_the_rows_of_other_presets(tmp_path, monkeypatch):
    script, longer = importlib.import_module("shipped"), workload((1, 999), name="longer")
    monkeypatch.setattr(script, "model_grid", lambda model, is_host: [DECODE if model.name == "gpt2" else longer])
    for model in ("gpt2", "falcon-7b", "gpt2"):
        run("shipped", "--target", "cpu", "--model", model, "--trials", 1, "-o", tmp_path)
    (file,) = tmp_path.glob("*.json")
    device, results = parse_results(json.loads(file.read_text()), "")
    assert device == CPU and [(x.name, x.config) for x in results] == [(x.name, default(x)) for x in (DECODE, longer)]


def test_untuned_shapes_are_compared_with_their_own_best(monkeypatch):
    monkeypatch.setattr(importlib.import_module("untuned"), "model_grid", lambda *_, is_host: [DECODE])
    options = "--target", "cpu", "--count", 2, "--trials", 2, "--keys", 500, "--json"
    assert "run attn-tune search" in run("untuned", *options, status=2).stderr
    plant(DECODE, served := default(DECODE, partition_keys=16))
    *rows, worst = json.loads(run("untuned", *options).stdout)["rows"]
    assert all(row["about"]["choice"].startswith(str(served)) for row in rows) and len(rows) == 2
    assert worst["worst_served"] == max(row["served"] for row in rows) >= 1


@pytest.mark.parametrize("model", ["llama3-8b", "deepseek-v3"])
def test_untuned_shapes_are_new_and_bounded(model):
    grid, rng, draw = model_grid(read_model(model)), np.random.default_rng(0), importlib.import_module("untuned").draw
    shapes = [draw(rng, number, grid, 2**17) for number in range(100)]
    assert not {x.shape for x in shapes} & {x.shape for x in grid}
    assert {replace(x.spec, decode=False) for x in shapes} == {replace(x.spec, decode=False) for x in grid}
    assert model != "llama3-8b" or max(map(input_bytes, shapes)) < 10**9
