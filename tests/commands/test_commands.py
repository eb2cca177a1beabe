"""Results on standard output, progress on standard error, and exit status 0, 1 or 2 without a traceback."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
from click.testing import CliRunner
from runtime.examples import (
    CPU,
    DECODE,
    DENSE,
    GPU,
    PEAKS,
    cli,
    default,
    plant,
    python,
    shrink_grid,
    workload,
    workload_file,
)
from tuner.small import write_space

import attn_tune as at
from attn_tune.commands import main
from attn_tune.commands.printing import print_table
from attn_tune.errors import WrongResultError
from attn_tune.measure.rig import Rig
from attn_tune.problem.workload import read_workloads
from attn_tune.targets import open_target
from attn_tune.targets.llvm.device import CpuTarget

ROOT = Path(__file__).parents[2]
HAS_GPU = not open_target().is_host


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CpuTarget, "peaks", lambda _: PEAKS)


def printed(*argv):
    return json.loads(cli(*argv, "--json").stdout)


@pytest.mark.parametrize("name", main.commands)
def test_help(name):
    assert name in cli("-h").stdout and ("--json" in cli(name, "--help").stdout) == (name != "worker")


@pytest.mark.parametrize(
    ("line", "offers"),
    [("se", "plain,search"), ("show --target cp", "plain,cpu"), ("search --model fal", "plain,falcon-7b")],
)
def test_a_shell_completes(line, offers):
    words = {"COMP_WORDS": f"attn-tune {line}", "COMP_CWORD": str(len(line.split()))}
    assert CliRunner().invoke(main, env=words | {"_ATTN_TUNE_COMPLETE": "bash_complete"}).stdout.strip() == offers


def test_help_and_version_import_nothing_heavy():
    code = """
        from attn_tune.commands import main
        for arguments in (["--version"], ["--help"], ["search", "--help"]):
            main(arguments, standalone_mode=False)
        assert not sys.modules.keys() & {"numpy", "tvm_ffi", "rich"}
    """
    assert python(code).startswith(f"attn-tune, version {metadata.version('attn-tune')}\n")


def test_a_terminal_gets_a_wrapped_table(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "20")
    print_table("", ("name", ">µs"), [("[red]" + "x" * 20, "1.5")])
    shown = capsys.readouterr().out
    assert "[red]" in shown and shown.count("x") == 20 and "x" * 20 not in shown


@pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")
def test_a_name_stays_text(tmp_path, monkeypatch):
    shrink_grid(monkeypatch)
    name = "../'); DROP TABLE trials; -- \"*/ $(touch x) {0} %s \x1b[2J\0\ud800"
    Path("odd.json").write_text(json.dumps([DECODE.to_json() | {"name": name}]))
    shown = name.encode("unicode_escape").decode()
    plant(*read_workloads("odd.json"), default(DECODE))
    assert shown in cli("show").stdout and shown in cli("explain", "--only", shown).stdout
    assert shown in cli("verify", "--workloads", "odd.json").stdout

    cli("export", "-o", "bundle")
    assert {path.name for path in tmp_path.iterdir()} == {"odd.json", "bundle"}
    assert [path.name for path in Path("bundle").iterdir() if b"DROP" in path.read_bytes()] == ["manifest.json"]
    assert at.load("bundle").lookup(DECODE, "cpu").basis.name == shown


def test_the_launcher_runs_from_the_checkout():
    done = subprocess.run([sys.executable, "cli.py", "show", "--json"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)) == (0, []) and "no winners" in done.stderr


def test_a_closed_pipe_gives_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, ROOT / "cli.py", "targets"]
    with os.fdopen(writing, "w") as closed:
        assert not subprocess.run(command, stdout=closed, stderr=subprocess.PIPE).stderr


def test_search_then_show(tmp_path):
    options = ["--target", "cpu", "--workloads", workload_file(tmp_path, DECODE, DENSE), "--only", "dec*"]
    result = cli("search", *options, "--space", write_space(tmp_path, [7]), "--db", "own.db", "--json")
    (winner,) = json.loads(result.stdout)
    assert (winner["workload"], winner["device"], winner["current"]) == ("decode", CPU.name, True)
    assert "2 trials, 0 failed" in result.stderr
    assert printed("show", "--db", "own.db") == [winner] and printed("show") == []


def test_show_selects_and_marks_old_times():
    plant(DECODE, default(DECODE))
    plant(replace(DENSE, name="[red]dense\x1b"), default(DENSE, GPU), GPU, version="old")
    table = cli("show").stdout
    assert all(text in table for text in (CPU.name, GPU.name, "2.00x", "10.0*", r"[red]dense\x1b", "another version"))
    assert [row["workload"] for row in printed("show", "--target", "cpu")] == ["decode"]
    assert [row["current"] for row in printed("show", "--only", "*dense*")] == [False]


def test_a_database_from_an_unknown_target_is_shown_but_not_exported():
    plant(DECODE, default(DECODE), replace(GPU, target="tpu"), version="any")
    assert "(tpu)" in cli("show").stdout
    assert "no winners" in cli("export", status=2).stderr


def test_targets():
    found = {entry["target"]: entry for entry in printed("targets")}
    assert found["llvm"]["available"] and found["llvm"]["families"] == ["cpu"]
    assert found["cuda"]["available"] == ("lacks" not in found["cuda"]) == HAS_GPU
    assert CPU.name in cli("targets").stdout


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
@pytest.mark.parametrize("command", [["search"], ["bench"], ["verify"], ["export", "--model", "gpt2"]], ids=" ".join)
def test_cuda_without_a_gpu_says_what_is_missing(command):
    result = cli(*command, "--target", "cuda", status=2)
    assert any(part in result.stderr for part in ("driver", "no GPU", "cuda extra")) and not result.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune", "No such command"),
        ("search --trials many", "--trials"),
        ("search --trials 0", "trials is 0"),
        ("search --minutes -1", "minutes is -1"),
        ("search --target cudaa", "did you mean 'cuda'"),
        ("search --workloads absent.json", "cannot read absent.json"),
        ("search --workloads .", "cannot read ."),
        ("search --workloads notes.txt", "notes.txt: "),
        ("search --workloads odd.json", "odd.json: workload 1: unknown key"),
        ("search --only nothing", "matches none"),
        ("search --dtype float16", "--model"),
        ("search --model gpt2 --tensor-parallel 5", "5"),
        ("search --model ./odd.json", "odd.json"),
        ("search --space notes.txt", "notes.txt: "),
        ("search --db notes.txt", "not a database"),
        ("search --db notes.txt/inside.db", "cannot make the folder"),
        ("search --db .", "cannot use the database"),
        ("show --db absent.db", "does not exist"),
        ("show --db notes.txt", "not a database"),
        ("show --target tpu", "unknown target"),
        ("export", "no winners to export"),
        ("export --format zip", "--format"),
        ("export --model gpt2 -o notes.txt", "must be a folder"),
        ("bench --db absent.db", "does not exist"),
        ("bench --peers xformers", "unknown peer"),
        ("bench --workloads workloads.json", "no queries"),
        ("verify --db absent.db", "does not exist"),
        ("verify --random -1", "--random"),
    ],
)
def test_bad_input_exits_with_2(line, cause):
    Path("notes.txt").write_text(notes := "Some notes.\n" * 20)
    Path("odd.json").write_text(json.dumps([DECODE.to_json() | {"dropout": 0.1}]))
    workload_file(Path(), workload((0, 5)))
    result = cli(*line.split(), status=2)
    assert cause in result.stderr and not result.stdout and Path("notes.txt").read_text() == notes


def test_an_error_of_the_system_is_a_failed_job():
    Path("notes.txt").touch()
    assert "cannot write" in cli("export", "--model", "gpt2", "--format", "json", "-o", "notes.txt/x", status=1).stderr


def test_verify_runs_edge_cases_and_random_ones():
    report = printed("verify", "--target", "cpu", "--random", 1, "--only", "no-keys", "--only", "random")
    assert [(entry["workload"]["name"], entry["fault"]) for entry in report] == [("no-keys", None), ("random", None)]


def test_verify_checks_the_winner_and_fails_on_a_wrong_result(tmp_path, monkeypatch):
    plant(DECODE, default(DECODE, partition_keys=11))
    command = ["verify", "--target", "cpu", "--workloads", workload_file(tmp_path, DECODE)]
    assert "partition_keys=11" in cli(*command).stdout

    def wrong(*_):
        raise WrongResultError("out[0] is off")

    monkeypatch.setattr(Rig, "check", wrong)
    result = cli(*command, status=1)
    assert "WRONG decode" in result.stdout and "out[0] is off" in result.stdout and "1 of 1" in result.stderr


def test_bench_beside_a_peer(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("attn_tune.measure.rig.MOST_COPIES", 1)
    options = ["--target", "cpu", "--workloads", workload_file(tmp_path, DENSE)]
    report = printed("bench", *options, "--peers", "torch")
    (row,) = report["rows"]
    assert row["peers_us"] and all(name.startswith("torch") for name in row["peers_us"])
    assert row["speedup"] == pytest.approx(row["peers_us"][row["best_peer"]] / row["time_us"])
    assert report["mean_speedup"] == pytest.approx(row["speedup"])
    assert "cpu, default" in cli("bench", *options, "--peers", "none").stdout
