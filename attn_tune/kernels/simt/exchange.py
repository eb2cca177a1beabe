"""How a group's threads turn their parts of the dot products into scores that they all know.

Each sum has one owner, who alone scales and masks it. That takes about two transfers for each score, where giving every
thread every sum would take one for each doubling of the group.
"""

import operator
from abc import ABC, abstractmethod

from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.dialects.portable import PortableDialect
from attn_tune.kernels.emit import Expr, Shared, let, remainder, select, tree, when
from attn_tune.kernels.simt.rules import SimtTiling


class Exchange(ABC):
    """Scores are numbered by row, then key. Owner number n has `each` of them, from n x `each` on."""

    def __init__(self, tiling: SimtTiling, dialect: PortableDialect, member: Expr) -> None:
        self._dialect, self._member, self._members = dialect, member, tiling.threads_per_row
        self._scores = tiling.rows * tiling.keys
        self._owners = min(self._scores, self._members)
        self.each = self._scores // self._owners
        self.first = let("first_score", remainder(member, self._owners) * self.each)

    @abstractmethod
    def sum_own(self, parts: Floats) -> Floats:
        """From this thread's part of every sum, the whole of those that it owns."""

    @abstractmethod
    def share(self, own: Floats) -> Floats:
        """From this thread's scores, those of the whole group."""


class LaneExchange(Exchange):
    """Within a subgroup, by shuffles."""

    def __init__(self, tiling: SimtTiling, dialect: PortableDialect, member: Expr, lane: Expr) -> None:
        super().__init__(tiling, dialect, member)
        self._lane = lane

    def sum_own(self, parts: Floats) -> Floats:
        from_lane, distance = self._dialect.from_lane, self._owners // 2
        while distance:
            upper, half = let("upper", (self._member & distance) != 0), len(parts) // 2
            parts = [
                let("part", select(upper, high, low) + from_lane(select(upper, low, high), self._lane ^ distance))
                for low, high in zip(parts[:half], parts[half:], strict=True)
            ]
            distance //= 2
        for level in range(self._owners.bit_length() - 1, self._members.bit_length() - 1):
            parts = [let("part", part + from_lane(part, self._lane ^ 1 << level)) for part in parts]
        return parts

    def share(self, own: Floats) -> Floats:
        if self._owners == 1:
            return own
        first_lane = self._lane - self._member
        return [self._dialect.from_lane(score, first_lane + owner) for owner in range(self._owners) for score in own]


class MemoryExchange(Exchange):
    """Through shared memory. A row of it holds the parts of one sum, then the score; so rows differ in bank."""

    def __init__(self, tiling: SimtTiling, dialect: PortableDialect, member: Expr, group: Expr, memory: Shared) -> None:
        super().__init__(tiling, dialect, member)
        self._memory, self._start = memory, let("exchange", group * (self._scores * (self._members + 1)))

    def _at(self, score: Expr, member: Expr) -> Expr:
        return self._start + score * (self._members + 1) + member

    def sum_own(self, parts: Floats) -> Floats:
        for score, part in enumerate(parts):
            self._memory[self._at(score, self._member)] = part
        self._dialect.barrier()
        rows = [[self._memory[self._at(self.first + i, m)] for m in range(self._members)] for i in range(self.each)]
        return [let("product", tree(operator.add, row)) for row in rows]

    def share(self, own: Floats) -> Floats:
        with when(self._owners == self._members or self._member < self._owners):
            for i, score in enumerate(own):
                self._memory[self._at(self.first + i, self._members)] = score
        self._dialect.barrier()
        return [self._memory[self._at(score, self._members)] for score in range(self._scores)]
