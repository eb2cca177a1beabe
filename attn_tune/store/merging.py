"""Adds one database's trials to another. SQLite does the work, so no trial passes through Python."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.store.connection import check_is_whole, for_reading, for_writing, transaction
from attn_tune.store.database import DEVICE_COLUMNS

# The tables that trials refer to, each after those that it refers to, with the columns that tell its rows apart.
IDENTITIES = {"devices": DEVICE_COLUMNS, "specs": ["definition"], "workloads": ["definition"]}


def merge(source: Path, destination: Path) -> int:
    """Adds the trials that are not there yet, all or none. Returns their number."""
    with tempfile.TemporaryDirectory() as folder:
        _copy(source, copy := Path(folder, "other.db"))
        with for_writing(destination) as own:
            try:
                own.execute("ATTACH ? AS other", [str(copy)])
                with transaction(own):
                    for table in IDENTITIES:
                        _add_referred(own, table)
                    return _add_trials(own)
            except sqlite3.Error as error:  # it may be of either file
                raise AttnTuneError(f"cannot merge {source} into {destination}: {error}") from None


def _copy(source: Path, copy: Path) -> None:
    """One consistent view in the latest format, and no lock on the source while the destination's is awaited."""
    with for_reading(source) as other:
        check_is_whole(other, source)
        if orphan := other.execute("PRAGMA foreign_key_check").fetchone():
            raise InputError(f"{source}: row {orphan['rowid']} of {orphan['table']} refers to no {orphan['parent']}")
        try:
            with closing(sqlite3.connect(copy)) as connection:
                connection.execute("PRAGMA synchronous = OFF")
                other.backup(connection)
                connection.execute("CREATE INDEX trials_by_outcome ON trials (workload_id, time_us, knobs)")
        except sqlite3.Error as error:
            raise AttnTuneError(f"cannot copy {source} to {copy}: {error}") from None


def _values(own: sqlite3.Connection, table: str) -> dict[str, str]:
    """By column: what a row `theirs` of the other database's table has there, with its references turned into ours."""
    columns = [row["name"] for row in own.execute(f"PRAGMA main.table_info({table})") if row["name"] != "id"]
    return {
        x: f"(SELECT id FROM own_{x} WHERE their_id = theirs.{x})" if x.endswith("_id") else f"theirs.{x}"
        for x in columns
    }


def _insertion(own: sqlite3.Connection, table: str) -> str:
    values = _values(own, table)
    return (
        f"INSERT INTO main.{table} ({', '.join(values)}) SELECT {', '.join(values.values())} FROM other.{table} theirs"
    )


def _add_referred(own: sqlite3.Connection, table: str) -> None:
    """Also makes the table that gives our id for each of theirs."""
    own.execute(f"{_insertion(own, table)} WHERE true ORDER BY theirs.id ON CONFLICT DO NOTHING")
    own.execute(f"CREATE TEMP TABLE own_{table[:-1]}_id (their_id INTEGER PRIMARY KEY, id)")
    own.execute(f"""
        INSERT INTO own_{table[:-1]}_id SELECT theirs.id, mine.id
        FROM other.{table} theirs JOIN main.{table} mine USING ({", ".join(IDENTITIES[table])})
    """)


def _add_trials(own: sqlite3.Connection) -> int:
    """A trial is known if one here equals it in every column. The copy's index keeps that from being quadratic."""
    equal = " AND ".join(f"mine.{column} IS {value}" for column, value in _values(own, "trials").items())
    known = f"""
        SELECT theirs.id FROM own_device_id device CROSS JOIN own_workload_id workload
        CROSS JOIN main.trials mine ON mine.device_id = device.id AND mine.workload_id = workload.id
        CROSS JOIN other.trials theirs INDEXED BY trials_by_outcome
        ON theirs.workload_id = workload.their_id AND {equal}
    """
    return own.execute(f"{_insertion(own, 'trials')} WHERE theirs.id NOT IN ({known}) ORDER BY theirs.id").rowcount
