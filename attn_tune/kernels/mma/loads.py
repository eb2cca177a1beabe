"""Asynchronous copies of keys and values into shared memory.

A warp copies four rows at a time. An unwanted key is filled with zeros and never read: masking its score would not be
enough, since 0 x NaN is NaN.
"""

from functools import partial

from attn_tune.kernels.emit import Cell, Expr, all_of, any_of, divide, let, negate
from attn_tune.kernels.mma.layout import Seat
from attn_tune.kernels.pieces.copies import LINE_CHUNKS, ROWS_AT_ONCE, copy_row, key_policy
from attn_tune.kernels.pieces.tile import Tile


class KeyLoader:
    """Each warp of a team copies a run of consecutive rows, so that it usually needs a single page."""

    def __init__(self, seat: Seat, tile: Tile) -> None:
        self._seat, self._tile = seat, tile
        self._warp_rows = max(seat.tiling.keys // seat.tiling.team_warps, ROWS_AT_ONCE)
        copying = seat.tiling.keys // self._warp_rows
        self.takes_part = copying == seat.tiling.team_warps or seat.team_warp < copying
        self._first_row = let("copy_row", seat.team_warp * self._warp_rows + divide(seat.lane, LINE_CHUNKS))
        run = tile.access.keys.run_length(self._warp_rows)
        self._rows_per_entry = run if run % ROWS_AT_ONCE == 0 else ROWS_AT_ONCE
        self._copy_row = partial(copy_row, seat.lane, policy=key_policy(tile))
        self.bad = Cell("bad", False)

    def look_up(self, first_key: Expr, wanted: Expr) -> list[list[Expr]]:
        """Starts loading the page-table entries that `copy` needs for this step."""
        keys = [first_key + self._first_row + row for row in range(0, self._warp_rows, self._rows_per_entry)]
        return [self._tile.look_up(key, all_of(wanted, key < self._tile.keys.length)) for key in keys]

    def copy(self, first_key: Expr, entries: list[list[Expr]], slot: Expr) -> None:
        seat, tile, tiling, spec = self._seat, self._tile, self._seat.tiling, self._seat.tiling.spec
        stage = seat.stage(slot)
        for number, entry in enumerate(entries):
            first_row = self._first_row + number * self._rows_per_entry
            k, v, bad = tile.locate(let("key", first_key + first_row), entry)
            for further in range(0, self._rows_per_entry, ROWS_AT_ONCE):
                row = first_row + further
                seen = let("seen", tile.span.has(first_key + row))
                self.bad.value = any_of(self.bad.value, all_of(seen, bad))
                k_row, v_row = (
                    start + tile.access.keys.further(memory, further)
                    for start, memory in ((k, tile.access.k), (v, tile.access.v))
                )
                wanted = all_of(seen, negate(bad))
                target = stage.k.lane_target(seat.shared_base, row, seat.lane)
                self._copy_row(tile.access.k, k_row, wanted, (spec.head_dim, tiling.score_dims), target)
                if not spec.v_in_k:  # columns past v_dim may hold anything: they are never stored
                    target = stage.v.lane_target(seat.shared_base, row, seat.lane)
                    self._copy_row(tile.access.v, v_row, wanted, (spec.v_dim, spec.v_dim), target)
