"""What a workload would run, why, and what the trials say that each knob is worth there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from attn_tune.problem.workload import Workload
from attn_tune.runtime.table import Choice
from attn_tune.store.records import History


@dataclass(frozen=True)
class Explanation:
    workload: Workload
    choice: Choice
    history: History | None  # of the workload whose winner the choice is

    @classmethod
    def of(cls, workload: Workload, choice: Choice, histories: Sequence[History]) -> "Explanation":
        """`histories` are those of the device that the choice is for."""
        matches = (history for history in histories if choice.basis and history.is_of(choice.basis))
        return cls(workload, choice, next(matches, None))

    def worth(self) -> dict[str, dict[Any, float]]:
        """For the family and each knob: the best trial with each value, over the best with the chosen one.

        The other knobs are free, so a ratio near 1 means that they can make up for this one.
        """
        tried = self.history.best_times() if self.history else {}
        families = {family: min(min(x.values()) for x in knobs.values()) for family, knobs in tried.items()}
        times: dict[str, dict[Any, float]] = {"family": families, **tried.get(self.choice.family, {})}
        return {
            name: {value: time / best[self.chosen[name]] for value, time in sorted(best.items())}
            for name, best in times.items()
            if self.chosen.get(name) in best
        }

    @property
    def chosen(self) -> dict[str, Any]:
        return {"family": self.choice.family} | self.choice.knobs

    def to_json(self) -> dict[str, Any]:
        choice = {name: getattr(self.choice, name) for name in ("family", "knobs", "kind", "reason", "time_us")}
        return {"workload": self.workload.name} | choice | {"worth": self.worth()}
