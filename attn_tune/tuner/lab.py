"""Takes a config from its build through a measuring process into the database."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Self

from attn_tune.errors import AttnTuneError, CompileError, WrongResultError
from attn_tune.kernels.programs import Attention
from attn_tune.measure.builders import Builders
from attn_tune.measure.rig import Answers, answers_of
from attn_tune.measure.worker import WorkerLostError
from attn_tune.space.config import Config
from attn_tune.store.database import Database
from attn_tune.store.records import OK, Trial
from attn_tune.targets.binary import Binary
from attn_tune.tuner import runner
from attn_tune.tuner.fleet import Fleet, Station, StationLostError
from attn_tune.tuner.task import Pending, Task

PREPARE_SECONDS = 1800
# A trial's time limit: this, plus so many times the hardware's limit for one call.
TRIAL_SECONDS, TRIAL_FLOORS = 20.0, 2000
BUSY_SECONDS, BUSY_PAUSE = 120.0, 1.0  # how long another program may keep a device, and the wait between attempts
QUEUED_PER_STATION = 8


def _lost(config: Config, error: AttnTuneError) -> Trial:
    timed_out = isinstance(error, WorkerLostError) and error.timed_out
    status = {WrongResultError: "wrong", CompileError: "build"}.get(type(error), "timeout" if timed_out else "crash")
    return Trial(config, status, error=str(error))


def _pass_on(outcome: Future[Any], source: Future[Any]) -> None:
    if error := source.exception():
        outcome.set_exception(error)
    else:
        outcome.set_result(source.result())


class Lab:
    """On a GPU, builds and measurements overlap. On a CPU they take turns, since they would share its cores."""

    def __init__(self, fleet: Fleet, database: Database, on_trial: Callable[[Task], None]) -> None:
        self._fleet, self._database, self._on_trial = fleet, database, on_trial
        self._takes_turns = fleet.facts.is_host
        self._builders = Builders(fleet.facts.device, spare_cores=0 if self._takes_turns else 1 + len(fleet))
        self._tasks: Sequence[Task] = ()
        self._answers: dict[Task, Future[Answers]] = {}
        self._storing = threading.Lock()
        self._warm = False
        self.deadline = math.inf  # no trial starts after it, but for a default's

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._fleet.__exit__()  # first, so that no build that is cut short becomes a trial
        self._builders.__exit__()

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def capacity(self) -> int:
        """How many trials must be under way for no builder and no device to be idle."""
        if self._takes_turns:
            return self._builders.count
        return 2 * self._builders.count + QUEUED_PER_STATION * len(self._fleet)

    def admit(self, tasks: Sequence[Task]) -> None:
        """These tasks take the last ones' place in the devices' memory."""
        self._tasks, self._answers = tasks, {}
        self._builders.forget()

    def build(self, task: Task, config: Config) -> Future[Binary]:
        return self._builders.build(Attention(task.workload.spec, config))

    def _needs(self, task: Task, configs: Iterable[Config]) -> list[Future[Any]]:
        """Starts the builds and the reference's answers, which the builders compute too."""
        if not self._warm:
            self._warm = True
            self._fleet.warm_up()
        builds: list[Future[Any]] = [self.build(task, config) for config in configs]
        if task not in self._answers:
            self._answers[task] = self._builders.compute(PREPARE_SECONDS, answers_of, task.workload)
        return [*builds, self._answers[task]]

    def _after(self, needs: Sequence[Future[Any]], job: Callable[[Station], Any]) -> Future[Any]:
        outcome: Future[Any] = Future()

        def proceed(waiting: Sequence[Future[Any]]) -> None:
            if waiting:
                waiting[0].add_done_callback(lambda _: proceed(waiting[1:]))
            else:
                self._fleet.submit(job).add_done_callback(partial(_pass_on, outcome))

        proceed(needs)
        return outcome

    def _start(self, jobs: Sequence[tuple[list[Future[Any]], Callable[[Station], Any]]]) -> list[Future[Any]]:
        if self._takes_turns:
            wait([need for needs, _ in jobs for need in needs])
        return [self._after(needs, job) for needs, job in jobs]

    def measure(self, jobs: Iterable[tuple[Task, Config]]) -> list[Pending]:
        """Of configs that have not been measured."""
        wanted = [(task, config, self._needs(task, [config])) for task, config in jobs]
        pending = self._start([(needs, partial(self._trial, task, config, needs[0])) for task, config, needs in wanted])
        if self._takes_turns:
            wait(pending)
        return pending

    def _trial(self, task: Task, config: Config, build: Future[Binary], station: Station) -> Trial | None:
        if build.cancelled() or (self.out_of_time and config != task.default):
            if all(other.default in other.trials for other in self._tasks):
                self._builders.cancel_waiting()
            return None
        if error := build.exception():
            trial = Trial(config, "build", error=str(error))
        else:
            timing = self._run(station, task, 1, runner.trial, config, build.result(), task.best_us)
            trial = _lost(config, timing) if isinstance(timing, AttnTuneError) else Trial(config, OK, *timing)
        if self._fleet.closed:  # it failed because it was interrupted, which says nothing about it
            return None
        with self._storing:
            self._database.add_trial(task.subject, trial)
            task.trials[config] = trial
            self._on_trial(task)
        return trial

    def finals(self, entries: Sequence[tuple[Task, Sequence[Config]]]) -> list[Future[list[Trial]]]:
        """Each on one device."""
        jobs = [(self._needs(task, configs), partial(self._final, task, configs)) for task, configs in entries]
        return self._start(jobs)

    def _final(self, task: Task, configs: Sequence[Config], station: Station) -> list[Trial]:
        """A config may pass its trial by luck and fail here. It is then found and left out."""
        if not isinstance(together := self._race(station, task, configs), AttnTuneError):
            return together
        alone = {config: self._race(station, task, [config]) for config in configs}
        faults = [_lost(config, error) for config, error in alone.items() if isinstance(error, AttnTuneError)]
        sound = [config for config, outcome in alone.items() if not isinstance(outcome, AttnTuneError)]
        if isinstance(rest := self._race(station, task, sound) if sound else [], AttnTuneError):
            raise rest
        return faults + rest

    def _race(self, station: Station, task: Task, configs: Sequence[Config]) -> list[Trial] | AttnTuneError:
        builds = [self.build(task, config) for config in configs]
        for build in builds:
            if isinstance(error := build.exception(), AttnTuneError):
                return error
        entrants = [(config, build.result()) for config, build in zip(configs, builds, strict=True)]
        timings = self._run(station, task, 3 * len(configs), runner.final, entrants)
        if isinstance(timings, AttnTuneError):
            return timings
        return [Trial(config, OK, *timing) for config, timing in zip(configs, timings, strict=True)]

    def _run(self, station: Station, task: Task, trials: int, function: Callable[..., Any], *arguments: object) -> Any:
        """Returns a config's fault, and raises the search's own. Waits while another program uses the device."""
        key, seconds = task.workload.key, trials * (TRIAL_SECONDS + TRIAL_FLOORS * task.floor_us / 1e6)
        if key not in station.held:
            station.held &= {other.workload.key for other in self._tasks}
            station.call(PREPARE_SECONDS, runner.prepare, task.workload, self._answers[task].result(), station.held)
            station.held.add(key)
        busy_since = None
        while True:
            try:
                return station.call(seconds, function, key, *arguments)
            except runner.DeviceBusyError as error:
                if busy_since is None:
                    busy_since = time.monotonic()
                    self._fleet.say(f"Waiting for {station.name}: {error}")
                elif time.monotonic() > busy_since + BUSY_SECONDS:
                    raise StationLostError(str(error)) from None
                time.sleep(BUSY_PAUSE)
            except StationLostError:
                raise
            except AttnTuneError as error:
                return error
