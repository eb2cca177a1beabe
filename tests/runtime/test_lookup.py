"""Which config a call gets, and the reason given."""

import logging
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from runtime.examples import CPU, DECODE, GPU, default, inputs, plant, run, workload

import attn_tune as at
from attn_tune.problem.checker import Checker
from attn_tune.runtime import sources
from attn_tune.runtime.sources import Tuned
from attn_tune.store.places import database_path
from attn_tune.store.results import Result
from attn_tune.targets.compiling import fingerprint

SHORT, LONG = workload((1, 512), name="short"), workload((1, 65536), name="long")


def marked(mark, of=SHORT, device=GPU):
    """A legal config that can be told from others."""
    return default(of, device, partition_keys=mark)


def chosen(of, device=GPU):
    return Tuned(None).choose(of.spec, of.shape, device)


@pytest.fixture
def ship(monkeypatch):
    results = []
    monkeypatch.setattr(sources, "shipped_results", lambda device: results)
    return lambda of, config: results.append(
        Result(of.name, of.spec, of.shape, config, 5.0, fingerprint("cuda"), "the shipped results")
    )


def test_with_nothing_tuned_it_is_the_default_and_no_database_is_made():
    choice = at.Dispatcher().lookup(DECODE.to_json(), "cpu")
    assert (choice.kind, choice.config, choice.time_us) == ("default", default(DECODE), None)
    assert "nothing like it was tuned" in choice.reason
    assert not database_path().exists()


def test_an_exact_winner_comes_with_its_time():
    plant(SHORT, marked(11), GPU)
    plant(LONG, marked(22), GPU)
    choice = chosen(SHORT)
    assert (choice.kind, choice.config, choice.time_us) == ("exact", marked(11), 10.0)
    assert "short, from your database" in choice.reason


@pytest.mark.parametrize(("kv_len", "mark"), [(16, 11), (2000, 11), (30_000, 22), (10**6, 22)])
def test_else_the_nearest_without_a_time(kv_len, mark):
    plant(SHORT, marked(11), GPU)
    plant(LONG, marked(22), GPU)
    choice = chosen(workload((1, kv_len)))
    assert (choice.kind, choice.config, choice.time_us) == ("nearest", marked(mark), None)


@pytest.mark.parametrize("fields", [{"softcap": 30.0}, {"layout": "dense"}, {"dtype": "bfloat16"}, {"page_size": 1}])
def test_a_winner_carries_over_options_and_layouts(fields):
    plant(SHORT, marked(11), GPU)
    choice = chosen(workload((1, 512), **fields))
    assert (choice.kind, choice.config) == ("nearest", marked(11))


@pytest.mark.parametrize("other", [workload((512, 512)), workload((1, 512), head_dim=128)], ids=["prefill", "wider"])
def test_a_winner_of_unlike_work_does_not(other):
    plant(SHORT, marked(11), GPU)
    assert chosen(other).kind == "default"


def test_the_users_winner_comes_before_the_shipped_one(ship):
    ship(SHORT, marked(33))
    assert chosen(SHORT).config == marked(33) and "shipped" in chosen(SHORT).reason
    plant(LONG, marked(22), GPU)
    assert chosen(SHORT).config == marked(33)  # exact before nearest
    plant(SHORT, marked(11), GPU)
    assert chosen(SHORT).config == marked(11)


def test_the_latest_final_counts():
    plant(SHORT, marked(11), GPU)
    plant(SHORT, marked(12), GPU)
    assert chosen(SHORT).config == marked(12)


@pytest.mark.parametrize("difference", [{"name": "Another GPU"}, {"units": 14}, {"arch": "sm_89"}])
def test_another_devices_winner_is_never_used(difference):
    plant(SHORT, marked(11), replace(GPU, **difference))
    assert chosen(SHORT).kind == "default"


def test_an_old_winner_is_a_hint_without_a_time():
    plant(SHORT, marked(11), GPU, version="old")
    choice = chosen(SHORT)
    assert (choice.config, choice.time_us) == (marked(11), None)
    assert "another version" in choice.reason


@pytest.mark.parametrize(
    "change",
    [
        "family = 'gone'",
        "family = 'mma'",
        "family = x'00'",
        "knobs = json_set(knobs, '$.rows', 1000000)",
        "knobs = json_set(knobs, '$.rows', 0)",
        "knobs = json_set(knobs, '$.rows', 2.5)",
        "knobs = json_set(knobs, '$.rows', '1); abort(); //')",
        "knobs = json_set(knobs, '$.partitions', -1)",
        "knobs = json_set(knobs, '$.partition_keys', 1099511627776)",
        "knobs = json_set(knobs, '$.spec', 1)",
        "knobs = json_remove(knobs, '$.keys')",
        "knobs = '[1]'",
        "knobs = 'not JSON'",
        "time_us = NULL",
        "time_us = 0",
    ],
)
def test_a_bad_row_is_ignored_and_the_others_still_count(change):
    plant(LONG, marked(22, DECODE, CPU))
    plant(DECODE, marked(11, DECODE, CPU))
    with closing(sqlite3.connect(database_path())) as connection, connection:
        connection.execute(f"UPDATE trials SET {change} WHERE id = (SELECT max(id) FROM trials)")
    calls = at.Dispatcher()
    assert calls.lookup(DECODE, "cpu").knobs["partition_keys"] == 22
    Checker(inputs(DECODE)).check(run(calls, inputs(DECODE)))


def test_a_call_runs_what_lookup_names(monkeypatch):
    plant(DECODE, marked(11, DECODE, CPU))
    served, serve = [], sources.Source.serve
    monkeypatch.setattr(sources.Source, "serve", lambda *given: served.append(serve(*given)) or served[-1])
    run(at.Dispatcher(), inputs(DECODE))
    assert served == [marked(11, DECODE, CPU)]


def test_a_dispatcher_reads_its_own_database_once_until_reloaded(tmp_path):
    calls = at.Dispatcher(db=str(tmp_path / "own.db"))
    assert calls.lookup(DECODE, "cpu").kind == "default"
    plant(DECODE, default(DECODE), db=tmp_path / "own.db")
    assert calls.lookup(DECODE, "cpu").kind == "default"
    calls.reload()
    assert calls.lookup(DECODE, "cpu").kind == "exact"
    assert at.Dispatcher().lookup(DECODE, "cpu").kind == "default"


def test_a_fallback_is_explained_and_logged_once(caplog):
    device, source = replace(GPU, name="Never warned of"), Tuned(None)
    with caplog.at_level(logging.WARNING, "attn_tune"):
        source.serve(SHORT.spec, SHORT.shape, device)
        assert not caplog.messages
        for length in (100, 200, 5000):
            single = workload((1, length), rope={"rotary_dim": 8})
            assert source.serve(single.spec, single.shape, device).family == "simt"
    (warning,) = caplog.messages
    for text in (warning, chosen(single).reason):
        assert "mma cannot serve it" in text and "rotary_dim" in text


def test_a_family_with_no_config_that_fits_leaves_the_call_to_the_next():
    wide, small = workload((64, 64), head_dim=512, dtype="float32"), replace(GPU, shared_bytes=99 * 1024)
    choice = Tuned(None).choose(wide.spec, wide.shape, small)
    assert choice.family == "simt" and "none of its configs fits" in choice.reason
