"""Which rows of q belong to which sequence."""

from dataclasses import dataclass
from typing import NamedTuple

from attn_tune.kernels.emit import Expr, all_of, let, negate, select
from attn_tune.kernels.memory import Indices


class Extent(NamedTuple):
    """A sequence's part of an axis. One that lies outside its array is `bad`, and empty."""

    start: Expr
    length: Expr
    bad: Expr = False
    first: Expr | None = None  # of keys: those before it are another launch's


def checked_extent(start: Expr, end: Expr, bound: Expr) -> Extent:
    start, end = let("start", start), let("end", end)
    good = let("good", all_of(start >= 0, start <= end, end <= bound))
    return Extent(let("start", select(good, start, 0)), let("length", select(good, end - start, 0)), negate(good))


@dataclass(frozen=True)
class Queries:
    batch: Expr
    tokens: Expr  # in the whole batch
    each: Expr = 1  # the queries of a sequence when there is no indptr
    indptr: Indices | None = None
    batch_axis: bool = False  # q is [batch, token, ...] rather than [token, ...]

    @property
    def listed(self) -> bool:
        """Whether offsets may come from the device, and so be out of order or leave rows unused."""
        return self.indptr is not None

    @property
    def ragged(self) -> Expr:
        return self.indptr is not None and self.indptr.present

    def edge(self, sequence: Expr) -> Expr:
        """Where its rows start."""
        return sequence * self.each if self.indptr is None else self.indptr.at_or(sequence * self.each, sequence)

    def extent(self, sequence: Expr) -> Extent:
        if self.indptr is None:
            return Extent(0 if self.batch_axis else sequence * self.each, self.each)
        return checked_extent(self.edge(sequence), self.edge(sequence + 1), self.tokens)

    def first_position(self, queries: Extent, keys: Extent) -> Expr:
        """Where a sequence's first query sits among its keys."""
        return keys.length - queries.length

    def index(self, sequence: Expr, extent: Extent, token: Expr) -> tuple[Expr, ...]:
        return (sequence, token) if self.batch_axis else (extent.start + token,)

    def used(self) -> Extent:
        """The rows that belong to any sequence. The others are padding."""
        return checked_extent(self.edge(0), self.edge(self.batch), self.tokens)
