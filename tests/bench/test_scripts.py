import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from attn_tune.errors import WrongResultError
from attn_tune.measure.rig import input_bytes
from attn_tune.problem.workload import read_workloads
from attn_tune.targets import open_target

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def importable_scripts(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("attn_tune.measure.rig.MOST_COPIES", 4)


def run(script, *arguments):
    main = importlib.import_module(script).main
    result = CliRunner().invoke(main, ["--target", "cpu", "--json", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert all(row["name"] in result.stderr for row in report["rows"])
    return report


def test_append_kv():
    rows = run("append_kv", "--tokens", "3", "--tokens", "300")["rows"]
    assert [row["name"] for row in rows] == ["append_kv/3", "append_kv/300", "split_qkv/3", "split_qkv/300"]
    assert all(row["time_us"] > 0 for row in rows)


def test_append_kv_gives_no_time_to_a_contender_that_writes_nothing():
    script = importlib.import_module("append_kv")
    with pytest.raises(WrongResultError, match="k_pages is off"):
        script.time_us(script.Step(1, with_rope=False), lambda tensors: list, open_target("cpu"), None)


def test_shared_prefix_is_timed_beside_the_plain_call():
    (row,) = run("shared_prefix", "--batch", "3", "--shared", "32", "--own", "5")["rows"]
    assert row["name"] == "3x32+5" and row["gain"] == pytest.approx(row["plain_us"] / row["time_us"])


def test_host_time():
    paged, dense, pytorch = run("host_time", "--repeats", "1")["rows"]
    assert min(paged["with_out_us"], dense["with_out_us"], pytorch["without_out_us"]) > 0


def test_corners():
    (row,) = run("corners", "--count", "1", "--keys", "256")["rows"]
    assert row["over_floor"] == pytest.approx(row["time_us"] / (row["time_us"] - row["excess_us"]))


def test_corners_cover_every_option_and_layout():
    script, rng = importlib.import_module("corners"), np.random.default_rng(0)
    drawn = [script.draw(rng, number, 2**17) for number in range(200)]
    assert {key for workload in drawn for key in workload.to_json()} >= set(script.OPTIONS)
    assert {workload.spec.layout for workload in drawn} == {"paged", "ragged", "dense"}


def test_the_cpu_is_timed_beside_pytorch():
    main = importlib.import_module("cpu").main
    result = CliRunner().invoke(main, ["--json", "--turns", "1", "--only", "small/gpt2/*/float32"])
    (row,) = json.loads(result.stdout)["rows"]
    assert row["gain"] == pytest.approx(row["pytorch_us"] / row["time_us"]) and row["numpy_us"] > 0


def test_unseen():
    report = run("unseen", "--count", "2", "--megabytes", "1")
    assert [row["mode"] for row in report["rows"]] == ["fitted", "served"]
    assert all(report["geometric_means"].values())


def test_unseen_shapes_are_varied_and_bounded():
    draw, rng = importlib.import_module("unseen").draw, np.random.default_rng(0)
    shapes = [draw(rng, number, 400e6) for number in range(300)]
    assert max(map(input_bytes, shapes)) < 500e6
    assert all((x.kv_lens % 2).all() and len(x.kv_lens) % 2 and (x.q_lens <= x.kv_lens).all() for x in shapes)
    assert len({(x.q_lens[0] > 1, len(x.batch) > 1, number % 2) for number, x in enumerate(shapes[:30])}) == 8


def test_variants_leave_out_a_change_that_changes_nothing(tmp_path):
    row = {"q_heads": 4, "kv_heads": 2, "head_dim": 32, "kv_layout": "NHD", "batch": [{"q_len": 1, "kv_len": 50}]}
    (file := tmp_path / "workloads.json").write_text(json.dumps([row | {"name": "kept"}, row | {"name": "other"}]))
    report = run("variants", "--workloads", str(file), "--only", "k*")
    (row,) = report["rows"]
    assert list(row["calls"]) == ["given", "bfloat16", "batch_invariant"]
    assert report["geometric_means"]["bfloat16"] == pytest.approx(row["bfloat16"])


def test_fp8_features_are_rows_of_the_main_list():
    originals = {workload.name: workload.to_json() for workload in read_workloads(BENCHMARKS / "workloads.json")}
    rows = [workload for workload in read_workloads(BENCHMARKS / "features.json") if workload.spec.fp8]
    assert rows
    for row in rows:
        assert row.to_json() == originals[row.name.removeprefix("fp8/")] | {
            "name": row.name,
            "kv_dtype": "float8_e4m3fn",
        }
