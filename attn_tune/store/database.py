"""The SQLite database of trials.

It keeps SQLite's rollback journal: a database left in WAL mode does not open in a read-only folder. Each write is one
short transaction that takes the lock at its start, so concurrent writers wait in turn.
"""

import json
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, fields
from importlib import resources
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import sqlite_utils

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.problem.fields import finite
from attn_tune.problem.workload import Workload
from attn_tune.space.config import Config
from attn_tune.space.device import Device, Peaks
from attn_tune.store.places import database_path, existing_database
from attn_tune.store.records import OK, History, Trial, Winner
from attn_tune.store.results import config_from_json, device_from_json, malformed_as_input_error

Record = TypeVar("Record")

APPLICATION_ID = int.from_bytes(b"attn")
WAIT_SECONDS = 120
# The tables that trials refer to, each after those that it refers to, with the columns that tell its rows apart.
IDENTITIES = {"devices": [field.name for field in fields(Device)], "specs": ["definition"], "workloads": ["definition"]}
NOT_READABLE = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


class Subject(NamedTuple):
    """What a trial's time is a fact about."""

    device_id: int
    workload_id: int
    fingerprint: str


def migrations() -> list[str]:
    """In order. A database's user_version counts those that it has had."""
    files = sorted((file for file in resources.files("attn_tune.db").iterdir() if file.name.endswith(".sql")), key=str)
    return [file.read_text("utf-8") for file in files]


def _statements(script: str) -> Iterator[str]:
    """executescript would commit first, and so give up the lock."""
    statement = ""
    for line in script.splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            yield statement
            statement = ""


class Database:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._db, self._path = sqlite_utils.Database(connection, execute_plugins=False), path

    @classmethod
    @contextmanager
    def writing(cls, path: Path) -> Iterator[Self]:
        with cls._opened(path, "rwc") as database:
            database._migrate()
            yield database

    @classmethod
    @contextmanager
    def reading(cls, path: Path) -> Iterator[Self]:
        """Changes nothing: a file of an older format is migrated in memory. It opens without write access too."""
        with cls._opened(path, "rw") as database:  # "ro" could not roll back the journal of a killed writer
            if database._version() == len(migrations()):
                yield database
                return
            with closing(sqlite3.connect(":memory:", isolation_level=None)) as memory:
                database._db.conn.backup(memory)
                (copy := cls(memory, path))._migrate()
                yield copy

    @classmethod
    @contextmanager
    def _opened(cls, path: Path, mode: str) -> Iterator[Self]:
        try:
            if "c" in mode:
                path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder of the database {path}: {error.strerror}") from None
        try:
            uri = f"{path.absolute().as_uri()}?mode={mode}"
            with closing(
                sqlite3.connect(uri, WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
            ) as connection:
                yield cls(connection, path)
        except sqlite3.Error as error:
            kind = InputError if getattr(error, "sqlite_errorcode", 0) & 0xFF in NOT_READABLE else AttnTuneError
            raise kind(f"cannot use the database {path}: {error}") from None

    def _version(self) -> int:
        sql = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, objects = self._db.execute(sql).fetchone()
        if application != APPLICATION_ID and (application or version or objects):
            raise InputError(f"{self._path} is another program's database")
        if version > (latest := len(migrations())):
            raise InputError(
                f"{self._path} has format {version}, from a newer attn-tune; this one reads up to {latest}"
            )
        return version

    def _migrate(self) -> None:
        with self._transaction():
            for version, script in list(enumerate(migrations(), 1))[self._version() :]:
                for statement in _statements(script):
                    self._db.conn.execute(statement)
                self._db.conn.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                self._db.conn.execute(f"PRAGMA user_version = {version}")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db.conn:
            self._db.conn.execute("BEGIN IMMEDIATE")
            yield

    def _id(self, table: str, identity: dict[str, Any], rest: dict[str, Any]) -> int:
        """Of the row with this identity, which is added if there is none."""
        where = " AND ".join(f"{column} = :{column}" for column in identity)
        for row in self._db.table(table).rows_where(where, identity, select="id"):
            return row["id"]
        return cast(int, self._db.table(table).insert(identity | rest).last_rowid)

    def subject(self, device: Device, peaks: Peaks, workload: Workload, fingerprint: str) -> Subject:
        spec, shape = workload.spec, workload.shape
        columns = {name: getattr(spec, name) for name in ("q_heads", "kv_heads", "head_dim", "dtype", "layout")}
        sizes = {"batch": shape.batch, "queries": shape.queries, "kv_capacity": shape.kv_capacity}
        with self._transaction():
            about = {"spec_id": self._id("specs", {"definition": spec.key}, columns), "name": workload.name}
            workload_id = self._id("workloads", {"definition": workload.key}, about | sizes)
            return Subject(self._id("devices", asdict(device), peaks._asdict()), workload_id, fingerprint)

    def add_trial(self, subject: Subject, trial: Trial) -> None:
        with self._transaction():
            self._insert(subject, trial, stage="search")

    def add_final(self, subject: Subject, default: Trial, others: Sequence[Trial], chosen: Config | None) -> None:
        with self._transaction():
            for trial in (default, *others):
                self._insert(subject, trial, stage="final", is_default=trial is default, chosen=trial.config == chosen)

    def _insert(self, subject: Subject, trial: Trial, **role: object) -> None:
        outcome = {name: getattr(trial, name) for name in ("status", "time_us", "noise_us", "error")}
        config = {"family": trial.config.family, "knobs": trial.config.key}
        row = subject._asdict() | config | outcome | role
        # One statement, since a device waits for it. The library's insert reads the schema first.
        self._db.conn.execute(f"INSERT INTO trials ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)

    def trials(self, subject: Subject) -> list[Trial]:
        """Those of the search stage, oldest first."""
        where = "device_id = ? AND workload_id = ? AND fingerprint = ? AND stage = 'search'"
        return self._readable(_trial, self._db.table("trials").rows_where(where, subject, order_by="id"))

    def is_settled(self, subject: Subject) -> bool:
        """Whether a final has chosen a winner since the last trial."""
        sql = """
            SELECT chosen FROM trials WHERE device_id = ? AND workload_id = ? AND fingerprint = ?
            AND (chosen OR stage = 'search') ORDER BY id DESC LIMIT 1
        """
        return self._db.execute(sql, subject).fetchone() == (1,)

    def winners(self, device: Device | None = None) -> list[Winner]:
        """The latest first."""
        sql = """
            SELECT winners.*, devices.*, workloads.definition FROM winners
            JOIN devices ON devices.id = winners.device_id JOIN workloads ON workloads.id = winners.workload_id
            ORDER BY trial_id DESC
        """
        return self._readable(_winner, self._rows_on(device, sql))

    def histories(self, device: Device | None = None) -> list[History]:
        sql = """
            SELECT devices.*, workloads.definition, workloads.name AS workload, device_id, workload_id, fingerprint,
                max(created_at || printf('%20d', trials.id))  -- SQLite takes the other columns from that row
            FROM trials JOIN devices ON devices.id = device_id JOIN workloads ON workloads.id = workload_id
            GROUP BY device_id, workload_id
        """

        def history(row: dict[str, Any]) -> History:
            subject = Subject(*(row[name] for name in Subject._fields))
            return History(_device(row), _workload(row), str(row["fingerprint"]), self.trials(subject))

        return self._readable(history, self._rows_on(device, sql))

    def _rows_on(self, device: Device | None, sql: str) -> list[dict[str, Any]]:
        own = asdict(device).items() if device else ()
        return [row for row in self._db.query(sql) if all(row[column] == value for column, value in own)]

    def merge(self, other: "Database") -> int:
        """Adds the trials of `other` that are not here yet, all or none. Returns their number."""
        with other._db.atomic():  # one consistent view, and no lock on it while this one is awaited
            tables = {name: list(other._db.table(name).rows_where(order_by="id")) for name in (*IDENTITIES, "trials")}
        own_ids: dict[str, dict[int, int]] = {}

        def translated(row: dict[str, Any]) -> dict[str, Any]:
            return {
                column: own_ids[column][x] if column in own_ids else x for column, x in row.items() if column != "id"
            }

        with self._transaction(), malformed_as_input_error():
            for table, identity in IDENTITIES.items():
                rows = ((row["id"], translated(row)) for row in tables[table])
                own_ids[f"{table[:-1]}_id"] = {
                    at: self._id(table, {x: row[x] for x in identity}, row) for at, row in rows
                }
            columns = [column.name for column in self._db.table("trials").columns if column.name != "id"]
            known = set(self._db.execute(f"SELECT {', '.join(columns)} FROM trials"))
            trials = map(itemgetter(*columns), map(translated, tables["trials"]))
            new = [trial for trial in trials if trial not in known]
            marks = ", ".join("?" * len(columns))
            self._db.conn.executemany(f"INSERT INTO trials ({', '.join(columns)}) VALUES ({marks})", new)
        return len(new)

    def _readable(self, parse: Callable[[dict[str, Any]], Record], rows: Iterable[dict[str, Any]]) -> list[Record]:
        """A row that was edited, or that has a later version's option, does not take the others with it."""
        records, faults = [], []
        for row in rows:
            try:
                with malformed_as_input_error():
                    records.append(parse(row))
            except (ValueError, RecursionError) as error:
                faults.append(error)
        if faults:
            log = logging.getLogger("attn_tune")
            log.warning("attn-tune cannot read %d of the rows in %s: %s", len(faults), self._path, faults[0])
        return records


def _read(given: Path | None, query: Callable[[Database], list[Record]]) -> list[Record]:
    """Of the given database, which must exist, or else of the user's, which need not."""
    if not (path := database_path(existing_database(given))).exists():
        return []
    with Database.reading(path) as database:
        return query(database)


def read_winners(given: Path | None) -> list[Winner]:
    return _read(given, Database.winners)


def read_histories(given: Path | None) -> list[History]:
    return _read(given, Database.histories)


def _config(row: dict[str, Any]) -> Config:
    return config_from_json(row["family"], json.loads(row["knobs"]))


def _time(row: dict[str, Any], column: str) -> float:
    return finite(column, row[column], positive=True)


def _trial(row: dict[str, Any]) -> Trial:
    time_us = _time(row, "time_us") if row["status"] == OK else None
    return Trial(_config(row), row["status"], time_us, row["noise_us"], row["error"])


def _device(row: dict[str, Any]) -> Device:
    return device_from_json({field.name: row[field.name] for field in fields(Device)})


def _workload(row: dict[str, Any]) -> Workload:
    return Workload.from_json(json.loads(row["definition"]) | {"name": row["workload"]})


def _winner(row: dict[str, Any]) -> Winner:
    workload, device = _workload(row), _device(row)
    peaks = Peaks(*(finite(name, row[name], positive=name != "launch_us") for name in Peaks._fields))
    default_us = None if row["default_us"] is None else _time(row, "default_us")
    return Winner(device, peaks, workload, _config(row), _time(row, "time_us"), default_us, str(row["fingerprint"]))
