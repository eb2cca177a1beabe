"""A search from start to end: starting points, MetaSchedule, finals."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.kernels.families import FAMILIES, families_on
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
from attn_tune.targets import target_name
from attn_tune.tuner.exploration import explore
from attn_tune.tuner.finals import hold_finals
from attn_tune.tuner.fleet import Fleet
from attn_tune.tuner.interrupts import keeping_interrupts
from attn_tune.tuner.lab import Lab
from attn_tune.tuner.progress import Display
from attn_tune.tuner.remote import Address, RemoteFleet
from attn_tune.tuner.task import Task, stakes_of

TRIALS, MAX_TRIALS = 64, 100_000
DEFAULT_SET_MINUTES = 2.0
WAVE_WORKLOADS, WAVE_MEMORY = 32, 0.5  # of the workloads whose inputs are on the device together
FINALS_SHARE = 0.15  # of the time
LEAST_CLAIM = 1.0  # of a wave on the time, beside the stakes of its workloads


def search(
    workloads: Iterable[Workload | Mapping[str, Any]] | str | Path | None = None,
    target: str | None = None,
    *,
    trials: int = TRIALS,
    minutes: float | None = None,
    space: str | os.PathLike[str] | None = None,
    seed: int = 0,
    db: str | os.PathLike[str] | None = None,
    devices: Sequence[int] | None = None,
    rpc: str | None = None,
    progress: bool = False,
) -> list[Winner]:
    """Tunes each workload for up to `trials` trials, stores every trial, and returns the winners.

    Trials that the database already holds count and are not repeated, so the same call resumes an interrupted search.
    With no workloads it tunes a small default set for about two minutes. It measures on this machine's `devices`, or
    on the workers that join the tracker which it starts at the address `rpc`.
    """
    start = time.monotonic()
    whole("trials", trials, 1, MAX_TRIALS), whole("seed", seed, 0)
    minutes = DEFAULT_SET_MINUTES if workloads is None and minutes is None else minutes
    seconds = math.inf if minutes is None else 60 * finite("minutes", minutes, positive=True)
    given = None if workloads is None else as_workloads(workloads)
    path = database_path(None if db is None else as_path("db", db))

    with keeping_interrupts(), Display(progress) as display, _fleet(target, devices, rpc, display.say) as fleet:
        end, facts = (start if rpc is None else time.monotonic()) + seconds, fleet.facts
        wanted = _tunable(default_workloads(facts.device.target == "llvm") if given is None else given, display.say)
        device, spaces = facts.device, _spaces(space, facts.device)
        for workload in wanted:
            check_timeable(workload, facts)
        stakes = stakes_of(wanted, facts.peaks)
        waves, faults = list(_waves(wanted, WAVE_MEMORY * facts.free_bytes)), []
        claims = [sum(stakes[workload.key] for workload in wave) + LEAST_CLAIM for wave in waves]

        with Database.writing(path) as database, Lab(fleet, database, display.refresh_task) as lab:
            display.say(f"Tuning on {device.name}. Workloads: {len(wanted)}; trials for each: up to {trials}")
            try:
                for number, wave in enumerate(waves):
                    now = time.monotonic()
                    lab.deadline = now + (end - now) * claims[number] / sum(claims[number:]) * (1 - FINALS_SHARE)
                    tasks = [Task.stored(workload, facts, database, spaces, trials) for workload in wave]
                    for task in tasks:
                        task.stake = stakes[task.workload.key]
                    faults += _tune(tasks, lab, database, display, seed)
            finally:
                reload_all()
            winners = {winner.workload.key: winner for winner in database.winners(device)}
    if faults:
        raise AttnTuneError("\n".join(faults))
    return [winners[workload.key] for workload in wanted]


def _fleet(target: str | None, devices: Sequence[int] | None, rpc: str | None, say: Callable[[str], None]) -> Fleet:
    if rpc is None:
        return Fleet.local(target, [0] if devices is None else devices, say)
    if devices is not None:
        raise InputError("a search over RPC takes no devices; give them to its workers")
    if target is None:
        raise InputError("a search over RPC needs the workers' target")
    return RemoteFleet(target_name(target), Address.parse("rpc", rpc), say)


def _tunable(given: Sequence[Workload], say: Callable[[str], None]) -> list[Workload]:
    """Equal workloads become one, with the sum of their weights."""
    wanted: dict[str, Workload] = {}
    for part in (part for workload in given for part in workload.without_sharing()):
        first = wanted.setdefault(part.key, part)
        if first is not part and part.weight:
            wanted[part.key] = replace(first, weight=min((first.weight or 0) + part.weight, sys.float_info.max))
    fixed = [workload for workload in wanted.values() if workload.spec.batch_invariant]
    for workload in fixed:
        news = f"{workload.name} is batch_invariant, which fixes its config: there is nothing to tune"
        if len(fixed) == len(wanted):
            raise InputError(news)
        say(news)
    return [workload for workload in wanted.values() if not workload.spec.batch_invariant]


def _spaces(path: str | os.PathLike[str] | None, device: Device) -> dict[str, SearchSpace]:
    """A user's files replace the shipped spaces, and leave out the families that they do not name."""
    shipped = {name: family.space() for name, family in FAMILIES.items()}
    spaces = shipped if path is None else read_spaces(as_path("space", path), shipped)
    own = [family.family for family in families_on(device)]
    if not spaces.keys() & own:
        raise InputError(f"{path} has no space for a family that runs on {device.target}: {', '.join(own)}")
    return spaces


def _waves(workloads: Sequence[Workload], memory: float) -> Iterator[list[Workload]]:
    """The workloads of a spec stay together, since they share builds."""
    order = {spec: number for number, spec in enumerate(dict.fromkeys(workload.spec for workload in workloads))}
    wave: list[Workload] = []
    for workload in sorted(workloads, key=lambda workload: order[workload.spec]):
        if wave and (len(wave) == WAVE_WORKLOADS or sum(map(device_bytes, [*wave, workload])) > memory):
            yield wave
            wave = []
        wave.append(workload)
    if wave:
        yield wave


def _tune(tasks: list[Task], lab: Lab, database: Database, display: Display, seed: int) -> list[str]:
    """Returns what went wrong with each workload that has no winner."""
    device, version = tasks[0].device, tasks[0].subject.fingerprint
    winners, start, before = database.winners(device), time.monotonic(), sum(len(task.trials) for task in tasks)
    known = Table(device, [*(winner.result for winner in winners), *shipped_results(device)], version)
    display.follow(tasks)
    lab.admit(tasks)
    explore(tasks, lab, known, database.histories(device), seed)

    reigning = {winner.workload.key: winner.config for winner in winners if winner.fingerprint == version}
    unsettled = [task for task in tasks if task.workload.key not in reigning or not database.is_settled(task.subject)]
    trials = [trial for task in tasks for trial in task.trials.values()]
    display.say(
        f"{len(trials)} trials, {sum(trial.status != OK for trial in trials)} failed; "
        f"{len(trials) - before} are new and took {time.monotonic() - start:.0f} s; finals to hold: {len(unsettled)}"
    )
    return hold_finals(unsettled, lab, database, {winner.workload.key: winner.config for winner in winners})
