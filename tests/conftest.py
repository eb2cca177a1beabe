import gc
import os
from functools import cache

import pytest

from attn_tune.errors import TargetUnavailableError
from attn_tune.targets import open_target
from attn_tune.targets.compiling import fingerprint

COMPILED_ONLY = ("rocm", "metal")


@cache
def what_is_lacking(target: str) -> str | None:
    try:
        fingerprint(target) if target in COMPILED_ONLY else open_target(target)
    except TargetUnavailableError as error:
        return str(error)
    return None


def pytest_configure(config):
    """For xdist's workers, which have a core each: a thread that spins while it waits would take another's."""
    if config.getoption("numprocesses", None):
        os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1", TVM_THREAD_POOL_SPIN_COUNT="0")


def pytest_collection_finish():
    """Generating kernels makes much garbage, and each full collection would go through PyTorch's and TVM's objects."""
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := what_is_lacking("cuda")):
        pytest.skip(reason)
    for mark in item.iter_markers("needs"):
        if reason := what_is_lacking(*mark.args):
            (pytest.fail if os.environ.get("ATTN_TUNE_TEST_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def session_folders(tmp_path_factory):
    """Keeps tests out of the user's folders. All tests, in all of xdist's workers, share one kernel cache."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN_TUNE_CACHE", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"))
        patch.setenv("ATTN_TUNE_DB", str(own / "session.db"))
        for name in ("ATTN_TUNE_BUNDLE", "ATTN_TUNE_RECORD", "ATTN_TUNE_CHECK"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def empty_database(session_folders, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ATTN_TUNE_DB", str(tmp_path_factory.mktemp("database") / "attn-tune.db"))
