"""What a model changes from call to call needs no new plan."""

import numpy as np
import pytest

import attn_tune as at

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def planning(monkeypatch):
    """A dispatcher, and a list that grows whenever it takes the long way."""
    calls, plans = at.Dispatcher(), []
    plan = calls._plan
    monkeypatch.setattr(calls, "_plan", lambda *x: plans.append(x) or plan(*x))
    return calls, plans


def assert_same_as_the_long_way(calls, *tensors, **options):
    arrays = {name: x.numpy() if torch.is_tensor(x) else x for name, x in options.items()}
    expected = at.Dispatcher().attention(*(x.numpy() for x in tensors), **arrays)
    assert np.array_equal(calls.attention(*tensors, **options), expected)


def test_a_cache_may_grow_past_its_hint_with_tensors_as_options(monkeypatch):
    calls, plans = planning(monkeypatch)
    for kv_len in range(32, 40):
        options = {"kv_starts": torch.randint(9, (2,)), "kv_ends": None, "sinks": torch.randn(4), "max_kv_len": 32}
        assert_same_as_the_long_way(calls, torch.randn(2, 1, 4, 16), *torch.randn(2, 2, kv_len, 2, 16), **options)
    assert len(plans) == 1


def test_options_are_told_apart_by_name_and_masks_by_type(monkeypatch):
    (calls, plans), tensors = planning(monkeypatch), torch.randn(3, 2, 9, 4, 16)
    lengths, bias = torch.tensor([3, 5]), torch.randn(9, 9)
    for options in [{"kv_starts": lengths}, {"kv_ends": lengths}, {"mask": bias}, {"mask": bias > 0}] * 2:
        assert_same_as_the_long_way(calls, *tensors, **options)
    assert len(plans) == 4


def test_a_bad_option_after_a_good_one_is_named():
    calls, (q, k, v) = at.Dispatcher(), torch.randn(3, 2, 9, 4, 16)
    calls.attention(q, k, v, kv_starts=torch.tensor([3, 5]), max_kv_len=8)
    with pytest.raises(at.InputError, match=r"kv_starts is int64 of shape \[3\]"):
        calls.attention(q, k, v, kv_starts=torch.tensor([3, 5, 1]), max_kv_len=8)
    with pytest.raises(at.InputError, match=r"v is float32 of shape \[2, 8"):
        calls.attention(q, k, v[:, 1:], kv_starts=torch.tensor([3, 5]), max_kv_len=8)
