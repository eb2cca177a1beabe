"""One workload's place in a search: what may be tried, what has been, and how much more it deserves."""

import math
import random
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import mean

from attn_tune.errors import InputError
from attn_tune.kernels.families import FAMILIES, default_config, is_legal
from attn_tune.problem.workload import Workload
from attn_tune.runtime.table import Table
from attn_tune.space.config import Config
from attn_tune.space.device import Device, Peaks
from attn_tune.space.search_space import SearchSpace
from attn_tune.store.database import Database, Subject
from attn_tune.store.records import OK, Trial
from attn_tune.targets.compiling import fingerprint
from attn_tune.tuner.candidates import Candidates
from attn_tune.tuner.fleet import Facts

HOPELESS_FAMILY = 2.5  # a family whose starting points are this many times slower than another's is searched no further
# A task ends when this share of its budget, and at least so many trials, have gained less than this.
PATIENCE, LEAST_PATIENCE, LEAST_GAIN = 0.625, 24, 0.01
MINOR_STAKE, MINOR_PATIENCE = 0.05, 8
FAMILY_PULL = 8  # a family is drawn in proportion to this power of its speed
SCOUT_REACH = 0.5  # a build's odds of being scouted, for each doubling of a knob away from the best
LEAST_HEADROOM = 0.05  # the hardware's limit is an estimate
LEADERS, LEADING = 3, 1.05  # the builds that a task offers to the others of its spec, and how far from its best

Pending = Future[Trial | None]  # None: the time ran out first


def stakes_of(workloads: Sequence[Workload], peaks: Peaks) -> dict[str, float]:
    """By key: a workload's part in the time of all the calls, where the mean is 1. Without a weight it is the mean."""
    weights = {workload: workload.weight for workload in workloads if workload.weight}
    heaviest = max(weights.values(), default=1)
    times = {workload.key: weight / heaviest * peaks.floor_us(workload) for workload, weight in weights.items()}
    usual = mean(times.values()) if times else 1
    return {workload.key: times.get(workload.key, usual) / usual for workload in workloads}


@dataclass(eq=False)
class Task:
    workload: Workload
    device: Device
    subject: Subject
    spaces: Mapping[str, SearchSpace]
    budget: int  # trials, those of earlier searches included
    floor_us: float
    stake: float = 1.0
    trials: dict[Config, Trial] = field(default_factory=dict)  # oldest first

    def __post_init__(self) -> None:
        self.default = default_config(self.workload.spec, self.workload.shape, self.device)
        self.candidates = Candidates(self.workload, self.device, self.spaces)
        if not self.candidates.builds:
            names = ", ".join(self.spaces)
            raise InputError(
                f"the search space ({names}) has no config that serves {self.workload.name} on {self.device.name}"
            )

    @classmethod
    def stored(
        cls, workload: Workload, facts: Facts, database: Database, spaces: Mapping[str, SearchSpace], budget: int
    ) -> "Task":
        """With the trials that the database has of today's kernels."""
        device = facts.device
        subject = database.subject(device, facts.peaks, workload, fingerprint(device.target))
        task = cls(workload, device, subject, spaces, budget, facts.peaks.floor_us(workload))
        task.trials.update((x.config, x) for x in database.trials(subject) if is_legal(workload.spec, device, x.config))
        return task

    @property
    def ranking(self) -> list[Trial]:
        """The trials that passed, fastest first."""
        return sorted(
            (trial for trial in list(self.trials.values()) if trial.status == OK), key=lambda t: t.time_us or 0
        )

    @property
    def best_us(self) -> float:
        return next((trial.time_us or math.inf for trial in self.ranking), math.inf)

    @property
    def trials_left(self) -> int:
        return max(self.budget - len(self.trials), 0)

    @property
    def has_stalled(self) -> bool:
        """It follows from the stored trials, so a repeated search ends where the first did."""
        patience = MINOR_PATIENCE if self.stake < MINOR_STAKE else max(int(PATIENCE * self.budget), LEAST_PATIENCE)
        earlier_us = min((x.time_us or math.inf for x in list(self.trials.values())[:-patience]), default=math.inf)
        return earlier_us < (1 + LEAST_GAIN) * self.best_us

    @property
    def urgency(self) -> float:
        """The time that its calls spend above the hardware's limit, for each trial that it has had."""
        return self.stake * max(self.best_us / self.floor_us - 1, LEAST_HEADROOM) / max(len(self.trials), 1)

    def untried(self, configs: Sequence[Config]) -> list[Config]:
        """As many as the budget allows."""
        return [config for config in dict.fromkeys(configs) if config not in self.trials][: self.trials_left]

    def starting_points(self, known: Table) -> list[Config]:
        """The default, then the winner of the nearest tuned workload, then each family's own good guess."""
        spec, shape, builds = self.workload.spec, self.workload.shape, self.candidates.builds
        wanted = [choice.config for choice in [known.choose(spec, shape)] if choice and choice.family in builds]
        wanted += [FAMILIES[family].default(spec, shape, self.device) for family in builds]
        starts = self.untried([self.default, *map(self.candidates.nearest, wanted)])
        return starts or [self.default] * (self.default not in self.trials)  # no final without the default

    def racing(self) -> dict[str, float]:
        """The families that are still in the race, each with the best time of all over its own."""
        best = {trial.config.family: trial.time_us or 0 for trial in reversed(self.ranking)}
        least = min((best[family] for family in self.candidates.builds if family in best), default=1)
        shares = {family: least / best.get(family, least) for family in self.candidates.builds}
        return {family: share for family, share in shares.items() if share * HOPELESS_FAMILY >= 1}

    def scouts(self, count: int, rng: random.Random) -> list[Config]:
        """Untried builds, most often those near their family's best, with that one's run-time knobs."""
        tried, racing = {config.build for config in list(self.trials)}, self.racing()
        bests = {trial.config.family: trial.config for trial in reversed(self.ranking)}
        odds: dict[Config, float] = {}
        for family in filter(bests.__contains__, racing):
            pulls = {x: SCOUT_REACH ** x.distance(bests[family].build) for x in self.candidates.builds[family]}
            total = sum(pulls.values())
            odds |= {x: racing[family] ** FAMILY_PULL * pull / total for x, pull in pulls.items() if x not in tried}
        builds = rng.choices(list(odds), list(odds.values()), k=count) if odds else []
        return [self.candidates.nearest(Config.of(x.family, bests[x.family].knobs | x.knobs)) for x in builds]

    def borrowed(self, others: Sequence["Task"], leaders: int = LEADERS) -> list[Config]:
        """The builds that lead on other workloads of its spec and were not tried here. They need no compiling."""
        offers = sorted(
            (x for other in others if other.workload.spec == self.workload.spec for x in other._leaders()[:leaders]),
            key=lambda offer: offer[0],
        )
        tried = {config.build for config in list(self.trials)}
        firsts: dict[Config, Config] = {}
        for _, config in offers:
            if config.build not in tried and config.build in self.candidates.settings:
                firsts.setdefault(config.build, self.candidates.nearest(config))
        return self.untried(list(firsts.values()))

    def _leaders(self) -> list[tuple[float, Config]]:
        """The best config of each leading build, after its time over the best."""
        best_us = self.best_us
        leaders: dict[Config, tuple[float, Config]] = {}
        for trial in self.ranking:
            if (ratio := (trial.time_us or math.inf) / best_us) <= LEADING:
                leaders.setdefault(trial.config.build, (ratio, trial.config))
        return list(leaders.values())
