"""The least that a workload can cost: the bytes it must move and the operations it must do."""

from typing import NamedTuple

import numpy as np

from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.workload import Workload


class Cost(NamedTuple):
    bytes: int
    operations: int


def cost_of(workload: Workload) -> Cost:
    """Queries, outputs and each visible key once; two matrix products over the visible scores."""
    spec, keys, scores = workload.spec, 0, 0
    for count, q_len, kv_len in workload.batch:
        if q_len == 0:
            continue
        positions, reach = np.arange(kv_len - q_len, kv_len), workload.window or q_len + kv_len
        first = (positions - reach + 1 - workload.sink_tokens).clip(0, kv_len)
        end = (positions + 1 if spec.causal else np.maximum(positions + reach, workload.sink_tokens)).clip(0, kv_len)
        scores += count * int((end - first).sum())
        keys += count * int(end[-1] - first[0])
    readers = sum(count for count, q_len, _ in workload.batch if q_len)
    keys -= 0 if workload.window else workload.shared_prefix * max(readers - 1, 0)
    widths = spec.head_dim + spec.v_dim
    cache_bytes = keys * spec.kv_heads * (spec.head_dim if spec.v_in_k else widths) * item_bytes(spec.kv_dtype)
    query_bytes = workload.shape.queries * spec.q_heads * widths * item_bytes(spec.dtype)
    return Cost(int(cache_bytes) + query_bytes, 2 * scores * spec.q_heads * widths)
