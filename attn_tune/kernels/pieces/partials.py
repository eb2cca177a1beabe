"""The scratch through which the partitions of a tile pass their states to a later launch."""

from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import Expr, let
from attn_tune.kernels.family import slot_floats
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.output import store_or_send
from attn_tune.kernels.pieces.softmax import State
from attn_tune.kernels.pieces.tile import Tile


class Partials:
    """A slot holds the sums of each row, then a top and a total for each run of columns that one thread merges."""

    def __init__(self, tile: Tile, dialect: Dialect) -> None:
        self._tile, self._dialect = tile, dialect

    @property
    def _scratch(self) -> Memory:
        assert self._tile.access.split is not None
        return self._tile.access.split.partials

    def _offsets(self, partition: Expr, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Of the sums and of their weights."""
        access = self._tile.access
        assert access.split is not None
        rows, width = access.split.slot_rows, access.spec.v_dim
        slot = let("slot", (self._tile.partition.first_slot + partition) * slot_floats(rows, width))
        element = let("element", row * width + column)
        return slot + element, slot + rows * width + (element >> 1)

    def store(self, row: Expr, column: Expr, state: State) -> None:
        store_or_send(self._tile, self._dialect, row, column, state, self._send)

    def _send(self, row: Expr, column: Expr, state: State) -> None:
        sums, weights = self._offsets(self._tile.partition.number, row, column)
        self._dialect.store_floats(self._scratch, sums, state.sums, aligned=True)
        self._dialect.store_floats(self._scratch, weights, [state.top, state.total], aligned=True)

    def load(self, partition: Expr, row: Expr, column: Expr) -> State:
        scratch, dialect = self._scratch, self._dialect
        sums, weights = self._offsets(partition, row, column)
        (top,), (total,) = dialect.unzip(dialect.load_floats(scratch, weights, 2))
        return State(top, total, dialect.load_floats(scratch, sums, dialect.columns))
