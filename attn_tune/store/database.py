"""Trials into the database, and trials and winners out of it."""

import json
import logging
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from attn_tune.problem.fields import finite
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Workload
from attn_tune.space.config import RUN_TIME_KNOBS, Config
from attn_tune.space.device import Device, Peaks
from attn_tune.store.connection import for_reading, for_writing, transaction
from attn_tune.store.places import database_path, existing_database
from attn_tune.store.records import OK, History, Trial, Winner
from attn_tune.store.results import config_from_json, device_from_json

DEVICE_COLUMNS = [field.name for field in fields(Device)]
HAS_BUILD = f"""
    iif(json_valid(knobs), json_remove(knobs, {", ".join(f"'$.{name}'" for name in RUN_TIME_KNOBS)}), NULL)
    IN (SELECT value FROM json_each(:builds))
"""


class Subject(NamedTuple):
    """What a trial's time is a fact about."""

    device_id: int
    workload_id: int
    fingerprint: str


class Database:
    """A query that is given a device, specs or workloads' names reads only their rows."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path = connection, path

    @classmethod
    @contextmanager
    def writing(cls, path: Path) -> Iterator[Self]:
        with for_writing(path) as connection:
            yield cls(connection, path)

    @classmethod
    @contextmanager
    def reading(cls, path: Path) -> Iterator[Self]:
        with for_reading(path) as connection:
            yield cls(connection, path)

    def subject(self, device: Device, peaks: Peaks, workload: Workload, fingerprint: str) -> Subject:
        spec, shape = workload.spec, workload.shape
        columns = {name: getattr(spec, name) for name in ("q_heads", "kv_heads", "head_dim", "dtype", "layout")}
        sizes = {"batch": shape.batch, "queries": shape.queries, "kv_capacity": shape.kv_capacity}
        with transaction(self._connection):
            about = {"spec_id": self._id("specs", {"definition": spec.key}, columns), "name": workload.name}
            workload_id = self._id("workloads", {"definition": workload.key}, about | sizes)
            return Subject(self._id("devices", asdict(device), peaks._asdict()), workload_id, fingerprint)

    def add_trial(self, subject: Subject, trial: Trial) -> None:
        with transaction(self._connection):
            self._insert_trial(subject, trial, stage="search")

    def add_final(self, subject: Subject, default: Trial, others: Sequence[Trial], chosen: Config | None) -> None:
        with transaction(self._connection):
            for x in (default, *others):
                self._insert_trial(subject, x, stage="final", is_default=x is default, chosen=x.config == chosen)

    def _id(self, table: str, identity: dict[str, Any], rest: dict[str, Any]) -> int:
        """Of the row with this identity, which is added if there is none."""
        row = self._connection.execute(f"SELECT id FROM {table} WHERE {_equal(identity)}", identity).fetchone()
        return row["id"] if row else self._insert(table, identity | rest)

    def _insert_trial(self, subject: Subject, trial: Trial, **role: object) -> None:
        outcome = {name: getattr(trial, name) for name in ("status", "time_us", "noise_us", "error")}
        config = {"family": trial.config.family, "knobs": trial.config.key}
        self._insert("trials", subject._asdict() | config | outcome | role)

    def _insert(self, table: str, row: Mapping[str, Any]) -> int:
        sql = f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})"
        return self._connection.execute(sql, row).lastrowid or 0

    def trials(self, subject: Subject, builds: Collection[Config] | None = None) -> list[Trial]:
        """Those of the search stage, oldest first. With `builds`, only those that have the knobs of one."""
        sql = f"""
            SELECT family, knobs, status, time_us, noise_us, error FROM trials
            WHERE {_equal(Subject._fields)} AND stage = 'search' AND {"true" if builds is None else HAS_BUILD}
            ORDER BY id
        """
        keys = json.dumps([build.knobs for build in builds or ()])
        return self._readable(_trial, sql, subject._asdict() | {"builds": keys})

    def is_settled(self, subject: Subject) -> bool:
        """Whether a final has chosen a winner since the last trial."""
        sql = f"SELECT chosen FROM trials WHERE {_equal(Subject._fields)} AND (chosen OR stage = 'search')"
        last = self._connection.execute(f"{sql} ORDER BY id DESC LIMIT 1", subject._asdict()).fetchone()
        return bool(last and last["chosen"])

    def specs(self, device: Device, head_dim: int, group: int) -> list[Spec]:
        """Those with such heads that have a winner."""
        scope, parameters = self._scope(device)
        sql = f"""
            SELECT definition FROM specs WHERE id IN (
                SELECT spec_id FROM devices CROSS JOIN workloads WHERE {scope}
                AND spec_id IN (SELECT id FROM specs WHERE head_dim = :head_dim AND q_heads = :group * kv_heads)
                AND EXISTS (SELECT 1 FROM trials WHERE chosen AND device_id = devices.id AND workload_id = workloads.id)
            )
        """
        parameters |= {"head_dim": head_dim, "group": group}
        return self._readable(lambda row: Spec(**json.loads(row["definition"])), sql, parameters)

    def names(self, device: Device | None = None) -> list[str]:
        """Of the workloads that have trials."""
        scope, parameters = self._scope(device)
        sql = f"""
            SELECT DISTINCT workloads.name FROM devices CROSS JOIN workloads
            WHERE {scope} AND EXISTS (SELECT 1 FROM trials WHERE device_id = devices.id AND workload_id = workloads.id)
        """
        return self._readable(lambda row: str(row["name"]), sql, parameters)

    def winners(
        self, device: Device | None = None, specs: Collection[Spec] | None = None, names: Collection[str] | None = None
    ) -> list[Winner]:
        """The latest first."""
        scope, parameters = self._scope(device, specs, names)
        sql = f"""
            SELECT winners.*, devices.*, workloads.definition FROM devices CROSS JOIN workloads
            CROSS JOIN winners ON winners.device_id = devices.id AND winners.workload_id = workloads.id
            WHERE {scope} ORDER BY trial_id DESC
        """
        return self._readable(_winner, sql, parameters)

    def histories(
        self,
        device: Device | None = None,
        specs: Collection[Spec] | None = None,
        names: Collection[str] | None = None,
        builds: Collection[Config] | None = None,
    ) -> list[History]:
        scope, parameters = self._scope(device, specs, names)
        sql = f"""
            SELECT devices.*, definition, workloads.name AS workload, device_id, workload_id, fingerprint
            FROM devices CROSS JOIN workloads CROSS JOIN trials ON trials.id = (
                SELECT id FROM trials WHERE device_id = devices.id AND workload_id = workloads.id
                ORDER BY created_at DESC, id DESC LIMIT 1
            ) WHERE {scope} ORDER BY device_id, workload_id
        """

        def history(row: sqlite3.Row) -> History:
            subject = Subject(*(row[name] for name in Subject._fields))
            return History(_device(row), _workload(row), str(row["fingerprint"]), self.trials(subject, builds))

        return self._readable(history, sql, parameters)

    def _scope(
        self, device: Device | None, specs: Collection[Spec] | None = None, names: Collection[str] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """A condition on the tables devices and workloads, and its parameters."""
        conditions, parameters = ["true"], dict[str, Any]()
        if device is not None:
            conditions += [f"devices.{column} = :{column}" for column in DEVICE_COLUMNS]
            parameters |= asdict(device)
        if specs is not None:
            conditions.append("spec_id IN (SELECT specs.id FROM json_each(:specs) JOIN specs ON definition = value)")
            parameters["specs"] = json.dumps([spec.key for spec in specs])
        if names is not None:
            conditions.append("workloads.name IN (SELECT value FROM json_each(:names))")
            parameters["names"] = json.dumps(list(names))
        return " AND ".join(conditions), parameters

    def _readable[Record](self, parse: Callable[[sqlite3.Row], Record], sql: str, parameters: Any = ()) -> list[Record]:
        """A row that was edited, or that has a later version's option, does not take the others with it."""
        records, faults = [], []
        for row in self._connection.execute(sql, parameters).fetchall():
            try:
                records.append(parse(row))
            except (ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
                faults.append(error)
        if faults:
            log = logging.getLogger("attn_tune")
            log.warning("attn-tune cannot read %d of the rows in %s: %s", len(faults), self._path, faults[0])
        return records


def read[Record](given: Path | None, query: Callable[[Database], list[Record]]) -> list[Record]:
    """From the given database, which must exist, or else from the user's, which need not."""
    if not (path := database_path(existing_database(given))).exists():
        return []
    with Database.reading(path) as database:
        return query(database)


def read_winners(given: Path | None) -> list[Winner]:
    return read(given, Database.winners)


def _equal(columns: Iterable[str]) -> str:
    return " AND ".join(f"{column} = :{column}" for column in columns)


@lru_cache(maxsize=2**16)  # workloads share most of the configs that they try
def _config(family: str, knobs: str) -> Config:
    return config_from_json(family, json.loads(knobs))


def _time(row: sqlite3.Row, column: str) -> float:
    return finite(column, row[column], positive=True)


def _trial(row: sqlite3.Row) -> Trial:
    time_us = _time(row, "time_us") if row["status"] == OK else None
    return Trial(_config(row["family"], row["knobs"]), row["status"], time_us, row["noise_us"], row["error"])


def _device(row: sqlite3.Row) -> Device:
    return device_from_json({column: row[column] for column in DEVICE_COLUMNS})


def _workload(row: sqlite3.Row) -> Workload:
    return Workload.from_json(json.loads(row["definition"]) | {"name": row["workload"]})


def _winner(row: sqlite3.Row) -> Winner:
    peaks = Peaks(*(finite(name, row[name], positive=name != "launch_us") for name in Peaks._fields))
    config, fingerprint = _config(row["family"], row["knobs"]), str(row["fingerprint"])
    default_us = None if row["default_us"] is None else _time(row, "default_us")
    return Winner(_device(row), peaks, _workload(row), config, _time(row, "time_us"), default_us, fingerprint)
