"""Judges a result against the float64 reference.

A sequence's output may be off by twice what a plain implementation in the same type is, plus its largest output times
the larger of the type's roundoff and 2^-15. Large calls are compared on sampled rows; every row must be finite.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from attn_tune.errors import WrongResultError
from attn_tune.problem.call import Call
from attn_tune.problem.dtypes import roundoff
from attn_tune.problem.reference import attend, exact, rounding_to

LEAST_TOLERANCE = 2.0**-15
# Past these the checker samples: keys over all (sequence, KV head) pairs, and scores in one pair.
KEY_BUDGET, SCORE_BUDGET = 2**15, 2**20
FEWEST_TOKENS = 8


@dataclass(frozen=True)
class Block:
    """The right answer for some rows of one sequence and KV head."""

    sequence: int
    rows: np.ndarray
    heads: slice
    out: np.ndarray
    lse: np.ndarray
    plain_out_error: float
    plain_lse_error: float


class Checker:
    """Computes the reference once, and then judges any number of results."""

    def __init__(self, call: Call) -> None:
        rng = np.random.default_rng(0)
        self._rows, self._dtype, self._used_tokens = call.q.shape[:2], call.q.dtype, call.q_starts[-1]
        self._blocks = [self._solve(call, *pair, rng) for pair in sorted(_sample_pairs(call, rng))]

    @staticmethod
    def _solve(call: Call, sequence: int, kv_head: int, rng: np.random.Generator) -> Block:
        tokens = _sample_tokens(call, sequence, rng)
        out, lse = attend(call, sequence, kv_head, tokens)
        plain_out, plain_lse = attend(call, sequence, kv_head, tokens, rounding_to(call.q.dtype))
        errors = (_error(plain_out, out).max(), _error(plain_lse, lse).max())
        return Block(sequence, call.q_starts[sequence] + tokens, call.query_heads(kv_head), out, lse, *errors)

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
        floor = max(roundoff(self._dtype), LEAST_TOLERANCE)
        for _, same_sequence in groupby(self._blocks, lambda block: block.sequence):
            blocks = list(same_sequence)
            out_limit = 2 * max(b.plain_out_error for b in blocks) + floor * max(np.abs(b.out).max() for b in blocks)
            lse_limit = 2 * max(block.plain_lse_error for block in blocks)
            for block in blocks:
                _compare("out", block, out, block.out, out_limit)
                if lse is not None:
                    size = np.abs(np.nan_to_num(block.lse, neginf=0)).clip(min=1)
                    _compare("lse", block, lse.reshape(tokens, heads), block.lse, lse_limit + LEAST_TOLERANCE * size)


def _compare(name: str, block: Block, result: np.ndarray, expected: np.ndarray, limit: float | np.ndarray) -> None:
    got = result[block.rows, block.heads]
    limits = np.broadcast_to(limit, got.shape)
    excess = _error(got, expected) - limits
    if not (excess <= 0).all():
        at = np.unravel_index(excess.argmax(), excess.shape)
        index = [int(i) for i in (block.rows[at[0]], block.heads.start + at[1], *at[2:])]
        raise WrongResultError(
            f"{name}{index} of sequence {block.sequence} is {float(got[at]):.6g}; "
            f"the reference is {expected[at]:.6g}, give or take {limits[at]:.2g}"
        )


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
