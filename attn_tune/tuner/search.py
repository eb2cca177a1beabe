"""A search from start to end: starting points, MetaSchedule, finals."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.kernels.families import FAMILIES, families_on, is_legal
from attn_tune.measure.rig import check_timeable, device_bytes
from attn_tune.problem.fields import finite, whole
from attn_tune.problem.files import as_path
from attn_tune.problem.grid import default_workloads
from attn_tune.problem.workload import Workload, as_workloads
from attn_tune.runtime.dispatcher import reload_all
from attn_tune.runtime.table import Table
from attn_tune.space.device import Device
from attn_tune.space.search_space import SearchSpace, read_spaces
from attn_tune.store.database import Database
from attn_tune.store.places import database_path
from attn_tune.store.records import OK, Winner
from attn_tune.store.results import shipped_results
from attn_tune.targets import open_target
from attn_tune.targets.compiling import fingerprint
from attn_tune.tuner.finals import hold_final
from attn_tune.tuner.interrupts import keeping_interrupts
from attn_tune.tuner.lab import Lab
from attn_tune.tuner.progress import Display
from attn_tune.tuner.task import Task

TRIALS, MAX_TRIALS = 64, 100_000
DEFAULT_SET_MINUTES = 2.0
WAVE_WORKLOADS, WAVE_MEMORY = 32, 0.5  # of the workloads whose inputs are on the device together
FINALS_SHARE = 0.15  # of the time
LEAST_BATCH = 8


def search(
    workloads: Iterable[Workload | Mapping[str, Any]] | str | Path | None = None,
    target: str | None = None,
    *,
    trials: int = TRIALS,
    minutes: float | None = None,
    space: str | os.PathLike[str] | None = None,
    seed: int = 0,
    db: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> list[Winner]:
    """Tunes each workload for up to `trials` trials, stores every trial, and returns the winners.

    Trials that the database already holds count and are not repeated, so the same call resumes an interrupted search.
    With no workloads it tunes a small default set for about two minutes.
    """
    start, place = time.monotonic(), open_target(target)
    whole("trials", trials, 1, MAX_TRIALS), whole("seed", seed, 0)
    if workloads is None:
        workloads, minutes = default_workloads(place.is_host), DEFAULT_SET_MINUTES if minutes is None else minutes
    end = math.inf if minutes is None else start + 60 * finite("minutes", minutes, positive=True)
    wanted = list({part.key: part for given in as_workloads(workloads) for part in given.without_sharing()}.values())
    device, spaces = place.device, _spaces(space, place.device)
    for workload in wanted:
        if workload.spec.batch_invariant:
            raise InputError(f"{workload.name} is batch_invariant, which fixes its config: there is nothing to tune")
        check_timeable(workload, place)
    peaks, version, left = place.peaks(), fingerprint(device.target), len(wanted)

    with (
        keeping_interrupts(),
        Database.writing(database_path(None if db is None else as_path("db", db))) as database,
        Display(progress) as display,
        Lab(place, peaks, database, display.refresh_task) as lab,
    ):
        display.say(f"Tuning on {device.name}. Workloads: {len(wanted)}; trials for each: up to {trials}")
        try:
            for wave in _waves(wanted, WAVE_MEMORY * place.memory_bytes()):
                tasks = [Task(w, device, database.subject(device, peaks, w, version), spaces, trials) for w in wave]
                now = time.monotonic()
                lab.deadline = now + (end - now) * len(wave) / left * (1 - FINALS_SHARE)
                _tune(tasks, lab, database, display, seed)
                left -= len(wave)
        finally:
            reload_all()
        winners = {winner.workload.key: winner for winner in database.winners(device)}
    return [winners[workload.key] for workload in wanted]


def _spaces(path: str | os.PathLike[str] | None, device: Device) -> dict[str, SearchSpace]:
    """A user's files replace the shipped spaces, and leave out the families that they do not name."""
    shipped = {name: family.space() for name, family in FAMILIES.items()}
    spaces = shipped if path is None else read_spaces(as_path("space", path), shipped)
    own = [family.family for family in families_on(device)]
    if not spaces.keys() & own:
        raise InputError(f"{path} has no space for a family that runs on {device.target}: {', '.join(own)}")
    return spaces


def _waves(workloads: Sequence[Workload], memory: float) -> Iterator[list[Workload]]:
    wave: list[Workload] = []
    for workload in workloads:
        if wave and (len(wave) == WAVE_WORKLOADS or sum(map(device_bytes, [*wave, workload])) > memory):
            yield wave
            wave = []
        wave.append(workload)
    if wave:
        yield wave


def _tune(tasks: list[Task], lab: Lab, database: Database, display: Display, seed: int) -> None:
    device, version = tasks[0].device, tasks[0].subject.fingerprint
    winners = database.winners(device)
    known = Table(device, [*(winner.result for winner in winners), *shipped_results(device)], version)
    reigning = {winner.workload.key: winner.config for winner in winners}
    for task in tasks:
        stored = database.trials(task.subject)
        task.trials.update((x.config, x) for x in stored if is_legal(task.workload.spec, device, x.config))
    display.follow(tasks)
    lab.admit(tasks)

    starts = [(task, config) for task in tasks for config in task.starting_points(known)]
    pending = lab.measure(sorted(starts, key=lambda job: job[1] != job[0].default))
    from attn_tune.tuner.metaschedule import evolve  # takes seconds, which pass while the first kernels are built

    for outcome in pending:
        outcome.result()

    open_tasks = [(task, task.candidates()) for task in tasks if task.trials_left and not lab.out_of_time]
    whole_spaces = [
        (task, configs) for task, configs in open_tasks if len(set(configs) - task.trials.keys()) <= task.trials_left
    ]
    pending = lab.measure((task, config) for task, configs in whole_spaces for config in configs)
    if larger := [entry for entry in open_tasks if entry not in whole_spaces]:
        evolve(larger, lab, max(LEAST_BATCH, 2 * lab.builders.count // len(larger)), seed)
    for outcome in pending:
        outcome.result()

    failed = sum(trial.status != OK for task in tasks for trial in task.trials.values())
    display.say(f"{sum(len(task.trials) for task in tasks)} trials, {failed} failed; holding the finals")
    faults = []
    for task in tasks:
        try:
            hold_final(task, lab, database, reigning.get(task.workload.key))
        except AttnTuneError as error:  # the other workloads' finals still count
            faults.append(f"{task.workload.name}: {error}")
    if faults:
        raise AttnTuneError("\n".join(faults))
