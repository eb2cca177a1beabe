"""Finals: the best few are timed again beside the default, and one wins only by more than the noise."""

import math
from collections.abc import Mapping, Sequence

from attn_tune.errors import AttnTuneError
from attn_tune.space.config import Config
from attn_tune.store.cache import KernelCache
from attn_tune.store.database import Database
from attn_tune.store.records import OK, Trial
from attn_tune.tuner.lab import Lab
from attn_tune.tuner.task import Task

FINALISTS = 4
DEVIATIONS, LEAST_GAIN = 2.0, 0.003


def decide(default: Trial, others: list[Trial]) -> Config:
    best = min((trial for trial in others if trial.time_us), key=lambda trial: trial.time_us or 0, default=default)
    if default.time_us is None or best.time_us is None:
        return best.config
    margin = max(DEVIATIONS * math.hypot(default.noise_us or 0, best.noise_us or 0), LEAST_GAIN * default.time_us)
    return best.config if best.time_us < default.time_us - margin else default.config


def hold_finals(tasks: Sequence[Task], lab: Lab, database: Database, reigning: Mapping[str, Config]) -> list[str]:
    """Returns what went wrong with each workload that has no winner. `reigning` are the last winners, by key."""
    entries, faults = [], []
    for task in tasks:
        default, passed = task.trials[task.default], [trial.config for trial in task.ranking]
        seeded = (task.default, reigning.get(task.workload.key), *passed[:FINALISTS])
        if passed:
            entries.append((task, [config for config in passed if config in seeded]))
        else:
            faults.append(f"{task.workload.name}: no config passed; {_fault_of(default)}")
    for (task, _), outcome in zip(entries, lab.finals(entries), strict=True):
        try:
            _settle(task, outcome.result(), lab, database)
        except AttnTuneError as error:  # the other workloads' finals still count
            faults.append(f"{task.workload.name}: {error}")
    return faults


def _fault_of(default: Trial) -> str:
    return f"the default's fault ({default.status}): {default.error}"


def _settle(task: Task, outcome: Sequence[Trial], lab: Lab, database: Database) -> None:
    """Stores the outcome, and puts the winner into the kernel cache."""
    times = {trial.config: trial for trial in outcome}
    default = times.pop(task.default, task.trials[task.default])
    winner = decide(default, list(times.values()))
    passed = times.get(winner, default).status == OK
    database.add_final(task.subject, default, list(times.values()), winner if passed else None)
    if not passed:
        raise AttnTuneError(f"no config passed the final; {_fault_of(default)}")
    KernelCache().put(lab.build(task, winner).result())
