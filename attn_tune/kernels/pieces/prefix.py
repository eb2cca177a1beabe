"""Shared prefixes: keys that a group of consecutive sequences holds in the same pages, read once for them all.

Such a call is two launches of ordinary kernels under other accessors. The first takes each group as one sequence that
has all of the group's queries and only the prefix's keys. The second takes each sequence's own keys, and joins the
first's result as it stores its own.
"""

from dataclasses import dataclass

from attn_tune.kernels.emit import Cell, Expr, all_of, any_of, last_at_most, let, minimum, negate, select, when
from attn_tune.kernels.memory import Indices
from attn_tune.kernels.pieces.keys import Keys
from attn_tune.kernels.pieces.queries import Extent, Queries, checked_extent


@dataclass(frozen=True)
class Prefixes:
    groups: Expr
    batch: Expr
    length: Expr  # of every group's prefix, unless `lengths` is present
    lengths: Indices
    indptr: Indices  # without it, the one group is the whole batch

    def edge(self, group: Expr) -> Expr:
        return self.indptr.at_or(group * self.batch, group)

    def members(self, group: Expr) -> Extent:
        return checked_extent(self.edge(group), self.edge(group + 1), self.batch)

    def length_of(self, group: Expr) -> Expr:
        return let("prefix", self.lengths.at_or(self.length, group))

    def of_sequence(self, sequence: Expr) -> Expr:
        """The length of its prefix: 0 if it is in no group."""
        group = last_at_most(sequence, self.groups, self.edge)
        length = Cell("prefix", 0)
        with when(self.groups > 0), when(all_of(sequence >= self.edge(group), sequence < self.edge(group + 1))):
            length.value = self.length_of(group)
        return length.value


@dataclass(frozen=True, kw_only=True)
class GroupQueries(Queries):
    """A group's queries, as one sequence's."""

    sequences: Queries
    prefixes: Prefixes

    listed = ragged = True

    def _rows(self, members: Extent) -> Extent:
        start, end = (self.sequences.edge(members.start + offset) for offset in (0, members.length))
        rows = checked_extent(start, end, self.tokens)
        return rows._replace(bad=any_of(rows.bad, members.bad))

    def extent(self, sequence: Expr) -> Extent:
        return self._rows(self.prefixes.members(sequence))

    def used(self) -> Extent:
        return self._rows(checked_extent(self.prefixes.edge(0), self.prefixes.edge(self.batch), self.prefixes.batch))


@dataclass(frozen=True)
class _Part(Keys):
    whole: Keys
    prefixes: Prefixes

    @property
    def capacity(self) -> Expr:
        return self.whole.capacity

    @property
    def axes(self) -> tuple[Expr, Expr]:
        return self.whole.axes

    def run_length(self, keys: int) -> int:
        return self.whole.run_length(keys)

    def look_up(self, extent: Extent, key: Expr, wanted: Expr = True) -> list[Expr]:
        return self.whole.look_up(extent, key, wanted)

    def locate(self, sequence: Expr, extent: Extent, key: Expr, entry: list[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        return self.whole.locate(sequence, extent, key, entry)


class GroupKeys(_Part):
    """A group's prefix, through the pages of its first sequence."""

    def extent(self, sequence: Expr) -> Extent:
        first = self.whole.extent(
            let("member", minimum(self.prefixes.members(sequence).start, self.prefixes.batch - 1))
        )
        prefix = checked_extent(0, self.prefixes.length_of(sequence), first.length)
        return Extent(first.start, prefix.length, any_of(first.bad, prefix.bad))


@dataclass(frozen=True)
class OwnKeys(_Part):
    """A sequence's keys after its prefix, which every one of its queries must see whole."""

    causal_queries: Queries | None

    def extent(self, sequence: Expr) -> Extent:
        keys, prefix = self.whole.extent(sequence), self.prefixes.of_sequence(sequence)
        unseen = 0 if self.causal_queries is None else self.causal_queries.extent(sequence).length - 1
        fits = let(
            "fits", any_of(prefix == 0, all_of(prefix > 0, prefix <= keys.length, prefix <= keys.length - unseen))
        )
        return Extent(keys.start, keys.length, any_of(keys.bad, negate(fits)), let("first", select(fits, prefix, 0)))
