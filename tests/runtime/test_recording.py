"""ATTN_TUNE_RECORD."""

import pytest
from runtime.examples import DECODE, DENSE, RAGGED, inputs, python, run, workload, workload_file

import attn_tune as at
from attn_tune.measure.cases import edge_cases
from attn_tune.problem.workload import Shape, read_workloads
from attn_tune.runtime import recording
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.sources import Pinned
from attn_tune.targets import open_target


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_TUNE_RECORD", str(path := tmp_path / "calls.json"))
    return path


def saved(file):
    recording.recorder().save()
    return read_workloads(file)


def test_calls_are_counted_on_the_long_way_and_the_shortcut(file):
    torch, calls = pytest.importorskip("torch"), at.Dispatcher()
    for layer in range(5):
        run(calls, inputs(DENSE), torch.tensor, scale=0.1 * (layer % 2))
    assert any(calls._shortcuts.values())
    for case in (DECODE, DECODE, RAGGED):
        run(calls, inputs(case))
    run(Dispatcher.over(Pinned(open_target("cpu"))), inputs(RAGGED))  # as the tuner's own calls
    with pytest.raises(at.InputError):
        run(calls, inputs(DECODE), kv_lens=inputs(DECODE).arrays["kv_lens"] + 10**6)
    dense, decode, ragged = saved(file)
    assert [(x.spec, x.weight) for x in (dense, decode, ragged)] == [
        (DENSE.spec, 5),
        (DECODE.spec, 2),
        (RAGGED.spec, 1),
    ]
    assert dense.batch == ((2, 3, 20),)
    run(calls, inputs(DECODE))
    assert [x.weight for x in saved(file)] == [5, 3, 1]


def test_growing_lengths_make_few_workloads(file):
    for length in range(1, 5000):
        recording.recorder().counter(DENSE.spec, Shape(1, 3, length, 3), 10**9, {})()
    assert len(saved(file)) == 14 and sum(x.weight for x in saved(file)) == 4999


def test_a_wide_page_table_counts_only_what_the_cache_can_hold(file):
    recording.recorder().counter(DECODE.spec, Shape(64, 64, 2**17, 1), 64 * 2000, {})()
    assert saved(file)[0].batch == ((64, 1, 2000),)


@pytest.mark.parametrize(
    ("shape", "q_lens"),
    [
        (Shape(4, 12, 900), [3] * 4),
        (Shape(4, 515, 900), [512, 1, 1, 1]),
        (Shape(4, 515, 900, 200), [200, 200, 114, 1]),
        (Shape(4, 515, 900, 2), [129, 129, 129, 128]),
        (Shape(4, 3, 900), [1, 1, 1, 0]),
    ],
)
def test_queries_are_dealt_as_the_host_would_guess(file, shape, q_lens):
    recording.recorder().counter(RAGGED.spec, shape, 10**9, {})()
    assert saved(file)[0].q_lens.tolist() == q_lens


def test_every_option_comes_back_as_the_same_spec(file, monkeypatch):
    monkeypatch.setattr("attn_tune.runtime.plan.Plan._launch", lambda *_: None)
    cases = [case for case in edge_cases() if case.shape.queries and case.kv_lens.max() < 1000]
    for case in cases:
        at.Dispatcher().attend(case.spec.layout, inputs(case).arrays, inputs(case).options)
    assert {(x.spec, x.window, x.shared_prefix) for x in saved(file)} == {
        (x.spec, x.window, x.shared_prefix) for x in cases
    }


def test_processes_add_to_one_file_and_keep_what_it_held(tmp_path):
    at.Dispatcher().warmup([DECODE], "cpu")
    file = workload_file(tmp_path, own := workload((1, 7), name="mine"))
    program = """
        import os, sys, time, attn_tune as at
        from attn_tune.runtime import recording
        from runtime.examples import DECODE, inputs, run
        recording.SAVE_SECONDS, before = 0.01, os.stat(sys.argv[1]).st_ino
        run(at, inputs(DECODE))
        while os.stat(sys.argv[1]).st_ino == before:  # as it would be if the process were killed
            time.sleep(0.01)
        run(at, inputs(DECODE))
        children = [os.fork(), os.fork()]
        for _ in range(10):
            run(at, inputs(DECODE))
        for child in filter(None, children if children[0] else children[1:]) if children[1] else ():
            os.waitpid(child, 0)
    """
    python(program, file, ATTN_TUNE_RECORD=file)
    recorded, kept = read_workloads(file)
    assert (recorded.weight, kept) == (2 + 4 * 10, own)


def test_a_file_of_something_else_is_refused_and_kept(file):
    file.write_text("notes")
    with pytest.raises(at.InputError, match=r"ATTN_TUNE_RECORD.*not valid JSON"):
        run(at.Dispatcher(), inputs(DECODE))
    assert file.read_text() == "notes"


def test_counts_outlast_a_failed_save(file, caplog):
    run(at.Dispatcher(), inputs(DECODE))
    file.mkdir()
    (file / "x").touch()
    recording.recorder().save()
    assert "cannot record" in caplog.text
    file.rename(file.with_name("away"))
    assert saved(file)[0].weight == 1
