"""Judges a result against the float64 reference.

A sequence's output may be off by twice what a plain implementation in the same type is, plus its largest output times
the larger of the type's roundoff and 2^-15. Large calls are compared on sampled rows; every row must be finite.
"""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from attn_tune.errors import WrongResultError
from attn_tune.problem.call import Call
from attn_tune.problem.dtypes import roundoff
from attn_tune.problem.reference import Rounding, attend, exact, rounding_to

LEAST_TOLERANCE = 2.0**-15
ROTATION_ERROR = 2.0**-18  # relative, of RoPE in float32
# Past these the checker samples: keys over all (sequence, KV head) pairs, and scores in one pair.
KEY_BUDGET, SCORE_BUDGET = 2**15, 2**20
FEWEST_TOKENS = 8


class _Solution(NamedTuple):
    """The right answer for some rows of one sequence and KV head, and how far off a plain implementation is."""

    rows: np.ndarray
    heads: slice
    out: np.ndarray
    lse: np.ndarray
    plain_out_error: float
    plain_lse_error: float


class _Bounds:
    """Of some rows and heads of one result. In float32, since a search compares with them in every trial."""

    def __init__(self, sequence: int, solution: _Solution, expected: np.ndarray, limit: float | np.ndarray) -> None:
        self._sequence, self._rows, self._heads = sequence, solution.rows, solution.heads
        self._low, self._high = (expected - limit).astype(np.float32), (expected + limit).astype(np.float32)

    def check(self, name: str, result: np.ndarray) -> None:
        got = result[self._rows, self._heads].astype(np.float32, copy=False)
        if ((got >= self._low) & (got <= self._high)).all():
            return
        at = np.unravel_index(_error(got, got.clip(self._low, self._high)).argmax(), got.shape)
        index = [int(i) for i in (self._rows[at[0]], self._heads.start + at[1], *at[2:])]
        low, high = float(self._low[at]), float(self._high[at])
        raise WrongResultError(
            f"{name}{index} of sequence {self._sequence} is {got[at]:.6g}; "
            f"the reference is {(low + high) / 2:.6g}, give or take {0 if low == high else (high - low) / 2:.2g}"
        )


class Checker:
    """Computes the reference once, and then judges any number of results."""

    def __init__(self, call: Call) -> None:
        rng, floor = np.random.default_rng(0), max(roundoff(call.q.dtype), LEAST_TOLERANCE)
        self._rows, self._used_tokens = call.q.shape[:2], call.q_starts[-1]
        self._bounds: list[tuple[_Bounds, _Bounds]] = []  # of out and of lse
        for sequence, pairs in groupby(sorted(_sample_pairs(call, rng)), lambda pair: pair[0]):
            own = [_solve(call, *pair, rng) for pair in pairs]
            out_limit = 2 * max(x.plain_out_error for x in own) + floor * max(np.abs(x.out).max() for x in own)
            lse_limit = 2 * max(x.plain_lse_error for x in own)
            for x in own:
                lse_floor = LEAST_TOLERANCE * np.abs(np.nan_to_num(x.lse, neginf=0)).clip(min=1)
                bounds = _Bounds(sequence, x, x.out, out_limit), _Bounds(sequence, x, x.lse, lse_limit + lse_floor)
                self._bounds.append(bounds)

    def check(self, out: np.ndarray, lse: np.ndarray | None = None) -> None:
        """Raises WrongResultError, naming the worst element."""
        tokens, heads = self._rows
        out = out.reshape(tokens, heads, out.shape[-1])
        if not _all_finite(out):
            row, head, column = np.argwhere(~np.isfinite(out.astype(np.float32)))[0]
            raise WrongResultError(f"out[{row}, {head}, {column}] is {out[row, head, column]}: not written, or NaN")
        if lse is not None and np.isnan(lse).any():
            raise WrongResultError(f"lse{np.argwhere(np.isnan(lse))[0].tolist()} is NaN or was not written")
        if exact(out[self._used_tokens :]).any():
            raise WrongResultError("a padding row of out is not zero")
        for of_out, of_lse in self._bounds:
            of_out.check("out", out)
            if lse is not None:
                of_lse.check("lse", lse.reshape(tokens, heads))


def _solve(call: Call, sequence: int, kv_head: int, rng: np.random.Generator) -> _Solution:
    tokens = _sample_tokens(call, sequence, rng)
    out, lse = attend(call, sequence, kv_head, tokens)
    outs, lses = zip(*(attend(call, sequence, kv_head, tokens, rounded) for rounded in _roundings(call)), strict=True)
    errors = max(_error(x, out).max() for x in outs), max(_error(x, lse).max() for x in lses)
    return _Solution(call.q_starts[sequence] + tokens, call.query_heads(kv_head), out, lse, *errors)


def _roundings(call: Call) -> list[Rounding]:
    """A rotated value that is all but midway between two 16-bit numbers may rightly become either."""
    rounded = rounding_to(call.q.dtype)
    if not call.options.get("rope") or call.q.dtype == np.float32:
        return [rounded]
    return [lambda x: rounded(exact(x) * (1 - ROTATION_ERROR)), lambda x: rounded(exact(x) * (1 + ROTATION_ERROR))]


def _error(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Absolute error, where equal infinities count as right."""
    with np.errstate(invalid="ignore"):
        return np.where(exact(got) == expected, 0, np.abs(exact(got) - expected))


def _all_finite(values: np.ndarray) -> bool:
    """Compares bit patterns, since NumPy's isfinite is slow on 16-bit floats and a search calls this every trial."""
    positive, negative = np.array([np.inf, -np.inf], values.dtype)[:, None]
    signed, unsigned = f"i{values.itemsize}", f"u{values.itemsize}"
    return bool(
        values.view(signed).max(initial=0) < positive.view(signed)[0]
        and values.view(unsigned).max(initial=0) < negative.view(unsigned)[0]
    )


def _sample_pairs(call: Call, rng: np.random.Generator) -> set[tuple[int, int]]:
    """(sequence, KV head) pairs: the corners of the batch and its extremes, then others while the budget lasts."""
    live = np.flatnonzero(np.diff(call.q_starts))
    if not len(live):
        return set()
    lengths, heads = call.kv_lens[live], call.kv_heads
    pairs = {(int(live[0]), 0), (int(live[-1]), heads - 1)}
    pairs |= {(int(live[lengths.argmax()]), heads - 1), (int(live[lengths.argmin()]), 0)}
    others = rng.permutation(len(live) * heads)
    affordable = np.cumsum(lengths[others // heads] + 16) <= KEY_BUDGET
    return pairs | {(int(live[pair // heads]), int(pair % heads)) for pair in others[affordable]}


def _sample_tokens(call: Call, sequence: int, rng: np.random.Generator) -> np.ndarray:
    q_len = int(call.q_starts[sequence + 1] - call.q_starts[sequence])
    group = call.q.shape[1] // call.kv_heads
    count = max(SCORE_BUDGET // (group * max(int(call.kv_lens[sequence]), 1)), FEWEST_TOKENS)
    if count >= q_len:
        return np.arange(q_len)
    tile_edges = rng.integers(0, q_len, count // 4) // 16 * 16
    tokens = np.concatenate([[0, q_len - 1], tile_edges, tile_edges - 1, rng.integers(0, q_len, count // 2)])
    return np.unique(tokens.clip(0))
