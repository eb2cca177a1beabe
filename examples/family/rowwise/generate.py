"""The family's generator. attn-tune's pieces bring every layout, mask and option; the loops are its own."""

import operator

from attn_tune.kernels.cpu.vectors import across_lanes
from attn_tune.kernels.dialects.dialect import Dialect, Launch, Place
from attn_tune.kernels.emit import INFINITY, Cell, Expr, Local, any_of, let, loop, spread, stride_loop, when
from attn_tune.kernels.family import Tiling
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.output import fill_padding, poisoned, store_row
from attn_tune.kernels.pieces.rope import TileRows
from attn_tune.kernels.pieces.schedule import Schedule, Strides, block_count
from attn_tune.kernels.pieces.scores import Scorer
from attn_tune.kernels.pieces.softmax import State, base_of, raise_top
from attn_tune.kernels.pieces.tile import Tile


def generate(access: Access, tiling: Tiling, dialect: Dialect) -> list[Launch]:
    def attend(place: Place) -> None:
        schedule = Schedule(access, tiling, dialect, place)
        with schedule.tiles(Strides(place)) as tile, loop("row", tile.rows) as row:
            _attend_row(tile, dialect, row)
        fill_padding(access, dialect, place, schedule.broken)

    return [Launch(block_count(access, tiling), 1, attend)]


def _attend_row(tile: Tile, dialect: Dialect, row: Expr) -> None:
    spec, width, reader, scorer = tile.access.spec, dialect.columns, TileRows(tile, dialect), Scorer(tile, dialect)
    scored, sums = scorer.row(row), Local("sums", spec.v_dim, fill=0.0)
    top, total, bad = Cell("top", -INFINITY), Cell("total", 0.0), Cell("bad", tile.bad)
    steps, first, end = tile.steps(1)
    with stride_loop("step", first, end, 1) as step, when(scored.span.has(key := steps.first_key(step))):
        ((_, k, v),), bad_page = tile.locate_run(key, 1)
        bad.value, product = any_of(bad.value, bad_page), Cell("product", 0.0)
        with stride_loop("column", 0, spec.head_dim, width) as column:
            for x, y in zip(reader.query(scored.row, column, width), reader.key(key, k, column, width), strict=True):
                product.value += across_lanes(operator.add, x * y)
        score = let("score", scorer.masked(scorer.score(product.value, scored, key), scored, key))
        top.value, factor = raise_top(dialect, top.value, score)
        weight = let("weight", dialect.exp2(score - base_of(top.value)))
        total.value = total.value * factor + weight
        with stride_loop("column", 0, spec.v_dim, width) as column:
            (value,) = reader.value(v, column, width)
            sums[column] = sums.vector(column, width) * spread(factor, width) + value * spread(weight, width)
    with stride_loop("column", 0, spec.v_dim, width) as column:
        state = State(top.value, poisoned(tile.access, total.value, bad.value), [sums.vector(column, width)])
        store_row(tile, dialect, row, column, state)
