import os
import signal
import time

import pytest

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.measure.worker import Worker, WorkerLostError
from attn_tune.problem.fields import whole

PATIENCE = 300


@pytest.fixture
def worker():
    worker = Worker()
    yield worker
    worker.kill()


def test_results_and_errors_come_back_and_it_lives_on(worker):
    with pytest.raises(InputError, match="rows is 0"):
        worker.call(PATIENCE, whole, "rows", 0, 1)
    with pytest.raises(AttnTuneError, match="ZeroDivisionError"):
        worker.call(PATIENCE, divmod, 1, 0)
    assert worker.call(PATIENCE, os.getppid) == os.getpid()


def test_a_crash_is_reported_with_its_last_words(worker):
    worker.call(PATIENCE, os.write, 2, b"illegal address")
    with pytest.raises(WorkerLostError, match=r"status -9\. illegal address") as caught:
        worker.call(PATIENCE, signal.raise_signal, signal.SIGKILL)
    assert not caught.value.timed_out and not worker.alive


def test_a_hang_is_ended(worker):
    with pytest.raises(WorkerLostError) as caught:
        worker.call(0.1, time.sleep, PATIENCE)
    assert caught.value.timed_out and not worker.alive
