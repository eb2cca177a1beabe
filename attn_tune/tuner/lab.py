"""Takes a config from its build through the isolated runner into the database."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Self

from attn_tune.errors import AttnTuneError, CompileError, WrongResultError
from attn_tune.kernels.programs import Attention
from attn_tune.measure.builders import Builders
from attn_tune.measure.worker import Worker, WorkerLostError
from attn_tune.space.config import Config
from attn_tune.space.device import Peaks
from attn_tune.store.database import Database
from attn_tune.store.records import Trial
from attn_tune.targets.binary import Binary
from attn_tune.targets.target import Target
from attn_tune.tuner import runner
from attn_tune.tuner.task import Task

PREPARE_SECONDS = 1800
# A trial's time limit: this, plus so many times the hardware's limit for one call.
TRIAL_SECONDS, TRIAL_FLOORS = 20.0, 2000

Pending = Future[Trial | None]  # None: the time ran out first


def _lost(config: Config, error: AttnTuneError) -> Trial:
    timed_out = isinstance(error, WorkerLostError) and error.timed_out
    status = {WrongResultError: "wrong", CompileError: "build"}.get(type(error), "timeout" if timed_out else "crash")
    return Trial(config, status, error=str(error))


class Lab:
    """On a GPU, builds and measurements overlap. On a CPU they take turns, since they would share its cores."""

    def __init__(self, target: Target, peaks: Peaks, database: Database, on_trial: Callable[[Task], None]) -> None:
        self._target, self._peaks, self._database, self._on_trial = target, peaks, database, on_trial
        self.builders = Builders(target.device, spare_cores=0 if target.is_host else 2)
        self._device_thread = ThreadPoolExecutor(1)
        self._runner: Worker | None = None
        self._tasks: Sequence[Task] = ()
        self._prepared = self._closed = False
        self.deadline = math.inf  # no trial starts after it, but for a default's

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self.builders.__exit__()
        self._kill_runner()
        self._device_thread.shutdown(cancel_futures=True)

    def _kill_runner(self) -> None:
        if self._runner:
            self._runner.kill()

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def admit(self, tasks: Sequence[Task]) -> None:
        """Puts these tasks' inputs on the device, in place of the last ones'."""
        self._tasks, self._prepared = tasks, False
        self.builders.forget()
        self._device_thread.submit(self._ready_runner)

    def build(self, task: Task, config: Config) -> Future[Binary]:
        return self.builders.build(Attention(task.workload.spec, config))

    def measure(self, jobs: Iterable[tuple[Task, Config]]) -> list[Pending]:
        """A config that was measured before, in this search or an earlier one, is not measured again."""
        builds = [(task, config, None if config in task.trials else self.build(task, config)) for task, config in jobs]
        if self._target.is_host:
            wait([build for _, _, build in builds if build])
        pending: list[Pending] = []
        for task, config, build in builds:
            outcome: Pending = Future()
            pending.append(outcome)
            if build is None:
                outcome.set_result(task.trials[config])
            else:
                build.add_done_callback(partial(self._enqueue, task, config, outcome))
        if self._target.is_host:
            wait(pending)
        return pending

    def _enqueue(self, task: Task, config: Config, outcome: Pending, build: Future[Binary]) -> None:
        def run() -> None:
            try:
                outcome.set_result(self._trial(task, config, build))
            except BaseException as error:
                outcome.set_exception(error)

        if not self._closed:
            self._device_thread.submit(run)

    def _trial(self, task: Task, config: Config, build: Future[Binary]) -> Trial | None:
        if build.cancelled() or (self.out_of_time and config != task.default):
            if all(other.default in other.trials for other in self._tasks):
                self.builders.cancel_waiting()
            return None
        if error := build.exception():
            trial = Trial(config, "build", error=str(error))
        else:
            self._ready_runner()
            try:
                trial = self._run(task, 1, runner.trial, config, build.result(), task.best_us)
            except AttnTuneError as error:
                trial = _lost(config, error)
        if self._closed:  # it failed because it was interrupted, which says nothing about it
            return None
        self._database.add_trial(task.subject, trial)
        task.trials[config] = trial
        self._on_trial(task)
        return trial

    def final(self, task: Task, configs: Sequence[Config]) -> list[Trial]:
        """A config may pass its trial by luck and fail here. It is then found and left out."""
        try:
            return self._race(task, configs)
        except AttnTuneError:
            faults = []
            for config in configs:
                try:
                    self._race(task, [config])
                except AttnTuneError as error:
                    faults.append(_lost(config, error))
            sound = [config for config in configs if config not in {fault.config for fault in faults}]
            return faults + (self._race(task, sound) if sound else [])

    def _race(self, task: Task, configs: Sequence[Config]) -> list[Trial]:
        entrants = [(config, self.build(task, config).result()) for config in configs]
        self._device_thread.submit(self._ready_runner).result()
        return self._run(task, 3 * len(configs), runner.final, entrants)

    def _ready_runner(self) -> None:
        if not self._closed and (self._runner is None or not self._runner.alive):
            self._runner, self._prepared = Worker(), False
        if self._closed or self._runner is None:
            self._kill_runner()  # __exit__ may have come just too early to see it
            raise AttnTuneError("the search has ended")
        if not self._prepared:
            self._runner.call(
                PREPARE_SECONDS, runner.prepare, self._target.device.target, [task.workload for task in self._tasks]
            )
            self._prepared = True

    def _run(self, task: Task, trials: int, function: Callable[..., Any], *arguments: object) -> Any:
        assert self._runner is not None
        seconds = trials * (TRIAL_SECONDS + TRIAL_FLOORS * self._peaks.floor_us(task.workload) / 1e6)
        try:
            return self._runner.call(seconds, function, task.workload.key, *arguments)
        except AttnTuneError:
            self._runner.kill()  # a fault may have spoilt its device context or its inputs
            raise
