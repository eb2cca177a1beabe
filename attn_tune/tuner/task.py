"""One workload's place in a search: what may be tried, and what has been."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from attn_tune.errors import InputError
from attn_tune.kernels.families import default_config, families_for
from attn_tune.problem.workload import Workload
from attn_tune.runtime.table import Table
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.space.search_space import SearchSpace
from attn_tune.store.database import Subject
from attn_tune.store.records import OK, Trial

HOPELESS_FAMILY = 2.5  # a family whose starting points are this many times slower than another's is searched no further


@dataclass(eq=False)
class Task:
    workload: Workload
    device: Device
    subject: Subject
    spaces: Mapping[str, SearchSpace]
    budget: int  # trials, those of earlier searches included
    trials: dict[Config, Trial] = field(default_factory=dict)

    def __post_init__(self) -> None:
        spec, shape = self.workload.spec, self.workload.shape
        families = families_for(spec, self.device)
        self.default = default_config(spec, shape, self.device)
        self._families = [family for family in families if family.family in self.spaces]
        self._configs: dict[str, list[Config]] = {}
        for family in self._families:
            space = self.spaces[family.family]
            suited = list(
                family.configs(spec, self.device, space, shape._replace(max_q_len=int(self.workload.q_lens.max())))
            )
            self._configs[family.family] = suited or list(family.configs(spec, self.device, space))
        if not any(self._configs.values()):
            names = ", ".join(self.spaces)
            raise InputError(
                f"the search space ({names}) has no config that serves {self.workload.name} on {self.device.name}"
            )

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

    def starting_points(self, known: Table) -> list[Config]:
        """The default, then the winner of the nearest tuned workload, then each family's own good guess."""
        spec, shape = self.workload.spec, self.workload.shape
        nearby = [choice.config for choice in [known.choose(spec, shape)] if choice]
        wanted = [config for config in nearby if self._configs.get(config.family)]
        wanted += [
            family.default(spec, shape, self.device) for family in self._families if self._configs[family.family]
        ]
        within_space = [min(self._configs[config.family], key=config.distance) for config in wanted]
        untried = [config for config in dict.fromkeys([self.default, *within_space]) if config not in self.trials]
        return untried[: max(self.trials_left, self.default not in self.trials)]  # no final without the default

    def candidates(self) -> list[Config]:
        """The configs of the families that are still in the race."""
        best = {
            trial.config.family: trial.time_us or 0
            for trial in reversed(self.ranking)
            if trial.config.family in self._configs
        }
        limit = HOPELESS_FAMILY * min(best.values(), default=math.inf)
        return [config for name, configs in self._configs.items() if best.get(name, 0) <= limit for config in configs]
