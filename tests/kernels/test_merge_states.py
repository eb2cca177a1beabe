import numpy as np
import pytest
from places import on_each_target

from attn_tune.problem.dtypes import FLOATS, roundoff

pytestmark = on_each_target


def parts_of(count, rows, dim, dtype):
    """The first row sees no key in any part, and a third of the others none in some part."""
    rng = np.random.default_rng(0)
    outs = rng.standard_normal((count, *rows, dim)).astype(FLOATS[dtype])
    lses = (rng.normal(0, 2, (count, *rows)) + rng.choice([-200, 0, 200], rows)).astype(np.float32)
    lses[rng.random(lses.shape) < 0.3] = -np.inf
    lses.reshape(count, -1)[:, 0] = -np.inf
    outs[lses == -np.inf] = np.nan
    return outs, lses


def check(place, results, outs, lses):
    out, lse = map(place.target.download, results)
    expected_lse = np.logaddexp.reduce(lses.astype(np.float64), axis=0)
    weights = np.exp(lses - np.nan_to_num(expected_lse, neginf=0))
    expected = (weights[..., None] * np.nan_to_num(outs.astype(np.float64))).sum(axis=0)
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=roundoff(outs.dtype), atol=2**-14)
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "rows", "dim", "dtype"),
    [(1, (5,), 8, "float32"), (2, (33, 3), 128, "float16"), (5, (2, 7, 4), 72, "bfloat16")],
)
def test_listed_parts(place, count, rows, dim, dtype):
    outs, lses = parts_of(count, rows, dim, dtype)
    listed = ([place.target.upload(part) for part in parts] for parts in (outs, lses))
    check(place, place.dispatcher.merge_states(*listed), outs, lses)


@pytest.mark.parametrize(("count", "tokens"), [(1, 3), (40, 3), (2, 400)])
def test_stacked_parts(place, count, tokens):
    outs, lses = parts_of(count, (tokens, 3), 64, "float16")
    check(place, place.dispatcher.merge_states(place.target.upload(outs), place.target.upload(lses)), outs, lses)


def test_into_the_first_part(place):
    outs, lses = parts_of(2, (33, 3), 128, "float16")
    listed = [[place.target.upload(part) for part in parts] for parts in (outs, lses)]
    _, lse = place.dispatcher.merge_states(*listed, out=listed[0][0])
    check(place, (listed[0][0], lse), outs, lses)


def test_unaligned_and_strided_parts(place):
    wider, lses = parts_of(3, (9, 3), 65, "float16")
    by_head = np.ascontiguousarray(lses.swapaxes(1, 2))
    views = place.upload_views(wider, outs=wider[..., 1:]) | place.upload_views(by_head, lses=by_head.swapaxes(1, 2))
    check(place, place.dispatcher.merge_states(**views), wider[..., 1:], lses)
