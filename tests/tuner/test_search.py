"""Whole searches on the CPU."""

import math
import shutil
import subprocess
from concurrent.futures import Future
from dataclasses import replace

import psutil
import pytest
from runtime.examples import CPU, DECODE, PEAKS, default, inputs, plant, run, workload
from tuner.small import stored, write_space

import attn_tune as at
from attn_tune.kernels.families import FAMILIES
from attn_tune.measure.worker import Worker
from attn_tune.problem.checker import Checker
from attn_tune.problem.workload import Workload
from attn_tune.store.database import Database
from attn_tune.store.places import database_path
from attn_tune.store.records import OK, Trial
from attn_tune.targets.binary import Binary
from attn_tune.targets.compiling import fingerprint
from attn_tune.tuner import runner
from attn_tune.tuner.fleet import Facts
from attn_tune.tuner.lab import Lab
from attn_tune.tuner.progress import Display
from attn_tune.tuner.search import _tunable
from attn_tune.tuner.task import Task

DEFAULT = default(DECODE).knobs["partition_keys"]
BROKEN = {"wrong": "return 0;", "crash": "raise(SIGKILL);", "timeout": "for (;;) {}"}


def search(space, **options):
    return at.search([DECODE], "cpu", space=space, **options)


def store(*trials):
    with Database.writing(database_path()) as database:
        for trial in trials:
            database.add_trial(database.subject(CPU, PEAKS, DECODE, fingerprint("llvm")), trial)


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    """Takes how the kernel of each value of partition_keys is to fail."""
    if not shutil.which("cc"):
        pytest.skip("the broken kernels are written in C")
    faults, build, call = {}, Lab.build, Worker.call

    def broken(self, task, config):
        if (fault := faults.get(config.knobs["partition_keys"])) is None:
            return build(self, task, config)
        built = Future()
        if fault == "build":
            built.set_exception(at.CompileError("too many registers"))
            return built
        source = f"#include <signal.h>\nint __tvm_ffi_{fault}(void) {{ {BROKEN[fault]} }}"
        command = ["cc", "-c", "-fPIC", "-xc", "-", "-o", tmp_path / "broken.o"]
        subprocess.run(command, input=source, text=True, check=True)
        built.set_result(Binary(fault, (tmp_path / "broken.o").read_bytes(), b"", ""))
        return built

    def impatient(self, seconds, function, *given):
        assert math.isfinite(seconds)
        hangs = function is runner.trial and given[2].symbol == "timeout"
        return call(self, 1 if hangs else seconds, function, *given)

    monkeypatch.setattr(Lab, "build", broken)
    monkeypatch.setattr(Worker, "call", impatient)
    return faults.update


def test_a_search_stores_each_trial_at_once_resumes_and_is_served(tmp_path, monkeypatch):
    space, calls, counts = write_space(tmp_path, range(10, 50)), at.Dispatcher(), []
    others = set(psutil.Process().children())
    assert calls.lookup(DECODE, "cpu").kind == "default"
    monkeypatch.setattr(Display, "refresh_task", lambda _, task: counts.append((len(task.trials), len(stored()))))

    search(space, trials=5)
    first = stored()
    assert counts == [(count, count) for count in range(6)]
    assert first[0] == (DEFAULT, OK) and all(10 <= keys < 50 and status == OK for keys, status in first[1:])

    (winner,) = search(space, trials=8)
    assert stored()[:5] == first and len(set(stored())) == len(stored()) == 8
    assert winner.workload == DECODE and winner.gain >= 1 and (DEFAULT, OK) in stored("final")
    choice = calls.lookup(DECODE, "cpu")
    assert (choice.kind, choice.config, choice.time_us) == ("exact", winner.config, winner.time_us)
    Checker(inputs(DECODE)).check(run(calls, inputs(DECODE)))
    assert set(psutil.Process().children()) <= others


def test_a_repeated_search_starts_no_process_and_gives_the_same_winner(tmp_path, monkeypatch):
    first = search(space := write_space(tmp_path, [1, 2]))
    before = stored(), stored("final")
    monkeypatch.setattr(Worker, "__init__", lambda _: pytest.fail("it started a process"))
    assert search(space, seed=1) == first and (stored(), stored("final")) == before


@pytest.mark.parametrize(
    ("device", "of", "version", "counts"),
    [
        (CPU, replace(DECODE, name="renamed", weight=7.0), None, True),
        (replace(CPU, name="Another CPU"), DECODE, None, False),
        (CPU, Workload.from_json(DECODE.to_json() | {"dtype": "bfloat16"}), None, False),
        (CPU, Workload.from_json(DECODE.to_json() | {"softcap": 30.0}), None, False),
        (CPU, DECODE, "another compiler", False),
    ],
)
def test_only_trials_of_the_same_device_call_and_kernels_count(device, of, version, counts):
    with Database.writing(database_path()) as database:
        subject = database.subject(device, PEAKS, of, version or fingerprint("llvm"))
        database.add_trial(subject, Trial(default(DECODE), OK, 1.0))
        task = Task.stored(DECODE, Facts(CPU, PEAKS, 0, True), database, {"cpu": FAMILIES["cpu"].space()}, 8)
    assert bool(task.trials) == counts


def test_equal_workloads_add_their_weights_and_a_fixed_one_is_passed_over():
    news, fixed = [], workload((1, 5), batch_invariant=True)
    given = [replace(DECODE, weight=2.0), fixed, replace(DECODE, name="twin", weight=3.0)]
    assert _tunable(given, news.append) == [replace(DECODE, weight=5.0)] and "nothing to tune" in news[0]


def test_failures_are_recorded_and_the_search_goes_on(tmp_path, sabotage):
    faults = {1: "build", 2: "wrong", 3: "crash", 4: "timeout"}
    sabotage(faults)
    (winner,) = search(write_space(tmp_path, [*faults, 5, 999]))
    assert dict(stored()) == faults | {5: OK, 999: OK, DEFAULT: OK}
    assert winner.config.knobs["partition_keys"] not in faults
    with Database.writing(database_path()) as database:
        trials = database.trials(database.subject(CPU, PEAKS, DECODE, fingerprint("llvm")))
    errors = {trial.status: trial.error for trial in trials}
    assert "registers" in errors["build"] and "not written" in errors["wrong"] and "status -9" in errors["crash"]


def test_a_finalist_that_passed_by_luck_is_left_out(tmp_path, sabotage):
    store(Trial(default(DECODE, partition_keys=2), OK, 0.01), Trial(default(DECODE, rows=10**6), OK, 0.01))
    sabotage({2: "wrong"})
    (winner,) = search(write_space(tmp_path, [2]), trials=1)
    assert winner.config == default(DECODE)
    assert sorted(stored("final")) == [(2, "wrong"), (DEFAULT, OK)]


def test_when_nothing_passes_the_error_gives_the_defaults_fault(tmp_path, sabotage):
    sabotage({DEFAULT: "build"})
    with pytest.raises(at.AttnTuneError, match=r"decode: no config passed.*too many registers"):
        search(write_space(tmp_path, [DEFAULT]))
    assert at.Dispatcher().lookup(DECODE, "cpu").kind == "default"


def test_an_old_winner_is_measured_again_first(tmp_path):
    plant(DECODE, default(DECODE, partition_keys=23), version="old")
    search(write_space(tmp_path, range(10, 50)), trials=2)
    assert sorted(stored()) == [(23, OK), (DEFAULT, OK)]


def test_with_no_time_left_only_the_default_is_measured(tmp_path):
    (winner,) = search(write_space(tmp_path, range(10, 50)), minutes=1e-9)
    assert stored() == [(DEFAULT, OK)] and (winner.config, winner.gain) == (default(DECODE), 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"trials": 0}, "trials is 0"),
        ({"minutes": math.nan}, "minutes is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"space": "absent.toml"}, "cannot read absent.toml"),
        ({"space": 3}, "space is 3"),
        ({"workloads": [workload((1, 5), batch_invariant=True)]}, "nothing to tune"),
        ({"workloads": [workload((0, 5))]}, "no queries"),
        ({"workloads": [DECODE, workload((1, 2**26), q_heads=1024, kv_heads=1024)]}, "GB free"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(options, cause):
    with pytest.raises(at.InputError, match=cause):
        at.search(**{"workloads": [DECODE], "target": "cpu"} | options)
    assert not database_path().exists()


def test_a_space_for_another_target_is_refused(tmp_path):
    (space := tmp_path / "gpu.toml").write_text('family = "mma"')
    with pytest.raises(at.InputError, match="no space for a family that runs on llvm"):
        search(space)


def test_a_space_without_a_legal_config_is_refused(tmp_path):
    (space := tmp_path / "space.toml").write_text('family = "cpu"\n[knobs]\nrows = 4\nregister_rows = 8')
    with pytest.raises(at.InputError, match="no config that serves decode"):
        search(space)
