import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from runtime.examples import CPU, DECODE, DENSE, GPU, PEAKS, default, plant, python, sql, workload

import attn_tune as at
from attn_tune.store import connection as module
from attn_tune.store.connection import migrations
from attn_tune.store.database import Database, read_winners
from attn_tune.store.places import cache_folder, database_path
from attn_tune.store.records import OK, Trial

NOBODY = 65534


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd name?#%41.db"


def test_a_new_file_gets_every_migration_and_its_folder(tmp_path):
    with Database.writing(path := tmp_path / "new" / "folder" / "results.db"):
        pass
    assert sql(path, "PRAGMA user_version") == [(len(migrations()),)]
    tables = {name for (name,) in sql(path, "SELECT name FROM sqlite_master")}
    assert {"devices", "specs", "workloads", "trials", "winners"} <= tables


def test_trials_come_back_as_stored_and_only_for_their_subject(path):
    trials = [Trial(default(DECODE), OK, 3.5, 0.25), Trial(default(DECODE, keys=16), "crash", error="it's gone")]
    with Database.writing(path) as database:
        for trial in trials:
            database.add_trial(database.subject(CPU, PEAKS, DECODE, "a"), trial)
    with Database.writing(path) as database:
        renamed = workload((1, 300), (1, 41), name="another name")
        assert database.trials(database.subject(CPU, PEAKS, renamed, "a")) == trials
        for device, other, version in ((GPU, DECODE, "a"), (CPU, DENSE, "a"), (CPU, DECODE, "b")):
            assert database.trials(database.subject(device, PEAKS, other, version)) == []
        assert database.winners() == []  # only a final makes one


def test_format_1_opens_whole(path, caplog):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(Path(__file__).with_name("format_1.sql").read_text())
    prefill, decode = read_winners(path)
    assert (decode.device, decode.workload, decode.time_us, decode.gain) == (GPU, DECODE, 10.0, 1.2)
    assert (decode.config.family, decode.config.knobs["stages"]) == ("mma", 2)
    assert (prefill.workload.window, prefill.workload.softcap, prefill.gain) == (32, 30.0, 1.0)
    with Database.writing(path) as database:
        trials = database.trials(database.subject(GPU, PEAKS, DECODE, decode.fingerprint))
    assert [(trial.status, trial.time_us) for trial in trials] == [(OK, 12.5), (OK, 10.25), ("wrong", None)]
    assert not caplog.messages


def test_reading_migrates_in_memory_and_writing_on_disk(path, monkeypatch):
    plant(DECODE, default(DECODE), db=path)
    before, later = path.read_bytes(), [*migrations(), "UPDATE trials SET time_us = time_us * 2;\n"]
    monkeypatch.setattr(module, "migrations", lambda: later)
    assert read_winners(path)[0].time_us == 20.0
    assert path.read_bytes() == before
    for _ in range(2):
        with Database.writing(path) as database:
            assert database.winners()[0].time_us == 20.0
    assert sql(path, "PRAGMA user_version") == [(len(later),)]


def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    plant(DECODE, default(DECODE), db=path)
    before, later = path.read_bytes(), [*migrations(), "DELETE FROM trials;\nDROP TABLE absent;\n"]
    monkeypatch.setattr(module, "migrations", lambda: later)
    with pytest.raises(at.AttnTuneError, match="absent"), Database.writing(path):
        pass
    assert path.read_bytes() == before


def text(path):
    path.write_text("Notes that are no database.\n" * 20)


def foreign(path):
    sql(path, "CREATE TABLE recipes (name)")


def newer(path):
    plant(DECODE, default(DECODE), db=path)
    sql(path, "PRAGMA user_version = 99")


def cut_short(path):
    plant(DECODE, default(DECODE), db=path)
    path.write_bytes(path.read_bytes()[:10_000])


def overwritten(path):
    plant(DECODE, default(DECODE), db=path)
    path.write_bytes(path.read_bytes()[:8192].ljust(path.stat().st_size, b"\xff"))


def test_damage_that_a_search_would_not_visit_stops_it_too(path):
    plant(DECODE, default(DECODE), db=path)
    ((page,),) = sql(path, "SELECT rootpage FROM sqlite_master WHERE name = 'default_finals'")
    with path.open("r+b") as file:
        file.seek((page - 1) * sql(path, "PRAGMA page_size")[0][0])
        file.write(b"\xff" * 16)
    with pytest.raises(at.InputError, match="malformed"), Database.writing(path):
        pass


def test_trials_can_be_read_for_some_builds_only(path):
    configs = [default(DECODE), default(DECODE, partition_keys=7), default(DECODE, keys=128)]
    with Database.writing(path) as database:
        subject = database.subject(CPU, PEAKS, DECODE, "a")
        for config in [*configs, configs[0]]:
            database.add_trial(subject, Trial(config, OK, 1.0))
    sql(path, "UPDATE trials SET knobs = 'not JSON' WHERE id = 4")
    with Database.reading(path) as database:
        assert [trial.config for trial in database.trials(subject, [configs[0].build])] == configs[:2]


def test_a_query_reads_only_the_rows_that_it_asks_for(path, caplog):
    wide = workload((1, 9), name="wide", head_dim=128)
    for case, device in ((DECODE, CPU), (DECODE, GPU), (DENSE, CPU), (wide, CPU)):
        plant(case, default(DECODE), device, "a", path)
    sql(path, "UPDATE workloads SET definition = 'not JSON' WHERE name = 'wide'")
    with Database.reading(path) as database:
        assert database.specs(CPU, 64, 2) == [DECODE.spec, DENSE.spec]
        assert database.specs(GPU, 64, 2) == [DECODE.spec] and database.names(GPU) == ["decode"]
        for query in (database.winners, database.histories):
            assert [(x.device, x.workload) for x in query(CPU, [DECODE.spec])] == [(CPU, DECODE)]
            assert [x.workload for x in query(names=["dense"])] == [DENSE] and query(specs=[]) == []
    assert at.Dispatcher(path).lookup(DECODE, "cpu").kind == "exact" and not caplog.messages


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (text, "not a database"),
        (foreign, "another program's"),
        (newer, "format 99, from a newer"),
        (cut_short, "malformed"),
        (overwritten, "malformed"),
    ],
)
def test_an_unusable_file_is_refused_and_untouched(path, make, cause):
    make(path)
    before = path.read_bytes()
    for use in (lambda: at.Dispatcher(path).lookup(DECODE), lambda: plant(DENSE, default(DENSE), db=path)):
        with pytest.raises(at.InputError, match=cause) as caught:
            use()
        assert str(path) in str(caught.value)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_workload_with_a_later_versions_option_is_skipped(path, caplog):
    plant(DECODE, default(DECODE), db=path)
    plant(DENSE, default(DENSE), db=path)
    sql(path, "UPDATE workloads SET definition = json_set(definition, '$.dropout', 0.1) WHERE name = 'dense'")
    assert [winner.workload for winner in read_winners(path)] == [DECODE]
    assert "dropout" in caplog.text


def test_a_read_only_folder_can_be_read_but_not_written():
    code = f"""
        import os, tempfile
        from pathlib import Path
        import attn_tune as at
        from attn_tune.store.database import read_winners
        from runtime.examples import DECODE, default, plant
        with tempfile.TemporaryDirectory() as folder:
            plant(DECODE, default(DECODE), db=(path := Path(folder, "results.db")))
            read_winners(path)  # imports what it needs
            from attn_tune.store import connection
            connection.migrations = lambda scripts=connection.migrations(): scripts
            path.chmod(0o444), os.chmod(folder, 0o555)
            os.seteuid((user := os.geteuid()) or {NOBODY})  # root may write anywhere
            print(read_winners(path)[0].workload.name)
            try:
                plant(DECODE, default(DECODE), db=path)
            except at.InputError as error:
                print(error)
            os.seteuid(user), os.chmod(folder, 0o755)
    """
    name, refusal = python(code).splitlines()
    assert name == "decode" and "readonly" in refusal


def test_eight_processes_create_and_write_one_file(path, tmp_path):
    code = """
        import time
        from pathlib import Path
        from attn_tune.store.database import Database
        from runtime.examples import *
        path, ready = map(Path, sys.argv[1:])
        ready.touch()
        deadline = time.monotonic() + 90
        while len(list(ready.parent.glob("ready-*"))) < 8:
            assert time.monotonic() < deadline, "another writer did not start"
            time.sleep(0.01)
        with Database.writing(path) as database:
            for number in range(10):
                subject = database.subject(CPU, PEAKS, workload((1, number)), "a")
                database.add_trial(subject, Trial(default(DECODE), OK, 1.0))
    """
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: python(code, path, tmp_path / f"ready-{number}"), range(8)))
    counts = [sql(path, f"SELECT count(*) FROM {table}")[0][0] for table in ("devices", "workloads", "trials")]
    assert counts == [1, 10, 80]


def test_a_killed_writers_half_transaction_is_undone(path):
    plant(DECODE, default(DECODE), db=path)
    code = """
        import os, sqlite3
        connection = sqlite3.connect(sys.argv[1])
        connection.execute("PRAGMA cache_size = 1")  # so that the change reaches the file
        connection.execute("UPDATE trials SET time_us = 1, error = zeroblob(1000000)")
        os._exit(0)
    """
    python(code, path)
    assert Path(f"{path}-journal").exists()
    assert read_winners(path)[0].time_us == 10.0


def test_places(monkeypatch, tmp_path):
    assert database_path() == Path(os.environ["ATTN_TUNE_DB"])
    assert database_path(tmp_path / "given.db") == tmp_path / "given.db"
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("ATTN_TUNE_DB", "ATTN_TUNE_CACHE", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, "")
    assert database_path().is_relative_to(tmp_path) and cache_folder().is_relative_to(tmp_path)
    assert not database_path().is_relative_to(cache_folder())
