"""Attention written plainly in NumPy. In float64 it is the reference; in the inputs' type it measures rounding."""

from collections.abc import Callable

import numpy as np

from attn_tune.problem.call import Call
from attn_tune.problem.rope import Rope

Rounding = Callable[[np.ndarray], np.ndarray]


def exact(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64, copy=False)


def rounding_to(dtype: np.dtype) -> Rounding:
    """Arithmetic in float32, with the operands of each matrix product rounded to `dtype`."""
    return lambda values: values.astype(dtype, copy=False).astype(np.float32, copy=False)


def rotate(values: np.ndarray, positions: np.ndarray, rope: Rope) -> np.ndarray:
    """RoPE in float64. `positions` broadcasts against `values` with one entry per pair on the last axis."""
    result = values.astype(np.float64)
    angles = positions * rope.table(values.shape[-1])
    pairs = angles.shape[-1]
    first = slice(0, 2 * pairs, 2) if rope.interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if rope.interleaved else slice(pairs, 2 * pairs)
    turned = (result[..., first] + 1j * result[..., second]) * np.exp(1j * angles) * rope.factor
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def attend(
    call: Call, sequence: int, kv_head: int, tokens: np.ndarray, rounded: Rounding = exact
) -> tuple[np.ndarray, np.ndarray]:
    """Output [tokens, group, dim] and log-sum-exp [tokens, group] for some queries of one sequence and KV head."""
    heads, keys = call.query_heads(kv_head), np.arange(call.kv_lens[sequence])
    rows, positions = call.q_starts[sequence] + tokens, call.positions(sequence, tokens)
    distance = (positions[:, None] - keys)[:, None, :]
    visible = _in_reach(call, distance, keys)
    used = visible.any(axis=(0, 1))  # the other keys' pages may be gone
    keys, distance, visible = keys[used], distance[..., used], visible[..., used]

    q, k = call.q[rows, heads], call.cached("k", sequence, kv_head, keys)
    if rope := call.options.get("rope"):
        offset = call.arrays["kv_offsets"][sequence] if "kv_offsets" in call.arrays else 0
        q_positions = call.arrays["q_positions"].ravel()[rows] if "q_positions" in call.arrays else offset + positions
        q, k = rotate(q, q_positions[:, None, None], rope), rotate(k, (offset + keys)[:, None], rope)
    scores = _product(rounded(q), rounded(k).T) * (call.scale * call.cache_scale("k", sequence, kv_head))
    if softcap := call.options.get("softcap"):
        scores = softcap * np.tanh(scores / softcap)
    if "alibi_slopes" in call.arrays:
        scores -= call.arrays["alibi_slopes"][heads, None].astype(scores.dtype) * np.abs(distance)
    if "mask" in call.arrays:
        scores += _bias(call, sequence, heads, tokens, keys)
    scores = np.where(visible, scores, -np.inf)

    sinks = call.arrays["sinks"][heads, None].astype(scores.dtype) if "sinks" in call.arrays else -np.inf
    top = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
    top[top == -np.inf] = 0
    weights = np.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - top)
    out = _product(rounded(weights), rounded(call.cached("v", sequence, kv_head, keys)))
    out *= call.cache_scale("v", sequence, kv_head)
    with np.errstate(divide="ignore"):
        return rounded(out / np.where(total == 0, 1, total)), (top + np.log(total))[..., 0]


def attend_all(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """The whole call in float64, in the shapes that the public calls return."""
    out = np.zeros((*call.q.shape[:2], call.arrays["v"].shape[-1]))
    lse = (
        np.full(call.q.shape[:2], -np.inf) if "sinks" not in call.arrays else out[..., 0] + exact(call.arrays["sinks"])
    )
    for sequence, (start, end) in enumerate(zip(call.q_starts, call.q_starts[1:], strict=False)):
        for kv_head in range(call.kv_heads):
            where = slice(start, end), call.query_heads(kv_head)
            out[where], lse[where] = attend(call, sequence, kv_head, np.arange(end - start))
    shape = call.arrays["q"].shape[:-1]
    return out.reshape(*shape, out.shape[-1]), lse.reshape(shape)


def _product(stacked: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`stacked @ matrix` as one product, which reads the matrix once."""
    tokens, group, inner = stacked.shape
    return (stacked.reshape(tokens * group, inner) @ matrix).reshape(tokens, group, matrix.shape[1])


def _in_reach(call: Call, distance: np.ndarray, keys: np.ndarray) -> np.ndarray:
    visible = distance >= 0 if call.options.get("causal") else np.ones(distance.shape, bool)
    if window := call.options.get("window"):
        visible &= (np.abs(distance) < window) | (keys < call.options.get("sink_tokens", 0))
    return visible


def _bias(call: Call, sequence: int, heads: slice, tokens: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The mask as a term of the scores, broadcastable to [tokens, group, keys]."""
    mask = call.arrays["mask"]

    def additive(values: np.ndarray) -> np.ndarray:
        return np.where(values, 0.0, -np.inf) if mask.dtype == bool else exact(values)

    if call.layout == "dense":
        batch, q_len, q_heads, _ = call.arrays["q"].shape
        own = np.broadcast_to(mask, (batch, q_heads, q_len, call.arrays["k"].shape[1]))[sequence, heads]
        return additive(own[:, tokens[:, None], call.kv_starts[sequence] + keys]).transpose(1, 0, 2)
    start, end = call.q_starts[sequence : sequence + 2]
    covered = call.arrays["mask_lens"][sequence] if "mask_lens" in call.arrays else end - start
    columns = keys - (call.kv_lens[sequence] - covered)
    bias = np.zeros((len(tokens), 1, len(keys)))
    bias[:, 0, columns >= 0] = additive(mask[start + tokens[:, None], columns[columns >= 0]])
    return bias
