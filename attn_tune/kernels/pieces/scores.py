"""From a dot product to a score: scale, softcap, ALiBi and masks. Scores are in base 2, ready for exp2."""

import math
from dataclasses import dataclass

from attn_tune.kernels.dialects.arithmetic import polynomial
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    absolute,
    all_of,
    any_of,
    cast,
    clamp,
    let,
    maximum,
    negate,
    select,
    tree,
    when,
)
from attn_tune.kernels.pieces.span import Span, span_of
from attn_tune.kernels.pieces.tile import Row, Tile

LOG2_E = math.log2(math.e)
LOWEST_BIAS = -2e38
TANH = (0.99999287, -0.33297384, 0.13033478, -0.04476498, 0.00901041)  # tanh(x) / x in x^2, within 8e-6 up to 1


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

    def score(self, product: Expr, row: ScoredRow, key: Expr, offset: Expr = 0, below_cap: bool = False) -> Expr:
        """For the key at `key + offset`. With the run-time part apart, neighbouring keys share one conversion."""
        score = product * self._factor
        if self._access.softcap is not None:
            x, cap = let("capped", score), self._access.softcap * LOG2_E
            score = x * polynomial(let("square", x * x), [cap * c for c in TANH]) if below_cap else self._tanh(x) * cap
        if row.slope is not None:
            score = score - row.slope * absolute(cast(row.row.position - key, "float32") - cast(offset, "float32"))
        return score

    def are_below_cap(self, products: list[Expr]) -> Expr:
        """Whether `score` may take a polynomial, which leaves the exponent unit to the softmax."""
        return tree(maximum, [absolute(product) for product in products]) * absolute(self._factor) <= 1.0

    def _tanh(self, x: Expr) -> Expr:
        """The hardware's tanh has 11 bits, too few once a cap of 50 multiplies it."""
        result = 1.0 - 2.0 / (1.0 + self._dialect.exp2(x * (2 * LOG2_E)))
        if self._access.spec.dtype != "float32":
            return result
        square = let("square", x * x)  # near 0 the difference above cancels, which float32 results would show
        return select(square < 1 / 16, x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))), result)

    def _first_masked_key(self) -> Expr:
        return 0 if self._access.mask is None or self._access.mask.lens is None else self._tile.first_masked_key

    def _is_covered(self, key: Expr) -> Expr:
        mask = self._access.mask
        return mask is not None and (mask.lens is None or key >= self._tile.first_masked_key)

    def meets_mask(self, key: Expr, count: int) -> Expr:
        """Whether the mask covers any of these keys."""
        return all_of(self._is_covered(key + (count - 1)), self._first_masked_key() < self._tile.keys.length)

    def needs_mask(self, seen_by_all: Span, key: Expr, count: int) -> Expr:
        """Whether `masked` could change any score of these keys. Away from the edges kernels skip it."""
        return any_of(self.meets_mask(key, count), negate(seen_by_all.has(key, count)))

    def has_run(self, key: Expr, count: int) -> Expr:
        """Whether a row of the mask has values for all these keys, side by side."""
        mask = self._access.mask
        if mask is None or mask.sees:
            return False
        return all_of(mask.values.strides[-1] == 1, self._is_covered(key), key + count <= self._tile.keys.length)

    def masks_together(self, row: ScoredRow, key: Expr, count: int) -> Expr:
        """Whether `masked` can take a vector of `count` scores from `key` on, with one load from the mask."""
        return all_of(self.has_run(key, count), row.span.has(key, count))

    def masked(self, score: Expr, row: ScoredRow, key: Expr, count: int = 1) -> Expr:
        visible = row.span.has(key)
        if self._access.mask is None:
            return select(visible, score, -INFINITY)
        result = Cell("masked", select(visible, score, -INFINITY))
        with when(all_of(visible, self._is_covered(key))):
            result.value = self._under_mask(score, row, key, count=count)
        return result.value

    def masked_in_run(self, score: Expr, row: ScoredRow, key: Expr, offset: int) -> Expr:
        """By the mask alone, for a key of a run that `has_run`. The offset becomes a constant of the load."""
        return self._under_mask(score, row, key, offset)

    def masked_anywhere(self, score: Expr, row: ScoredRow, key: Expr) -> Expr:
        """By the mask alone, given `meets_mask`. With no branch, the loads of many scores are in flight at once."""
        nearest = self._nearest_covered(key)
        return select(self._is_covered(key), let("masked", self._under_mask(score, row, nearest)), score)

    def _nearest_covered(self, key: Expr) -> Expr:
        return let("nearest", clamp(key, self._first_masked_key(), self._tile.keys.length - 1))

    def nearest_mask_offset(self, row: ScoredRow, key: Expr) -> Expr:
        """Given `meets_mask`."""
        return self._mask_offset(row, self._nearest_covered(key))

    def _mask_offset(self, row: ScoredRow, key: Expr) -> Expr:
        tile, mask = self._tile, self._access.mask
        assert mask is not None
        dense = tile.sequence, row.row.head, row.row.token, tile.keys.start + key
        index = dense if mask.lens is None else (row.row.index[0], key - self._first_masked_key())
        return let("mask_offset", mask.values.offset(*index))

    def _under_mask(self, score: Expr, row: ScoredRow, key: Expr, further: int = 0, count: int = 1) -> Expr:
        tile, mask, first = self._tile, self._access.mask, self._first_masked_key()
        assert mask is not None
        if mask.sees:
            return select(mask.sees(tile.sequence, row.row.position - first, key - first), score, -INFINITY)
        offset = self._mask_offset(row, key) + further
        if mask.values.dtype == "bool":
            return select(mask.values.load(offset, count) != 0, score, -INFINITY)
        (value,) = self._dialect.load_floats(mask.values, offset, count)
        # A type's lowest number, the usual stand-in for -inf, must not overflow into the real thing.
        bias = select(value < LOWEST_BIAS, LOWEST_BIAS, value) * LOG2_E
        return select(value == -INFINITY, -INFINITY, score + bias)
