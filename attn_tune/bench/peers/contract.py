"""What the benchmark asks of a peer, and the CSR form in which peers take a batch.

An adapter's `backends(workload, target, stream)` returns a `Backend` by name. Each is given many copies of the inputs
that share lengths and page table, so it plans once. Unused cache slots must hold zeros. A back end that cannot serve
the workload may raise at any point.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attn_tune.problem.inputs import indptr
from attn_tune.problem.workload import Workload

Inputs = Mapping[str, Any]
_OPTIONS = ("fp8", "sink_tokens", "sinks", "softcap", "alibi", "mask", "rotary_dim", "v_in_k")


@dataclass(frozen=True)
class Call:
    """A peer's kernel, bound to one copy of the inputs."""

    run: Callable[[], object]
    """Launches the peer. On CUDA it is captured in a graph, so it neither synchronizes nor reads on the host."""

    result: Callable[[], Any]
    """After `run`: a contiguous DLPack tensor `[all query tokens, q_heads, v_dim]` in the spec's dtype."""


Backend = Callable[[Inputs], Call]
"""Prepares one copy of the inputs. Not timed: planning and changes of layout belong here."""


def is_plain(workload: Workload, but_for: Collection[str] = ()) -> bool:
    """Whether an adapter can express the workload: no empty rows, and no option but causal, window and scale.

    `but_for` names the further options of the spec that the adapter knows.
    """
    spec, q_lens, kv_lens = workload.spec, workload.q_lens, workload.kv_lens
    options = (getattr(spec, name) for name in _OPTIONS if name not in but_for)
    padded = spec.layout == "dense" and kv_lens.min() != kv_lens.max()
    empty = min(q_lens.min(), kv_lens.min()) == 0 or (spec.causal and (q_lens > kv_lens).any())
    return spec.page_list == "table" and not (any(options) or padded or empty)


def page_lists(
    page_table: NDArray[np.integer], kv_lens: NDArray[np.integer], page_size: int
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """A page table as CSR: the offsets, the pages in use, and the keys on each sequence's last page."""
    page_counts = -(-kv_lens // page_size)
    in_use = np.arange(page_table.shape[1]) < page_counts[:, None]
    last_page_lens = kv_lens - (page_counts - 1) * page_size
    return indptr(page_counts), page_table[in_use].astype(np.int32), last_page_lens.astype(np.int32)
