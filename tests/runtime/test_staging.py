"""`target=`. tests/targets runs it on the devices that it is for."""

import numpy as np
import pytest

import attn_tune as at

Q = np.random.default_rng(0).standard_normal((1, 3, 2, 8)).astype(np.float32)


def test_naming_the_tensors_own_target_changes_nothing():
    assert np.array_equal(at.attention(Q, Q, Q, target="cpu"), at.attention(Q, Q, Q))


def test_an_unknown_target_is_refused():
    with pytest.raises(at.InputError, match="did you mean 'cuda'"):
        at.attention(Q, Q, Q, target="cudda")


@pytest.mark.gpu
def test_host_arrays_run_on_a_gpu():
    np.testing.assert_allclose(at.attention(Q, Q, Q, target="cuda"), at.attention(Q, Q, Q), atol=1e-5)
