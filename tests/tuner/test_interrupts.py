import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from runtime.examples import DECODE, WITHOUT_TORCH, workload_file
from tuner.small import stored, write_space

import attn_tune as at

PATIENCE = 300
# A shell starts background jobs, and so perhaps the tests, with Ctrl-C ignored.
LAUNCH = f"""{WITHOUT_TORCH}
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
from attn_tune.commands import main; main()
"""


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("how", "after_trials"), [(signal.SIGINT, 0), (signal.SIGINT, 4), (signal.SIGKILL, 1)], ids=lambda x: repr(x)
)
def test_an_ended_search_leaves_no_worker_and_resumes(tmp_path, how, after_trials):
    space, file = write_space(tmp_path, range(1, 2000)), workload_file(tmp_path, DECODE)
    options = ["--target", "cpu", "--workloads", file, "--space", space, "--trials", "1000"]
    command = [sys.executable, "-P", "-c", LAUNCH, "search", *options]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as search:
        try:
            wait_until(lambda: search.poll() is not None or (search.children() and len(stored()) >= after_trials))
            workers = search.children()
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
