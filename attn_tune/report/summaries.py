"""The numbers behind the plots and tables."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from attn_tune.store.records import OK, History

KnobEffects = dict[str, dict[int, list[float]]]  # knob, value, and a ratio for each workload


class Failure(NamedTuple):
    status: str
    family: str
    trials: int
    workloads: list[str]
    example: str


def progress(history: History) -> np.ndarray:
    """After each trial, the best time so far over the last best. NaN until a trial succeeds."""
    times = np.array([trial.time_us or np.nan for trial in history.trials])
    best = np.fmin.accumulate(times)
    return best / best[-1:]


def knob_effects(histories: Iterable[History]) -> dict[str, KnobEffects]:
    """By family: the best time at a value over the family's best, on each workload that tried two values or more."""
    effects: dict[str, KnobEffects] = {}
    for history in histories:
        for family, knobs in history.best_times().items():
            for knob, times in knobs.items():
                if len(times) > 1:
                    ratios = effects.setdefault(family, {}).setdefault(knob, {})
                    for value, time_us in times.items():
                        ratios.setdefault(value, []).append(time_us / min(times.values()))
    return effects


def failures(histories: Iterable[History]) -> list[Failure]:
    """The commonest first. Messages that differ only in their numbers are one cause."""
    causes: dict[tuple[str, str, str], list[tuple[str, str]]] = defaultdict(list)
    for history in histories:
        for trial in history.trials:
            if trial.status != OK:
                error = str(trial.error or "").strip()
                pattern = re.sub(r"0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?", "0", error)
                causes[str(trial.status), trial.config.family, pattern].append((history.workload.name, error))
    found = [
        Failure(status, family, len(cases), sorted({name for name, _ in cases}), cases[0][1])
        for (status, family, _), cases in causes.items()
    ]
    return sorted(found, key=lambda failure: -failure.trials)
