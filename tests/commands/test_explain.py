"""What a workload would run, and what each knob is worth there."""

import json

import pytest
from runtime.examples import CPU, DECODE, GPU, PEAKS, cli, default, plant, workload, workload_file

from attn_tune.store.database import Database
from attn_tune.store.places import database_path
from attn_tune.store.records import OK, Trial
from attn_tune.targets.compiling import fingerprint

PREFILL = workload((16, 128), name="prefill")


def store(times, device=CPU, version=None):
    """Takes the time, or None for a failure, of each (keys, partition_keys)."""
    with Database.writing(database_path()) as database:
        subject = database.subject(device, PEAKS, DECODE, version or fingerprint("llvm"))
        for (keys, partition_keys), time in times.items():
            config = default(DECODE, keys=keys, partition_keys=partition_keys)
            database.add_trial(subject, Trial(config, OK if time else "wrong", time))


def explained(*argv):
    return json.loads(cli("explain", "--target", "cpu", *argv, "--json").stdout)


@pytest.fixture
def tuned():
    store({(32, 7): 1.0}, version="an earlier one")
    store({(32, 7): 2.0}, GPU)
    store({(64, 7): 10.0, (64, 9): 40.0, (32, 7): 30.0, (32, 9): 15.0, (16, 7): None})
    plant(DECODE, default(DECODE, keys=64, partition_keys=7))


def test_a_value_is_worth_its_best_trial_on_this_device_and_version(tuned):
    (answer,) = explained()
    assert (answer["workload"], answer["kind"], answer["time_us"]) == ("decode", "exact", 10.0)
    assert answer["worth"]["keys"] == {"32": 1.5, "64": 1.0}
    assert answer["worth"]["partition_keys"] == {"7": 1.0, "9": 1.5}
    assert "32: +50%" in cli("explain", "--target", "cpu").stdout


def test_a_workload_that_was_not_tuned_is_explained_by_its_neighbour_or_as_a_default(tuned, tmp_path):
    near, far = explained("--workloads", workload_file(tmp_path, workload((1, 900), name="longer"), PREFILL))
    assert (near["kind"], near["time_us"], near["worth"]["keys"]["32"]) == ("nearest", None, 1.5)
    assert (far["kind"], far["knobs"], far["worth"]) == ("default", default(PREFILL).knobs, {})


def test_without_a_database_the_default_set_is_explained():
    assert {answer["kind"] for answer in explained()} == {"default"}
    assert not database_path().exists()
