import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from attn_tune.kernels.simt.rules import SimtTiling
from attn_tune.space.device import Device

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("lanes", [1, 32])
def test_the_baseline_is_a_point_of_the_search_space(lanes, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script, device = importlib.import_module("webgpu"), Device("webgpu", "any", "wgsl", 64, lanes, 2**14)
    config, space = script.hand_picked(script.HAND_PICKED_PARTITIONS), SimtTiling.space()
    assert all(value in space.knobs[name] for name, value in config.values)
    assert SimtTiling.is_legal(script.workloads(1)[3].spec, device, config)


@pytest.mark.needs("webgpu")
def test_both_comparisons_run():
    """In a process of its own, since launching TVM's kernels replaces one of TVM's global functions."""
    start = "import runpy, sys; sys.modules['torch'] = None; import attn_tune.measure.rig as rig; rig.MOST_COPIES = 1; "
    start += "runpy.run_path('webgpu.py', run_name='__main__')"
    options = ["--minutes", "0", "--shrink", "512", "--only", "gemma/ragged", "--only", "stock/64/1x1on*", "--json"]
    done = subprocess.run([sys.executable, "-c", start, *options], cwd=BENCHMARKS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(json.loads(done.stdout)["geometric_means"].values())
