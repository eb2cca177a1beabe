import itertools

import numpy as np
import pytest
from problem.shorthand import workload

from attn_tune.problem.cost import cost_of


def test_llama_decode():
    cost = cost_of(workload((1, 1, 8192), q_heads=32, kv_heads=8, head_dim=128))
    assert cost == (32 * 2**20 + 2 * 32 * 128 * 2, 4 * 32 * 128 * 8192)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("window", "sink_tokens"), [(None, 0), (1, 0), (5, 0), (5, 3), (100, 0)])
def test_counts_each_visible_score_and_key(causal, window, sink_tokens):
    for q_len, kv_len in itertools.product([0, 1, 4, 20], [0, 1, 4, 30]):
        keys = np.arange(kv_len)
        distance = np.arange(kv_len - q_len, kv_len)[:, None] - keys
        visible = ((distance >= 0) | (not causal)) & ((abs(distance) < (window or np.inf)) | (keys < sink_tokens))
        cost = cost_of(
            workload((3, q_len, kv_len), layout="ragged", causal=causal, window=window, sink_tokens=sink_tokens)
        )
        assert cost.operations == 3 * visible.sum() * 6 * 4 * 32, (q_len, kv_len)
        assert cost.bytes == 3 * (visible.any(axis=0).sum() * 2 + q_len * 6) * 64 * 2, (q_len, kv_len)


@pytest.mark.parametrize(
    ("options", "per_key", "per_query"),
    [
        ({"dtype": "float32"}, 64 * 4, 64 * 4),
        ({"kv_dtype": "float8_e4m3fn"}, 64, 64 * 2),
        ({"v_dim": 16}, 48 * 2, 48 * 2),
        ({"v_dim": 16, "v_in_k": True}, 32 * 2, 48 * 2),
    ],
)
def test_bytes_follow_types_and_widths(options, per_key, per_query):
    assert cost_of(workload((1, 1, 100), **options)).bytes == 100 * 2 * per_key + 6 * per_query
