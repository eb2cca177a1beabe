"""A thread's work on one tile."""

import operator
from collections.abc import Iterator
from copy import copy
from dataclasses import replace

from attn_tune.kernels.cpu.addresses import Addresses, Step
from attn_tune.kernels.cpu.products import InPlace, Packed
from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.cpu.vectors import across_lanes, as_vector, vectors_of
from attn_tune.kernels.dialects.cpu import CpuDialect
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    Local,
    clamp,
    divide_up,
    let,
    loop,
    maximum,
    minimum,
    negate,
    ramp,
    select,
    spread,
    stride_loop,
    when,
)
from attn_tune.kernels.pieces.output import RowEnd, poisoned
from attn_tune.kernels.pieces.partials import Partials
from attn_tune.kernels.pieces.rope import TileRows
from attn_tune.kernels.pieces.scores import ScoredRow, Scorer
from attn_tune.kernels.pieces.softmax import State, base_of, outgrown, raise_top
from attn_tune.kernels.pieces.span import Span
from attn_tune.kernels.pieces.tile import Tile


def under_head(tile: Tile, head: Expr) -> Tile:
    """A tile under one of its joined KV heads, with slots of its own."""
    own, heads, partition = copy(tile), tile.access.joined_heads, tile.partition
    own.kv_head = let("kv_head", tile.kv_head * heads + head)
    own.partition = replace(partition, first_slot=partition.first_slot * heads + head * partition.count)
    return own


def heads_of(tile: Tile) -> Iterator[tuple[Expr, Tile]]:
    """For a Python `for`."""
    with loop("head", tile.access.joined_heads) as head:
        yield head, under_head(tile, head)


class Worker:
    def __init__(self, tiling: CpuTiling, dialect: CpuDialect, tile: Tile) -> None:
        self._tiling, self._dialect, self._tile = tiling, dialect, tile
        self._reader, self._addresses = TileRows(tile, dialect), Addresses(tiling, under_head(tile, 0))
        self._head_rows, lanes = tiling.row_blocks * tiling.block_rows, tiling.vector
        rows = tiling.tile_heads * self._head_rows
        self._queries, self._sums = Local("queries", (rows, tiling.k_columns)), Local("sums", (rows, tiling.v_columns))
        self._top, self._total = Local("top", rows), Local("total", (rows, lanes))  # totals stay spread over lanes
        self._scores = Local("scores", (tiling.block_rows, tiling.keys))
        self._blocks = 1 if tiling.row_blocks == 1 else let("row_blocks", divide_up(tile.rows, tiling.block_rows))
        for head, own in heads_of(tile):
            with loop("row", self._blocks * tiling.block_rows) as row:
                query, held = own.row(row), let("held", head * self._head_rows + row)
                for column, count in vectors_of(tiling.spec.head_dim, lanes):
                    self._queries[held, column] = as_vector(self._reader.query(query, column, count), lanes)
                self._top[held], self._total[held, 0] = -INFINITY, spread(0.0, lanes)
                for column, _ in vectors_of(tiling.v_columns, lanes):
                    self._sums[held, column] = spread(0.0, lanes)

    def add_keys(self) -> None:
        """All of the tile's partition. Its heads take turns on each step."""
        addresses, (steps, first, end) = self._addresses, self._tile.steps(self._tiling.keys)
        with when(first < end), stride_loop("step", first - 1, end, 1) as step:
            addresses.find(step + 1, steps.first_key(minimum(step + 1, end - 1)))
            with when(step >= first):
                for head, own in heads_of(self._tile):
                    self._add_step(own, head * self._head_rows, addresses.step(step, steps.first_key(step), head))

    def _reach(self, span: Span, first_key: Expr) -> Expr:
        """How many of a step's keys to take, in whole panels, so that no visible one is left out."""
        end, panel = span.end if span.sink_end is None else maximum(span.end, span.sink_end), self._tiling.key_panel
        return let("reach", divide_up(clamp(end - first_key, 1, self._tiling.keys), panel) * panel)

    def _add_step(self, tile: Tile, first_held: Expr, step: Step) -> None:
        tiling, rows, first_key = self._tiling, self._tiling.block_rows, step.first_key
        scorer, given = Scorer(tile, self._dialect), (tiling, self._reader, step)
        products = Packed(*given, self._reach(tile.span, first_key)) if tiling.packed else InPlace(*given)
        with loop("block", self._blocks) as block:
            first_row = let("first_row", block * rows)
            seen, held = tile.seen_by_any(first_row, rows), let("held", first_held + first_row)
            with when(seen.meets(first_key, tiling.keys)):
                count = self._reach(seen, first_key)
                with stride_loop("first", 0, count, tiling.key_panel) as first:
                    products.score(self._scores, self._queries, held, first)
                self._weigh(scorer, first_row, held, first_key, count, tile.seen_by_all(first_row, rows))
                products.accumulate(self._sums, self._scores, held, count)

    def _weigh(self, scorer: Scorer, first_row: Expr, held: Expr, first_key: Expr, count: Expr, clear: Span) -> None:
        """Turns a block's products into softmax weights. All of its rows see the span that is `clear`."""
        scores, lanes, rows = self._scores, self._tiling.vector, range(self._tiling.block_rows)
        scored = [scorer.row(first_row + row) for row in rows]
        with stride_loop("start", 0, count, lanes) as start:
            for row in rows:
                product = scores.vector((row, start), lanes)
                scores[row, start] = scorer.score(product, scored[row], first_key, ramp(start, lanes))
        with when(scorer.needs_mask(clear, first_key, self._tiling.keys)), loop("row", len(rows)) as row:
            self._mask(scorer, row, scorer.row(first_row + row), first_key, count)
        best = [Cell("best", spread(-INFINITY, lanes)) for _ in rows]
        with stride_loop("start", 0, count, lanes) as start:
            for row in rows:
                best[row].value = maximum(best[row].value, scores.vector((row, start), lanes))
        for row in rows:
            self._follow(held + row, across_lanes(maximum, best[row].value))
        bases = [base_of(self._top[held + row]) for row in rows]
        totals = [Cell("total", spread(0.0, lanes)) for _ in rows]
        with stride_loop("start", 0, count, lanes) as start:
            for row in rows:
                weights = let("weights", self._dialect.exp2(scores.vector((row, start), lanes) - bases[row]))
                scores[row, start], totals[row].value = weights, totals[row].value + weights
        for row in rows:
            self._total[held + row, 0] = self._total.vector((held + row, 0), lanes) + totals[row].value

    def _mask(self, scorer: Scorer, row: Expr, scored: ScoredRow, first_key: Expr, count: Expr) -> None:
        scores, lanes, span = self._scores, self._tiling.vector, scored.span
        opens_clear = self._tile.access.mask is None and (span.first is None or span.first <= first_key)
        first = let("first", select(opens_clear, maximum(span.end - first_key, 0) & -lanes, 0))
        with stride_loop("start", first, count, lanes) as start:
            key, vector = let("key", first_key + start), scores.vector((row, start), lanes)
            if self._tile.access.mask is None:
                scores[row, start] = scorer.masked(vector, scored, let("keys", ramp(key, lanes)))
                return
            together = let("together", scorer.masks_together(scored, key, lanes))
            if together is not False:
                with when(together):
                    scores[row, start] = scorer.masked(vector, scored, key, count=lanes)
            with when(negate(together)), loop("lane", lanes) as lane:
                scores[row, start + lane] = scorer.masked(scores[row, start + lane], scored, key + lane)

    def _follow(self, held: Expr, best: Expr) -> None:
        """Moves a row's reference score, if its best one has left that behind."""
        lanes = self._tiling.vector
        with when(outgrown(self._top[held], best)):
            self._top[held], factor = raise_top(self._dialect, self._top[held], best)
            self._total[held, 0] = self._total.vector((held, 0), lanes) * factor
            for column, _ in vectors_of(self._tiling.v_columns, lanes):
                self._sums[held, column] = self._sums.vector((held, column), lanes) * factor

    def store(self) -> None:
        dialect, width = self._dialect, self._tiling.spec.v_dim
        for head, tile in heads_of(self._tile):
            with loop("row", tile.rows) as row:
                held = let("held", head * self._head_rows + row)
                total = across_lanes(operator.add, self._total.vector((held, 0), self._tiling.vector))
                top, total = self._top[held], poisoned(tile.access, total, self._addresses.bad.value)
                with when(tile.partition.count == 1):
                    end = RowEnd.of(tile, dialect, row, top, total)
                    for column, count in vectors_of(width, dialect.columns):
                        end.store(column, [self._sums.vector((held, column), count)])
                with when(tile.partition.count > 1):
                    for column, count in vectors_of(width, dialect.columns):
                        sums = [self._sums.vector((held, column), count)]
                        Partials(tile, dialect).store(row, column, State(top, total, sums))
