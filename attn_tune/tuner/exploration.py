"""Which configs get measured. It needs no device, so a recorded sweep can take the lab's place."""

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from attn_tune.kernels.families import is_legal
from attn_tune.runtime.table import Table
from attn_tune.space.config import Config
from attn_tune.store.records import History
from attn_tune.tuner.task import Pending, Task

BATCHES = (4, 16)  # a smaller one learns more from each trial, and a larger one keeps more builders busy
MOST_TAUGHT = 1024  # trials of other workloads that the cost model starts from


class Measurer(Protocol):
    @property
    def out_of_time(self) -> bool: ...

    @property
    def capacity(self) -> int: ...

    def measure(self, jobs: Iterable[tuple[Task, Config]]) -> list[Pending]:
        """Adds each trial to its task before its outcome is set."""


def explore(tasks: Sequence[Task], lab: Measurer, known: Table, histories: Sequence[History], seed: int) -> None:
    """`known` and `histories` are the winners and the trials that the device has from before."""
    starts = [(task, config) for task in tasks for config in task.starting_points(known)]
    pending = lab.measure(sorted(starts, key=lambda job: job[1] != job[0].default))
    small = [task for task in tasks if len(task.candidates) <= task.budget]
    if any(task not in small and task.trials_left and not task.has_stalled for task in tasks):
        importlib.import_module("attn_tune.tuner.metaschedule")  # seconds, which pass while the first kernels are built
    _finish(pending)

    whole = [(task, x) for task in small for x in task.untried(list(task.candidates)) if x.family in task.racing()]
    pending = [] if lab.out_of_time else lab.measure(whole)
    larger = [task for task in tasks if task not in small and task.trials_left and not task.has_stalled]
    if larger and not lab.out_of_time:
        from attn_tune.tuner.metaschedule import evolve

        batch = sorted((lab.capacity // len(larger), *BATCHES))[1]
        evolve(larger, tasks, _teachers(larger, histories), lab, batch, seed)
    _finish(pending)

    if not lab.out_of_time:  # so that a portfolio knows what each best build costs on the spec's other workloads
        _finish(lab.measure([(task, config) for task in tasks for config in task.borrowed(tasks, leaders=1)]))


def _finish(pending: Iterable[Pending]) -> None:
    for outcome in pending:
        outcome.result()


def _teachers(tasks: Sequence[Task], histories: Sequence[History]) -> list[History]:
    """Those of the most similar heads first. An older version's times still say which configs are good."""
    own = {(task.workload.key, task.subject.fingerprint) for task in tasks}
    specs = {task.workload.spec for task in tasks}

    def likeness(history: History) -> int:
        spec, names = history.workload.spec, ("head_dim", "kv_dtype", "decode", "group")
        return max(sum(getattr(spec, name) == getattr(other, name) for name in names) for other in specs)

    teachers, count = [], 0
    for history in sorted(histories, key=likeness, reverse=True):
        if count < MOST_TAUGHT and (history.workload.key, history.fingerprint) not in own:
            trials = [x for x in history.trials if is_legal(history.workload.spec, history.device, x.config)]
            if len(trials) > 1:
                teachers.append(replace(history, trials=trials))
                count += len(trials)
    return teachers
