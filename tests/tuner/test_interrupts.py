import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from runtime.examples import DECODE, workload_file
from tuner.small import LAUNCH, PATIENCE, has_ended, stored, wait_until, write_space

import attn_tune as at


def workers_of(search):
    """Libraries start short-lived children of their own as they load."""
    with suppress(psutil.NoSuchProcess):
        return [child for child in search.children() if "attn_tune.measure.worker" in child.cmdline()]
    return []


@pytest.mark.parametrize(
    ("how", "after_trials"), [(signal.SIGINT, 0), (signal.SIGINT, 4), (signal.SIGKILL, 1)], ids=lambda x: repr(x)
)
def test_an_ended_search_leaves_no_worker_and_resumes(tmp_path, how, after_trials):
    space, file = write_space(tmp_path, range(1, 2000)), workload_file(tmp_path, DECODE)
    options = ["--target", "cpu", "--workloads", file, "--space", space, "--trials", "1000"]
    command = [sys.executable, "-P", "-c", LAUNCH, "search", *options]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as search:
        try:
            wait_until(lambda: search.poll() is not None or (workers_of(search) and len(stored()) >= after_trials))
            workers = workers_of(search)
            os.killpg(search.pid, how)  # as a terminal does
            _, messages = search.communicate(timeout=PATIENCE)
        finally:
            with suppress(psutil.NoSuchProcess):
                search.kill()
    assert workers and "Traceback" not in messages, messages
    if how == signal.SIGINT:
        assert search.wait() == 1 and "the same command resumes" in messages
    wait_until(lambda: all(map(has_ended, workers)))

    before = stored()
    assert len(before) >= after_trials and all(status == "ok" for _, status in before)
    if after_trials:
        at.search([DECODE], "cpu", space=space, trials=len(before) + 1)
        assert stored()[:-1] == before and len(set(stored())) == len(before) + 1
