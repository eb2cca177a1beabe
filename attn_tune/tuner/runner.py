"""What runs in the measuring process: it checks each candidate against the reference, and only then times it."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from statistics import median

import psutil

from attn_tune.errors import WrongResultError
from attn_tune.measure.builders import usable_cores
from attn_tune.measure.rig import Rig, copy_count, input_bytes
from attn_tune.measure.stopwatch import PASSES, Stopwatch, noise_of
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.sources import Pinned
from attn_tune.space.config import Config
from attn_tune.store.records import OK, Trial
from attn_tune.targets import open_target
from attn_tune.targets.binary import Binary
from attn_tune.targets.target import Target

HOST_BYTES_PER_INPUT_BYTE = 4  # while a rig's reference is computed
PASS_US = 25_000  # calls so slow that a pass would take longer are not limited by memory, and need fewer copies
HOPELESS, BEHIND = 2.0, 1.15  # times the best so far: after one call, and after a few passes
SINGLE_CALL_SLACK_US, FIRST_PASSES = 10.0, 3
ROUNDS = 7

Calls = Sequence[Callable[[], object]]
_rigs: dict[str, Rig] = {}
_stopwatch = cache(Stopwatch)


def prepare(target_name: str, workloads: list[Workload]) -> None:
    """Replaces the inputs on the device with those of these workloads."""
    _rigs.clear()
    target = open_target(target_name)
    affordable = psutil.virtual_memory().available // (HOST_BYTES_PER_INPUT_BYTE * max(map(input_bytes, workloads)) + 1)
    with ThreadPoolExecutor(max(min(usable_cores(), affordable), 1)) as threads:
        rigs = threads.map(lambda workload: Rig(workload, target, copy_count(workload)), workloads)
        _stopwatch(target)
        _rigs.update((rig.workload.key, rig) for rig in rigs)


@lru_cache(maxsize=256)
def _loaded(binary: Binary, target: Target) -> Callable[..., object]:
    return target.load(binary)


def _checked(rig: Rig, config: Config, binary: Binary) -> tuple[Calls, float]:
    """The calls of one pass, and a rough time that warm caches may flatter."""
    dispatcher = Dispatcher.over(Pinned(rig.target, config, lambda _: _loaded(binary, rig.target)))
    rig.check(dispatcher)
    calls = rig.calls(dispatcher)
    (rough_us,) = _stopwatch(rig.target).record(calls[:1])(1)
    return calls[: math.ceil(PASS_US / rough_us)], rough_us


def trial(workload_key: str, config: Config, binary: Binary, best_us: float) -> Trial:
    rig = _rigs[workload_key]
    try:
        calls, rough_us = _checked(rig, config, binary)
    except WrongResultError as error:
        return Trial(config, "wrong", error=str(error))
    if rough_us > HOPELESS * best_us + SINGLE_CALL_SLACK_US:
        return Trial(config, OK, rough_us)
    replay = _stopwatch(rig.target).record(calls)
    if min(times := replay(FIRST_PASSES)) < BEHIND * best_us:
        times += replay(PASSES - FIRST_PASSES)
    return Trial(config, OK, median(times), noise_of(times))


def final(workload_key: str, entrants: list[tuple[Config, Binary]]) -> list[Trial]:
    """Times the entrants in turns, so that a drift of the clock or the load touches all alike."""
    rig = _rigs[workload_key]
    calls = [_checked(rig, config, binary)[0] for config, binary in entrants]
    replays = [_stopwatch(rig.target).record(own[: min(map(len, calls))]) for own in calls]
    rounds = [[median(replay(FIRST_PASSES)) for replay in replays] for _ in range(ROUNDS)]
    columns = zip(entrants, zip(*rounds, strict=True), strict=True)
    return [Trial(config, OK, median(times), noise_of(times)) for (config, _), times in columns]
