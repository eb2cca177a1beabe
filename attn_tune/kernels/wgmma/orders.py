"""Work orders: the warp that has the schedule tells the block's other warps each tile, through shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from dataclasses import fields as fields_of

from attn_tune.kernels.dialects.cuda import CudaDialect, sync_warp
from attn_tune.kernels.emit import Cell, Expr, cast, is_constant, let, repeat_while, when
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.queries import Extent
from attn_tune.kernels.pieces.tile import Partition, Tile
from attn_tune.kernels.wgmma.rings import Cursor, Ring
from attn_tune.kernels.wgmma.rules import WgmmaTiling

# The words of an order, after the two that are the mailbox of its merge.
EXISTS, MOST_ALONE, BAD, FIELDS = 2, 3, 4, 5
PARTITION_FIELDS = len(fields_of(Partition))


@dataclass(frozen=True)
class Order:
    tile: Tile
    own: Tile  # this block's part of it
    words: Memory

    def _word(self, index: int) -> Expr:
        return self.words.load(self.words.base + index)

    @property
    def most_alone(self) -> Expr:
        return self._word(MOST_ALONE)

    @property
    def bad(self) -> Expr:
        """Final once the tile's last keys have arrived."""
        return self._word(BAD) != 0

    def mark_bad(self) -> None:
        self.words.store(self.words.base + BAD, 1)


def _fields(tile: Tile) -> list[Expr]:
    """The keys' start comes last, since it may be several values."""
    place, start = (tile.sequence, tile.kv_head, tile.first_row, *vars(tile.partition).values()), tile.keys.start
    return [*place, *tile.queries[:2], tile.keys.length, tile.keys.first, *(start if type(start) is tuple else [start])]


class Orders:
    def __init__(
        self, ring: Ring, access: Access, dialect: CudaDialect, tiling: WgmmaTiling, rank: Expr, lane: Expr
    ) -> None:
        self._ring, self._access, self._dialect, self._tiling = ring, access, dialect, tiling
        self._rank, self._lane = rank, lane
        self._template: list[Expr] = []  # fields that are known while generating are not passed

    def _words(self, cursor: Cursor) -> Memory:
        return replace(self._ring.shared.viewed_as("int32"), base=let("order", cursor.offset >> 2))

    def _write(self, cursor: Cursor, values: dict[int, Expr]) -> Memory:
        cursor.wait()
        words = self._words(cursor)
        with when(self._lane == 0):
            for index, value in values.items():
                words.store(words.base + index, cast(value, "int32"))
        cursor.pass_on(self._lane == 0)
        return words

    def _order(self, tile: Tile, words: Memory) -> Order:
        return Order(tile, tile.part(self._rank, self._tiling.cluster, self._tiling.tile_rows), words)

    def give(self, cursor: Cursor, tile: Tile, most_alone: Expr) -> Order:
        self._template = _fields(tile)
        fields = {FIELDS + i: x for i, x in enumerate(self._template) if not (x is None or is_constant(x))}
        return self._order(tile, self._write(cursor, {EXISTS: 1, MOST_ALONE: most_alone, BAD: tile.bad} | fields))

    def end(self, cursor: Cursor) -> None:
        self._write(cursor, {EXISTS: 0})

    @contextmanager
    def taken(self) -> Iterator[Order]:
        """A loop over the block's tiles. To be emitted after `give`."""
        cursor, going = Cursor(self._ring, fills=False), Cell("going", True)
        with repeat_while(going.value):
            cursor.wait()
            words = self._words(cursor)

            def read(index: int) -> Expr:
                """The shuffle shows the compiler that the whole warp has one value."""
                return self._dialect.from_lane(let("field", words.load(words.base + index)), 0)

            going.value = read(EXISTS) != 0
            with when(going.value):
                fields = [x if x is None or is_constant(x) else read(FIELDS + i) for i, x in enumerate(self._template)]
                sequence, kv_head, first_row, *rest = fields
                partition, (q_start, q_len, k_len, k_first, *k_start) = rest[:PARTITION_FIELDS], rest[PARTITION_FIELDS:]
                keys = Extent(tuple(k_start) if len(k_start) > 1 else k_start[0], k_len, first=k_first)
                extents = Extent(q_start, q_len), keys
                rows = first_row, self._tiling.item_rows
                yield self._order(Tile(self._access, sequence, extents, kv_head, *rows, Partition(*partition)), words)
                sync_warp()
                cursor.pass_on(self._lane == 0)
