"""Small runs of benchmarks/faults.py and start_up.py, and a disk that fills."""

import json
from pathlib import Path

from runtime.examples import DECODE, cli, python, sql, workload_file
from tuner.small import stored, write_space

import attn_tune as at
from attn_tune.store.places import database_path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def script(name, *arguments):
    code = f"sys.path.append({str(BENCHMARKS)!r}); from {name} import main; main()"
    return json.loads(python(code, *arguments, TVM_NUM_THREADS=1))


def test_a_search_that_is_killed_at_random_resumes():
    at.Dispatcher().warmup([DECODE], "cpu")
    assert script("faults", "kills", "--count", 1, "--quick")["kills"] == 1


def test_searches_share_a_database_that_is_being_served():
    assert script("faults", "crowd", "--count", 2, "--quick")["served"] > 0


def test_threads_call_with_ever_new_lengths():
    assert len(script("faults", "calls", "--count", 2000)["megabytes"]) == 10


def test_the_start_up_benchmark_times_a_look_up():
    decode, prefill = script("start_up", "--trials", 200, "--repeats", 1, "--only", "look-up", "--json")["rows"]
    assert decode["seconds"] > 0 and prefill["seconds"] > 0


def test_a_full_disk_ends_a_search_and_loses_nothing(tmp_path):
    space, file = write_space(tmp_path, range(1, 200)), workload_file(tmp_path, DECODE)
    options = ["search", "--target", "cpu", "--workloads", file, "--space", space, "--trials"]
    code = """
        import resource
        from attn_tune.store.database import Database
        from runtime.examples import cli, database_path
        with Database.writing(database_path()):
            resource.setrlimit(resource.RLIMIT_FSIZE, (database_path().stat().st_size,) * 2)
        print(cli(*sys.argv[1:], status=1).stderr)
    """
    assert f"cannot use the database {database_path()}" in python(code, *options, 200)
    before = stored()
    assert before and sql(database_path(), "PRAGMA integrity_check") == [("ok",)]
    cli(*options, len(before))
    assert stored() == before and stored("final")
