"""The online softmax, in base 2.

A row's state is a reference score `top`, the `total` of exp2(score - top) over the keys so far, and the sums of the
values under the same weights. Before the first visible key `top` is a true -inf, so no finite stand-in shows through.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attn_tune.kernels.dialects.dialect import Dialect, Floats
from attn_tune.kernels.emit import INFINITY, Cell, Expr, let, loop, maximum, select, tree

# The reference need not be the largest score, only near enough that weights fit float16. Leaving it alone until a
# score exceeds it by this much makes rescaling the sums rare.
SLACK = 8.0


@dataclass(frozen=True)
class State:
    top: Expr
    total: Expr
    sums: Floats

    @property
    def fields(self) -> list[Expr]:
        return [self.top, self.total, *self.sums]

    @classmethod
    def of(cls, fields: Sequence[Expr]) -> "State":
        return cls(fields[0], fields[1], list(fields[2:]))


def base_of(top: Expr) -> Expr:
    """What to subtract from scores: -inf less -inf would be NaN."""
    return let("base", select(top == -INFINITY, 0.0, top))


def outgrown(top: Expr, score: Expr) -> Expr:
    return score > top + SLACK


def raise_top(dialect: Dialect, top: Expr, score: Expr) -> tuple[Expr, Expr]:
    """The new reference, and the factor that moves the total and the sums to it."""
    raised = let("top", maximum(top, score))
    return raised, let("factor", dialect.exp2(top - base_of(raised)))


class RunningState:
    """A state in variables."""

    def __init__(self, state: State) -> None:
        self._cells = [Cell("state", value) for value in state.fields]

    @property
    def value(self) -> State:
        return State.of([cell.value for cell in self._cells])

    @value.setter
    def value(self, state: State) -> None:
        for cell, value in zip(self._cells, state.fields, strict=True):
            cell.value = value


def combine_in_loop(dialect: Dialect, count: Expr, load: Callable[[Expr], State]) -> State:
    so_far = RunningState(State(-INFINITY, 0.0, dialect.zeros()))
    with loop("part", count) as part:
        so_far.value = combine(dialect, [so_far.value, load(part)])
    return so_far.value


def combine(dialect: Dialect, states: Sequence[State]) -> State:
    """The state over the keys of them all."""
    if len(states) == 1:
        return states[0]
    top = let("top", tree(maximum, [state.top for state in states]))
    base = base_of(top)
    weights = [let("weight", dialect.exp2(state.top - base)) for state in states]

    def weighted(values: Sequence[Expr]) -> Expr:
        return let("sum", tree(operator.add, [value * weight for value, weight in zip(values, weights, strict=True)]))

    sums = [weighted(column) for column in zip(*(state.sums for state in states), strict=True)]
    return State(top, weighted([state.total for state in states]), sums)
