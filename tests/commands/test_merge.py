"""Joining databases."""

import json
import sqlite3
from contextlib import closing

import pytest
from runtime.examples import CPU, DECODE, DENSE, GPU, cli, default, plant, sql

from attn_tune.store.database import read_winners

FIRST, SECOND = (default(DECODE, partition_keys=keys) for keys in (7, 9))


@pytest.fixture
def own(tmp_path):
    return tmp_path / "own.db"


@pytest.fixture
def other(tmp_path):
    return tmp_path / "other.db"


def merge(source, destination):
    (outcome,) = json.loads(cli("merge", source, "--db", destination, "--json").stdout)
    return outcome["new_trials"]


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def date(path, day):
    sql(path, f"UPDATE trials SET created_at = '2020-01-{day:02}T00:00:00Z'")


def test_rows_keep_their_device_and_workload_although_the_ids_differ(own, other):
    plant(DENSE, default(DENSE), db=own)
    plant(DECODE, default(DECODE, GPU), GPU, "another", db=other)
    plant(DECODE, FIRST, db=other)
    expected, source = read_winners(own) + read_winners(other), other.read_bytes()
    assert merge(other, own) == 4
    assert sorted(read_winners(own), key=repr) == sorted(expected, key=repr)
    assert other.read_bytes() == source


def test_merging_again_or_into_itself_changes_nothing(own, other):
    plant(DECODE, FIRST, db=other)
    assert merge(other, own) == 2
    before = dump(own)
    assert [merge(other, own), merge(own, own), merge(own, other)] == [0, 0, 0]
    assert dump(own) == before


@pytest.mark.parametrize(("day", "winner"), [(1, FIRST), (3, SECOND)])
def test_the_later_winner_counts(own, other, day, winner):
    plant(DECODE, FIRST, db=own)
    plant(DECODE, SECOND, db=other)
    date(own, 2)
    date(other, day)
    merge(other, own)
    assert [(x.device, x.config) for x in read_winners(own)] == [(CPU, winner)]


def test_trials_that_differ_in_one_column_are_all_kept(own, other):
    plant(DECODE, FIRST, db=other)
    merge(other, own)
    for change in ("error = 'late'", "noise_us = 0.5", "fingerprint = 'old'", "stage = 'search'"):
        sql(other, f"UPDATE trials SET {change} WHERE chosen")
        assert merge(other, own) == 1


def test_a_trial_without_its_workload_is_named_and_nothing_is_added(own, other):
    plant(DECODE, FIRST, db=other)
    sql(other, "UPDATE trials SET workload_id = 9 WHERE id = 2")
    assert "other.db: row 2 of trials" in cli("merge", other, "--db", own, status=2).stderr
    assert not own.exists()


@pytest.mark.parametrize("content", [None, b"not a database, but long enough to have a header" * 9])
def test_a_source_that_cannot_be_read_is_named_and_creates_nothing(own, other, content):
    if content:
        other.write_bytes(content)
    assert other.name in cli("merge", other, "--db", own, status=2).stderr
    assert not own.exists()
