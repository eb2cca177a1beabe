"""Random lengths for the kinds of call that a server makes."""

from typing import Any

import numpy as np

KINDS = ("decode", "skewed", "verify", "prefill", "decode", "chunk", "skewed", "ragged", "decode", "mixed")


def random_batch(rng: np.random.Generator, number: int, most_keys: int) -> dict[str, Any]:
    """The `name` and the `batch` of a workload. The kinds take turns, by `number`."""

    def between(low: float, high: float) -> int:
        return max(int(np.exp(rng.uniform(np.log(low), np.log(high)))), 2)

    kind = KINDS[number % len(KINDS)]
    keys, batch, chunk = (
        between(most_keys / 128, most_keys),
        between(2, 128),
        between(most_keys / 4096, most_keys / 128),
    )
    uneven = (keys * rng.dirichlet(np.full(batch, 0.7))).astype(int) + 17
    lengths = {
        "decode": [(1, keys // batch + 17)] * (batch - 1),
        "skewed": [(1, int(length)) for length in uneven],
        "verify": [(between(2, 9), keys // (batch // 4 + 1) + 17)] * (batch // 4 + 1),
        "prefill": [(4 * chunk, 4 * chunk)],
        "ragged": [(length, length) for length in (between(2, 2 * chunk) for _ in range(batch // 8 + 2))],
        "chunk": [(chunk, chunk + keys // 8)],
        "mixed": [(chunk, chunk + keys // 16), *((1, int(length)) for length in uneven)],
    }[kind]
    name = f"{kind}/{len(lengths)}x{sum(q for q, _ in lengths)}on{sum(kv for _, kv in lengths)}"
    return {"name": name, "batch": [{"q_len": q_len, "kv_len": kv_len} for q_len, kv_len in lengths]}
