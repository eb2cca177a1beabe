"""The example and the benchmark. They build a whole cache as a user does, with the same heads to share its kernels."""

import importlib
import json
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner
from integrations.relax.machines import needs_linker

ROOT = Path(__file__).parents[3]
pytestmark = [needs_linker, pytest.mark.usefixtures("one_cpu_kernel_for_each_spec")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_example(device, capsys):
    runpy.run_path(str(ROOT / "examples" / "relax_model.py"))["main"](device)
    assert "decode" in capsys.readouterr().out


def test_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("attn_tune.measure.rig.MOST_COPIES", 4)
    script, heads = importlib.import_module("relax_pass"), {"q_heads": 8, "kv_heads": 2, "head_dim": 64}
    rows = {"OPERATOR_ROWS": {"decode": (1, 1, 40)}, "CACHE_ROWS": {"decode": [(2, 1, 40)], "prefill": [(2, 9, 40)]}}
    for name, value in (rows | {"LLAMA2": heads, "LLAMA3": heads, "LAYERS": 2}).items():
        monkeypatch.setattr(script, name, value)
    result = CliRunner().invoke(script.main, ["--target", "cpu", "--json", "--only", "*[d0]"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert len(report["rows"]) == 3
    assert all(report["geometric_means"].values())
