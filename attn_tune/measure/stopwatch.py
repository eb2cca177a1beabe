"""The timing protocol.

A pass makes each call once, on its own copy of the inputs. On a GPU the pass is one graph, with a one-element kernel
before each call, which stands for a model's other layers and keeps calls from overlapping; a graph of those kernels
alone is subtracted.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from statistics import median

import numpy as np

from attn_tune.kernels.programs import Tick
from attn_tune.runtime.sources import Pinned
from attn_tune.targets.target import Replay, Target

PASSES = 9
LEAST_US = 0.01
# A GPU gives each busy process a turn of a millisecond or two. A probe lasts several turns.
PROBE_TICKS, PROBE_PASSES, PROBES, MOST_LOST = 512, 16, 3, 0.3


class Stopwatch:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._baselines: dict[int, float] = {}
        self._ticks: list[Callable[[], object]] = []
        if not target.is_host:
            with target.measuring():
                self._ticks = [partial(Pinned(target).function(Tick(), target), target.upload(np.zeros(1, np.int32)))]
                self._ticks[0]()

    def record(self, calls: Sequence[Callable[[], object]]) -> Replay:
        """Gives the microseconds per call in each of so many passes. The calls must have run once before."""
        with self._target.measuring():
            replay = self._target.record([step for call in calls for step in (*self._ticks, call)])
            if len(calls) not in self._baselines:
                self._baselines[len(calls)] = median(self._target.record(self._ticks * len(calls))(2 * PASSES))
        baseline, warm_up = self._baselines[len(calls)], int(not self._target.is_host)

        def timed(passes: int) -> list[float]:
            """A GPU's first pass is left out, since it includes the wait for the host."""
            with self._target.measuring():
                return [max((time - baseline) / len(calls), LEAST_US) for time in replay(warm_up + passes)[warm_up:]]

        return timed

    @cached_property
    def _probe(self) -> Replay:
        return self._target.record(self._ticks * PROBE_TICKS)

    def is_shared(self) -> bool:
        """Whether another process takes turns on the GPU: equal passes then differ by the length of its turns.

        That shows in a container too, where the driver's list of processes does not. A slow moment of the host looks
        the same, but not in probe after probe.
        """

        def lost_share() -> float:
            times = self._probe(PROBE_PASSES)[PROBE_PASSES // 8 :]
            return 1 - min(times) * len(times) / sum(times)

        with self._target.measuring():
            return self._target.device.target == "cuda" and all(lost_share() > MOST_LOST for _ in range(PROBES))


def noise_of(times: Sequence[float]) -> float:
    """A standard deviation that outliers do not move."""
    middle = median(times)
    return 1.4826 * median(abs(time - middle) for time in times)
