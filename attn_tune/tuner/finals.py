"""Finals: the best few are timed again beside the default, and one wins only by more than the noise."""

import math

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


def hold_final(task: Task, lab: Lab, database: Database, reigning: Config | None) -> None:
    """Stores the outcome, and puts the winner into the kernel cache. `reigning` won the workload's last final."""
    default, passed = task.trials[task.default], [trial.config for trial in task.ranking]
    if not passed:
        raise AttnTuneError(f"no config passed; the default's fault ({default.status}): {default.error}")
    entrants = [config for config in passed if config in (task.default, reigning, *passed[:FINALISTS])]
    times = {trial.config: trial for trial in lab.final(task, entrants)}
    default = times.pop(task.default) if default.status == OK else default
    winner = decide(default, list(times.values()))
    if times.get(winner, default).status != OK:
        database.add_final(task.subject, default, list(times.values()), None)
        raise AttnTuneError(f"no config passed the final; the default's fault ({default.status}): {default.error}")
    database.add_final(task.subject, default, list(times.values()), winner)
    KernelCache().put(lab.build(task, winner).result())
