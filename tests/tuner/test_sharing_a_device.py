"""Times taken while another program uses the GPU become neither trials nor winners."""

import subprocess
import sys
from contextlib import nullcontext
from itertools import cycle, islice
from types import SimpleNamespace

import pytest
from runtime.examples import DECODE, GPU
from tuner.small import stored, write_space

import attn_tune as at
from attn_tune.measure.stopwatch import Stopwatch
from attn_tune.measure.worker import Worker
from attn_tune.targets import open_target
from attn_tune.tuner import lab, runner

HOG = """
import torch
square = torch.ones(8192, 8192, device="cuda")
square @ square
print(flush=True)
while True:
    square @ square
"""


@pytest.mark.parametrize(
    ("passes", "shared"),
    [([660, 662, 700], False), ([660] * 7 + [9000] + [660] * 100, False), ([660, 660, 2700], True)],
    ids=["alone", "one hiccup", "turns"],
)
def test_turns_show_in_the_times_of_equal_passes(passes, shared):
    times = cycle(passes)
    gpu = SimpleNamespace(
        device=GPU, is_host=True, measuring=nullcontext, record=lambda _: lambda count: list(islice(times, count))
    )
    assert Stopwatch(gpu).is_shared() == shared


def test_the_runner_gives_no_time_on_a_shared_device(monkeypatch):
    monkeypatch.setattr(Stopwatch, "is_shared", lambda _: True)
    monkeypatch.setattr(runner, "_rigs", {"key": None})
    monkeypatch.setattr(runner, "_checked", lambda *_: ([int], 1.0))
    runner.begin("llvm", 0)
    for measure in (lambda: runner.trial("key", None, None, 1.0), lambda: runner.final("key", [(None, None)])):
        with pytest.raises(runner.DeviceBusyError):
            measure()


@pytest.fixture
def intruder(monkeypatch):
    """The numbers of the measurements during which the device is shared."""
    busy, measurements, call = set(), [], Worker.call

    def disturbed(self, seconds, function, *given):
        if function in (runner.trial, runner.final):
            measurements.append(function)
            if len(measurements) in busy:
                raise runner.DeviceBusyError("another program is using it")
        return call(self, seconds, function, *given)

    monkeypatch.setattr(Worker, "call", disturbed)
    monkeypatch.setattr(lab, "BUSY_PAUSE", 0)
    return busy


def test_a_search_waits_for_the_other_program(tmp_path, intruder, capsys):
    intruder.update({2, 3, 5})  # a trial, its second attempt, and the final
    at.search([DECODE], "cpu", space=write_space(tmp_path, [1]), progress=True)
    assert [status for _, status in stored() + stored("final")] == ["ok"] * 4
    assert capsys.readouterr().err.count("another program") == 2


def test_if_it_stays_the_search_ends_with_no_winner(tmp_path, intruder, monkeypatch):
    intruder.update(range(2, 100))
    monkeypatch.setattr(lab, "BUSY_SECONDS", 0)
    with pytest.raises(at.AttnTuneError, match=r"another program.*resumes"):
        at.search([DECODE], "cpu", space=write_space(tmp_path, [1]))
    assert len(stored()) == 1 and at.Dispatcher().lookup(DECODE, "cpu").kind == "default"


@pytest.mark.gpu
def test_a_real_program_is_noticed():
    pytest.importorskip("torch")
    stopwatch = Stopwatch(open_target("cuda"))
    assert not any(stopwatch.is_shared() for _ in range(50)), "this test needs the GPU to itself"
    with subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE) as hog:
        try:
            assert hog.stdout.readline()
            assert all(stopwatch.is_shared() for _ in range(10))
        finally:
            hog.kill()
