"""The scratch through which the partitions of a tile pass their states."""

from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import Expr, let, when
from attn_tune.kernels.family import slot_floats
from attn_tune.kernels.pieces.output import store_row
from attn_tune.kernels.pieces.softmax import State
from attn_tune.kernels.pieces.tile import Tile


class Partials:
    """A slot holds the sums of each row, then a top and a total for each run of columns that one thread merges."""

    def __init__(self, tile: Tile, dialect: Dialect) -> None:
        self._tile, self._dialect = tile, dialect

    def offsets(self, partition: Expr, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Of the sums and of their weights."""
        access = self._tile.access
        assert access.split is not None
        rows, width = access.split.slot_rows, access.spec.v_dim
        slot = let("slot", (self._tile.partition.first_slot + partition) * slot_floats(rows, width))
        element = let("element", row * width + column)
        return slot + element, slot + rows * width + (element >> 1)

    def publish(self, row: Expr, column: Expr, state: State, starts_run: Expr = True) -> None:
        split = self._tile.access.split
        assert split is not None
        sums, weights = self.offsets(self._tile.partition.number, row, column)
        self._dialect.publish(split.partials, sums, state.sums)
        with when(starts_run):
            self._dialect.publish(split.partials, weights, [state.top, state.total])

    def store(self, row: Expr, column: Expr, state: State) -> None:
        """To the output when the tile is whole, else to this partition's slot."""
        with when(self._tile.partition.count == 1):
            store_row(self._tile, self._dialect, row, column, state)
        if self._tile.access.split:
            with when(self._tile.partition.count > 1):
                self.publish(row, column, state)

    def load(self, partition: Expr, row: Expr, column: Expr) -> State:
        """In a later launch than the one that stored it."""
        split, dialect = self._tile.access.split, self._dialect
        assert split is not None
        sums, weights = self.offsets(partition, row, column)
        (top,), (total,) = dialect.unzip(dialect.load_floats(split.partials, weights, 2))
        return State(top, total, dialect.load_floats(split.partials, sums, dialect.columns))
