"""Cuts a batch's keys, laid end to end, into equal stripes, so that blocks end together whatever the lengths.

A stripe goes to a crew of blocks, one for each of a sequence's tiles. They read the same pages at the same time. Each
sequence that a stripe meets is an item, and is a partition if it goes on in another stripe.
"""

from attn_tune.kernels.dialects.dialect import Dialect, Place
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    all_of,
    divide,
    let,
    maximum,
    minimum,
    negate,
    repeat_while,
    select,
    when,
)
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.division import Found, Sequence, StripePlan, quotient


class Stripes:
    def __init__(
        self, access: Access, dialect: Dialect, tile_rows: int, plan: StripePlan, place: Place, lane: Expr
    ) -> None:
        self._access, self._dialect, self._tile_rows, self._plan = access, dialect, tile_rows, plan
        self._block, self._lane = place.block, lane
        # The search only moves forward, a lane per sequence: the first of those sequences, and the length before it.
        self._cursor, self._before, self._done = Cell("cursor", 0), Cell("before", 0), Cell("done", 0)

    def find(self, found: Found) -> Expr:
        """The block's next item. Returns whether its stripe goes on after it."""
        dialect, plan, batch, cursor = self._dialect, self._plan, self._access.queries.batch, self._cursor
        stripe = quotient(self._block, plan.crew.value)
        member = let("member", self._block - stripe * plan.crew.value)
        origin = let("origin", stripe * plan.length.value)
        position = let("position", origin + self._done.value)
        with repeat_while(all_of(negate(found.exists.value), cursor.value < batch, stripe < plan.crews.value)):
            index = let("index", cursor.value + self._lane)
            sequence = Sequence.read(self._access, self._tile_rows, let("index", minimum(index, batch - 1)))
            length = let("length", select(all_of(index < batch, sequence.tiles > 0), sequence.tile_keys + plan.gap, 0))
            through = let("through", self._before.value + dialect.lane_prefix(length, self._lane))
            after = dialect.from_lane(through, dialect.lanes - 1)
            found.exists.value = position < after
            with when(negate(found.exists.value)):
                cursor.value, self._before.value = cursor.value + dialect.lanes, after
            with when(found.exists.value):
                owner = dialect.first_lane(position < through)
                start, end = (dialect.from_lane(x, owner) for x in (through - length, through))
                first, last = (let("stripe", divide(x, plan.length.value)) for x in (start, end - 1))
                found.sequence.value, found.number.value = cursor.value + owner, member
                # Two slots a stripe leave room for the partitions of every tile.
                found.divide(stripe - first, last - first + 1, 2 * (member * plan.crews.value + first) + 1)
                self._done.value = minimum(end - origin, plan.length.value)
                here, there = (maximum(x - start - plan.gap, 0) for x in (position, origin + self._done.value))
                found.cut(here, there, end - start - plan.gap)
        return self._done.value < plan.length.value
