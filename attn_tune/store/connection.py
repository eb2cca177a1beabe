"""Opens a database file: checks whose it is, brings it to the latest format, and names it in errors.

It keeps SQLite's rollback journal: a database left in WAL mode does not open in a read-only folder. Each write is one
short transaction that takes the lock at its start, so concurrent writers wait in turn.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import resources
from pathlib import Path

from attn_tune.errors import AttnTuneError, InputError

APPLICATION_ID = int.from_bytes(b"attn")
WAIT_SECONDS = 120
NOT_READABLE = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


def migrations() -> list[str]:
    """In order. A database's user_version counts those that it has had."""
    files = sorted((file for file in resources.files("attn_tune.db").iterdir() if file.name.endswith(".sql")), key=str)
    return [file.read_text("utf-8") for file in files]


@contextmanager
def for_writing(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder of the database {path}: {error.strerror}") from None
    with _opened(path, "rwc") as connection:
        check_is_whole(connection, path)
        _migrate(connection, path)
        yield connection


@contextmanager
def for_reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Changes nothing: a file of an older format is migrated in memory. It opens without write access too."""
    with _opened(path, "rw") as connection:  # "ro" could not roll back the journal of a killed writer
        if _version(connection, path) == len(migrations()):
            yield connection
            return
        with closing(_connect(":memory:")) as memory:
            connection.backup(memory)
            _migrate(memory, path)
            yield memory


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def check_is_whole(connection: sqlite3.Connection, path: Path) -> None:
    """SQLite sees damage only in the pages that a statement visits, and writing beside it can spread it."""
    (fault,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    if fault != "ok":
        raise InputError(f"cannot use the database {path}: it is malformed: {fault.splitlines()[-1]}")


def _connect(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    connection.row_factory = sqlite3.Row
    return connection


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(_connect(f"{path.absolute().as_uri()}?mode={mode}")) as connection:
            yield connection
    except UnicodeDecodeError:  # in SQLite's own message, which quotes the damaged schema
        raise InputError(f"cannot use the database {path}: it is malformed") from None
    except sqlite3.Error as error:
        kind = InputError if getattr(error, "sqlite_errorcode", 0) & 0xFF in NOT_READABLE else AttnTuneError
        raise kind(f"cannot use the database {path}: {error}") from None


def _version(connection: sqlite3.Connection, path: Path) -> int:
    sql = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, objects = connection.execute(sql).fetchone()
    if application != APPLICATION_ID and (application or version or objects):
        raise InputError(f"{path} is another program's database")
    if version > (latest := len(migrations())):
        raise InputError(f"{path} has format {version}, from a newer attn-tune; this one reads up to {latest}")
    return version


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    """It always writes, so a read-only file or a full disk shows before any work is done."""
    with transaction(connection):
        for statement in _statements("\n".join(migrations()[_version(connection, path) :])):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(migrations())}")


def _statements(script: str) -> Iterator[str]:
    """executescript would commit first, and so give up the lock."""
    statement = ""
    for line in script.splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            yield statement
            statement = ""
