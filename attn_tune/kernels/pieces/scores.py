"""From a dot product to a score: scale, softcap, ALiBi and masks. Scores are in base 2, ready for exp2."""

import math
from dataclasses import dataclass

from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    absolute,
    all_of,
    any_of,
    cast,
    let,
    maximum,
    negate,
    select,
    spread,
    when,
)
from attn_tune.kernels.pieces.span import Span, span_of
from attn_tune.kernels.pieces.tile import Row, Tile

LOG2_E = math.log2(math.e)
LOWEST_BIAS = -3e38


@dataclass(frozen=True)
class ScoredRow:
    """What scoring needs to know of a row, read once."""

    row: Row
    span: Span
    slope: Expr


class Scorer:
    def __init__(self, tile: Tile, dialect: Dialect) -> None:
        self._tile, self._access, self._dialect = tile, tile.access, dialect
        scale = tile.access.scale * tile.access.k_scale.at(tile.sequence, tile.kv_head)
        self._factor = let("factor", scale * LOG2_E if tile.access.softcap is None else scale / tile.access.softcap)

    @property
    def factor(self) -> Expr | None:
        """What turns a product into a score, if nothing but masks without values does more to it."""
        spec = self._access.spec
        return None if spec.softcap or spec.alibi or spec.mask not in (None, "bool") else self._factor

    def row(self, index: Expr) -> ScoredRow:
        row, slopes = self._tile.row(index), self._access.alibi_slopes
        position = let("position", row.position)
        slope = slopes and let("slope", slopes.at(self._dialect, row.head) * LOG2_E)
        return ScoredRow(row, span_of(self._access, self._tile.keys, position, position), slope)

    def score(self, product: Expr, row: ScoredRow, key: Expr, offset: Expr = 0) -> Expr:
        """For the key at `key + offset`. With the run-time part apart, neighbouring keys share one conversion."""
        score = product * self._factor
        if self._access.softcap is not None:
            score = self._tanh(let("capped", score)) * (self._access.softcap * LOG2_E)
        if row.slope is not None:
            score = score - row.slope * absolute(cast(row.row.position - key, "float32") - cast(offset, "float32"))
        return score

    def _tanh(self, x: Expr) -> Expr:
        """The hardware's tanh has 11 bits, too few once a cap of 50 multiplies it."""
        result = 1.0 - 2.0 / (1.0 + self._dialect.exp2(x * (2 * LOG2_E)))
        if self._access.spec.dtype != "float32":
            return result
        square = let("square", x * x)  # near 0 the difference above cancels, which float32 results would show
        return select(square < 1 / 16, x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))), result)

    def needs_mask(self, seen_by_all: Span, key: Expr, count: int) -> Expr:
        """Whether `masked` could change any score of these keys. Away from the edges kernels skip it."""
        mask = self._access.mask
        under_mask = mask is not None and (mask.lens is None or key + count > self._tile.first_masked_key)
        return any_of(under_mask, negate(seen_by_all.has(key, count)))

    def masks_together(self, row: ScoredRow, key: Expr, count: int) -> Expr:
        """Whether `masked` can take a vector of `count` scores from `key` on, with one load from the mask."""
        mask = self._access.mask
        if mask is None or mask.sees:
            return False
        covered = mask.lens is None or key >= self._tile.first_masked_key
        return all_of(mask.values.strides[-1] == 1, covered, row.span.has(key, count))

    def masked(self, score: Expr, row: ScoredRow, key: Expr, in_span: Expr = None, count: int = 1) -> Expr:
        tile, mask, visible = self._tile, self._access.mask, row.span.has(key) if in_span is None else in_span
        if mask is None:
            return select(visible, score, -INFINITY)
        index: tuple[Expr, ...]
        if mask.lens is None:
            covered, index = True, (tile.sequence, row.row.head, row.row.token, tile.keys.start + key)
        else:
            covered, index = key >= tile.first_masked_key, (row.row.index[0], key - tile.first_masked_key)
        bias = Cell("bias", spread(select(visible, 0.0, -INFINITY), count))
        with when(all_of(visible, covered)):
            if mask.sees:
                own_key = row.row.position - tile.first_masked_key
                bias.value = select(mask.sees(tile.sequence, own_key, index[-1]), 0.0, -INFINITY)
            elif mask.values.dtype == "bool":
                bias.value = select(mask.values.load(mask.values.offset(*index), count) != 0, 0.0, -INFINITY)
            else:  # a type's lowest number, the usual stand-in for -inf, must not overflow into the real thing
                (value,) = self._dialect.load_floats(mask.values, mask.values.offset(*index), count)
                bias.value = select(
                    value == -INFINITY, value, select(value < 0.0, maximum(value * LOG2_E, LOWEST_BIAS), value * LOG2_E)
                )
        return select(bias.value == -INFINITY, -INFINITY, score + bias.value)
