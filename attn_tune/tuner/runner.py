"""What runs in the measuring process: it checks each candidate against the reference, and only then times it."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from statistics import median

from attn_tune.errors import AttnTuneError
from attn_tune.measure.rig import Answers, Rig, copy_count
from attn_tune.measure.stopwatch import PASSES, Stopwatch, noise_of
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.sources import Pinned
from attn_tune.space.config import Config
from attn_tune.targets import open_target
from attn_tune.targets.binary import Binary
from attn_tune.targets.target import Replay, Target

PASS_US = 25_000  # calls so slow that a pass would take longer are not limited by memory, and need fewer copies
HOPELESS, BEHIND = 2.0, 1.15  # times the best so far: after one call, and after a few passes
SINGLE_CALL_SLACK_US = 1000.0  # a busy host adds hundreds of microseconds to the time of a lone call
FIRST_PASSES, ROUNDS = 3, 7
# Of a GPU in a final, over the time that it worked. Without rests its power limit would move the clock between turns.
REST = 2

Calls = Sequence[Callable[[], object]]
Timing = tuple[float, float | None]  # microseconds, and their noise
_target: Target
_rigs: dict[str, Rig] = {}
_stopwatch = cache(Stopwatch)


class DeviceBusyError(AttnTuneError):
    """Another program used the device, so a time says nothing about its config."""


def begin(target_name: str, index: int) -> None:
    global _target
    _stopwatch(_target := open_target(target_name, index))


def prepare(workload: Workload, answers: Answers, kept: Collection[str]) -> None:
    """Puts a workload's inputs on the device, and frees those whose keys are not `kept`."""
    for key in _rigs.keys() - kept:
        del _rigs[key]
    _rigs[workload.key] = Rig(workload, _target, copy_count(workload), answers=answers)


@lru_cache(maxsize=256)
def _loaded(binary: Binary) -> Callable[..., object]:
    return _target.load(binary)


def _checked(rig: Rig, config: Config, binary: Binary) -> tuple[Calls, float]:
    """The calls of one pass, and a rough time that warm caches may flatter. Raises WrongResultError."""
    dispatcher = Dispatcher.over(Pinned(_target, config, lambda _: _loaded(binary)))
    rig.check(dispatcher)
    calls = rig.calls(dispatcher)
    rough_us = min(_stopwatch(_target).record(calls[:1])(1 if _target.is_host else FIRST_PASSES))
    return calls[: math.ceil(PASS_US / rough_us)], rough_us


def _check_alone() -> None:
    if _stopwatch(_target).is_shared():
        raise DeviceBusyError("another program is using it")


def trial(workload_key: str, config: Config, binary: Binary, best_us: float) -> Timing:
    calls, rough_us = _checked(_rigs[workload_key], config, binary)
    timing: Timing = rough_us, None
    if rough_us <= HOPELESS * best_us + SINGLE_CALL_SLACK_US:
        replay = _stopwatch(_target).record(calls)
        if min(times := replay(FIRST_PASSES)) < BEHIND * best_us:
            times += replay(PASSES - FIRST_PASSES)
        timing = median(times), noise_of(times)
    _check_alone()
    return timing


def _turn(replay: Replay) -> float:
    start = time.monotonic()
    time_us = median(replay(FIRST_PASSES))
    time.sleep(0 if _target.is_host else REST * (time.monotonic() - start))
    return time_us


def final(workload_key: str, entrants: list[tuple[Config, Binary]]) -> list[Timing]:
    """Times the entrants in turns, so that a drift of the clock or the load touches all alike."""
    calls = [_checked(_rigs[workload_key], config, binary)[0] for config, binary in entrants]
    replays = [_stopwatch(_target).record(own[: min(map(len, calls))]) for own in calls]
    rounds = []
    for _ in range(ROUNDS):
        rounds.append(list(map(_turn, replays)))
        _check_alone()
    return [(median(times), noise_of(times)) for times in zip(*rounds, strict=True)]
