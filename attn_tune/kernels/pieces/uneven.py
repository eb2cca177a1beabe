"""Finds an item of a call whose sequences differ, by prefix sums with a lane for each sequence.

When there are more tiles than blocks, order matters. Heavy items, of many rows and many keys, are bound by arithmetic
and light ones by memory, so the two kinds are dealt in turn and run side by side. The longest go first, and light ones
even out the end.
"""

from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    all_of,
    any_of,
    cast,
    divide,
    let,
    minimum,
    negate,
    repeat_while,
    select,
    stride_loop,
    when,
)
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.division import Division, Found, Sequence, Survey

MANY_ROWS = 64
RANK_KEYS = (2048, 512)  # an item of many rows has the first rank whose keys it reaches
LIGHT = len(RANK_KEYS)  # the rank of all other items
SPREAD = 0.75  # of the call's items, among which the heavy ones are dealt


class _Cursor:
    """A place in the list of all items by rank and sequence. It only moves forward."""

    def __init__(self, rank: Expr) -> None:
        self.rank, self.sequence = Cell("rank", rank), Cell("cursor", 0)
        self.items, self.slots = Cell("items_before", 0), Cell("slots_before", 0)

    def swap(self, other: "_Cursor") -> None:
        for mine, its in zip(vars(self).values(), vars(other).values(), strict=True):
            mine.value, its.value = let("its", its.value), let("mine", mine.value)


class Uneven:
    def __init__(
        self,
        access: Access,
        dialect: Dialect,
        tile_rows: int,
        survey: Survey,
        division: Division,
        lane: Expr,
        blocks: Expr,
    ) -> None:
        self._access, self._dialect, self._tile_rows, self._division = access, dialect, tile_rows, division
        self._lane, self._blocks = lane, blocks
        self._cursor = _Cursor(select(survey.broken, LIGHT + 1, LIGHT))
        many = any_of(survey.tiles > blocks, division.overflows)
        # A CPU keeps the batch's order, which its second pass repeats.
        self._sorts = not (access.spec.decode or dialect.is_host) and let(
            "sorts", all_of(many, negate(any_of(division.even, division.striped, survey.broken)))
        )
        if self._sorts is not False:
            self._other, self._heavy, self._share = _Cursor(0), Cell("heavy", 0), Cell("share", 0, "int64")
            with when(self._sorts):
                self._count()

    def _read(self, first: Expr) -> tuple[Expr, Expr, Expr]:
        """The rank, items and partitions of this lane's sequence."""
        spec, batch, index = self._access.spec, self._access.queries.batch, let("index", first + self._lane)
        sequence = Sequence.read(self._access, self._tile_rows, let("index", minimum(index, batch - 1)))
        partitions = self._division.partitions(sequence)
        items = let("items", select(index < batch, sequence.tiles * self._access.dealt_heads * partitions, 0))
        by_keys = sum(cast(sequence.tile_keys < keys * partitions, "int32") for keys in RANK_KEYS)
        many_rows = all_of(self._sorts, sequence.queries.length >= -(-MANY_ROWS // spec.group))
        return let("rank", select(many_rows, by_keys, LIGHT)), items, partitions

    def _count(self) -> None:
        """Puts the cursor at the first light item, and sets the share of turns that the others get."""
        dialect, cursor, light = self._dialect, self._cursor, Cell("light", 0)
        with stride_loop("first", 0, self._access.queries.batch, dialect.lanes) as first:
            rank, items, partitions = self._read(first)
            light.value += dialect.lane_sum(select(rank == LIGHT, items, 0))
            cursor.items.value += dialect.lane_sum(select(rank < LIGHT, items, 0))
            cursor.slots.value += dialect.lane_sum(select(all_of(rank < LIGHT, partitions > 1), items, 0))
        heavy = self._heavy.value = cursor.items.value
        share = cast(heavy, "float32") / (SPREAD * cast(heavy + light.value, "float32"))
        share = select(cursor.slots.value > 0, 1.0, minimum(share, 1.0))  # partitions merge fast if they start together
        self._share.value = cast(share * 2.0**32, "int64")

    def _position(self, item: Expr) -> Expr:
        """Of a dealt item in the list. Takes up the cursor of its kind."""
        if self._sorts is False:
            return item
        due = [cast(x, "int64") * self._share.value + (2**32 - 1) >> 32 for x in (item, item + 1)]
        before, through = (let("dealt", minimum(cast(x, "int32"), self._heavy.value)) for x in due)
        with when(all_of(self._sorts, (through > before) != (self._cursor.rank.value < LIGHT))):
            self._cursor.swap(self._other)
        return let("position", select(through > before, before, self._heavy.value + item - before))

    def find(self, item: Expr, found: Found, more: Cell) -> None:
        """Also sets `more`: whether there may be more items than blocks."""
        dialect, lane, batch, cursor = self._dialect, self._lane, self._access.queries.batch, self._cursor
        position = self._position(item)
        with repeat_while(all_of(negate(found.exists.value), cursor.rank.value <= LIGHT, batch > 0)):
            rank, items, partitions = self._read(cursor.sequence.value)
            items = let("items", select(self._sorts is False or rank == cursor.rank.value, items, 0))
            slots = let("slots", select(partitions > 1, items, 0))
            items_through = let("items_through", cursor.items.value + dialect.lane_prefix(items, lane))
            items_after = dialect.from_lane(items_through, dialect.lanes - 1)
            more.value = any_of(self._sorts, batch > dialect.lanes, items_after > self._blocks)
            found.exists.value = position < items_after
            with when(negate(found.exists.value)):
                ends = let("ends", cursor.sequence.value + dialect.lanes >= batch)
                cursor.sequence.value = select(ends, 0, cursor.sequence.value + dialect.lanes)
                cursor.rank.value += cast(ends, "int32")
                cursor.items.value = items_after
                cursor.slots.value += dialect.lane_sum(slots)
            with when(found.exists.value):
                owner = dialect.first_lane(position < items_through)
                number = let("number", position - dialect.from_lane(items_through - items, owner))
                count = dialect.from_lane(partitions, owner)
                tile = found.number.value = let("tile", divide(number, count))
                found.sequence.value = cursor.sequence.value + owner
                earlier = cursor.slots.value + dialect.lane_sum(select(lane < owner, slots, 0))
                found.divide(number - tile * count, count, earlier + tile * count)
                found.cut_equally()
        found.items.value = cursor.items.value
