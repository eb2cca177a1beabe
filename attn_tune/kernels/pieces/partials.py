"""The scratch through which the partitions of a tile pass their states."""

from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import INFINITY, Expr, let, minimum, select, when
from attn_tune.kernels.family import slot_floats
from attn_tune.kernels.pieces.output import store_row
from attn_tune.kernels.pieces.softmax import State
from attn_tune.kernels.pieces.tile import Tile


class Partials:
    """A slot holds the sums of each row, then the top and total of each row."""

    def __init__(self, tile: Tile, dialect: Dialect) -> None:
        self._tile, self._dialect = tile, dialect

    def _offsets(self, partition: Expr, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        access = self._tile.access
        assert access.split is not None
        rows, width = access.split.slot_rows, access.spec.v_dim
        slot = let("slot", (self._tile.partition.first_slot + partition) * slot_floats(rows, width))
        return slot + row * width + column, slot + rows * width + 2 * row

    def store(self, row: Expr, column: Expr, state: State) -> None:
        """To the output when the tile is whole, else to this partition's slot."""
        tile, dialect = self._tile, self._dialect
        with when(tile.partition.count == 1):
            store_row(tile, dialect, row, column, state)
        if split := tile.access.split:
            with when(tile.partition.count > 1):
                sums, weights = self._offsets(tile.partition.number, row, column)
                dialect.store_floats(split.partials, sums, state.sums, aligned=True)
                with when(column == 0):
                    dialect.store_floats(split.partials, weights, [state.top, state.total], aligned=True)

    def load(self, partition: Expr, row: Expr, column: Expr) -> State:
        """A partition past the last has no weight."""
        split, dialect, count = self._tile.access.split, self._dialect, self._tile.partition.count
        assert split is not None
        sums, weights = self._offsets(minimum(partition, count - 1), row, column)
        (top,), (total,) = dialect.unzip(dialect.load_floats(split.partials, weights, 2, aligned=True))
        top = let("top", select(partition < count, top, -INFINITY))
        return State(top, total, dialect.load_floats(split.partials, sums, dialect.columns, aligned=True))
