"""FlashInfer's batch wrappers, each planned once for the workload's exact lengths."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch

from attn_tune.bench.peers.contract import Backend, Call, Inputs, indptr, is_plain, page_lists
from attn_tune.bench.peers.pytorch import use_stream
from attn_tune.problem.workload import Workload

_WORKSPACE_BYTES = 512 << 20  # Holds the partial outputs of split sequences; a plan that needs more raises.
_CUDA_CORE_GROUPS = (1, 2, 3, 4, 6, 8, 16)

# A planned wrapper's launch: `run(q, k, v, out)`, with q and out as `[all tokens, heads, dim]`.
_Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], object]


def backends(workload: Workload, target: str, stream: int) -> dict[str, Backend]:
    """The back ends that support the workload on this GPU. FlashInfer compiles each on its first use."""
    spec = workload.spec
    # FlashInfer's window has no right edge, so it matches ours only under a causal mask.
    two_sided_window = workload.window is not None and not spec.causal
    if (
        target != "cuda"
        or spec.dtype == "float32"
        or two_sided_window
        or not is_plain(workload)
        or not use_stream(stream)
    ):
        return {}
    plans: dict[str, Callable[[Workload, Inputs], _Run]] = {"fa2": partial(_plan_prefill, "fa2")}
    if spec.head_dim == spec.v_dim and spec.head_dim in (64, 128, 256):
        if torch.cuda.get_device_capability()[0] == 9:
            plans["fa3"] = partial(_plan_prefill, "fa3")
        if spec.paged and (workload.q_lens == 1).all() and spec.group in _CUDA_CORE_GROUPS:
            plans["cuda-core"] = _plan_decode
        if spec.paged and workload.window is None:
            plans["persistent"] = _plan_persistent
    return {f"flashinfer-{name}": _Planned(workload, plan) for name, plan in plans.items()}


class _Planned:
    """A back end that plans on the first copy of the inputs and reuses the plan for the others."""

    def __init__(self, workload: Workload, plan: Callable[[Workload, Inputs], _Run]) -> None:
        self._workload = workload
        self._plan = plan
        self._run: _Run | None = None

    def __call__(self, inputs: Inputs) -> Call:
        if self._run is None:
            self._run = self._plan(self._workload, inputs)
        q, k, v = (torch.from_dlpack(inputs[name]) for name in "qkv")
        if self._workload.spec.layout == "dense":
            q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        # Zeroed, or memory recycled from another back end's right answer could pass the check.
        out = q.new_zeros(*q.shape[:2], v.shape[-1])
        return Call(partial(self._run, q, k, v, out), lambda: out)


def _plan_prefill(backend: str, workload: Workload, inputs: Inputs) -> _Run:
    """The tensor-core kernels, which also serve decode."""
    spec = workload.spec
    q_indptr = torch.from_numpy(indptr(workload.q_lens))
    options = _options(workload) | {
        "head_dim_qk": spec.head_dim,
        "head_dim_vo": spec.v_dim,
        "causal": _needs_causal_mask(workload),
        "window_left": _window_left(workload),
    }
    if not spec.paged:
        ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(), "NHD", backend=backend)
        ragged.plan(q_indptr, torch.from_numpy(indptr(workload.kv_lens)), **options)
        return lambda q, k, v, out: ragged.run(q, k, v, out=out)
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), spec.kv_layout, backend=backend)
    paged.plan(q_indptr, *_page_lists(workload, inputs), page_size=spec.page_size, **options)
    return lambda q, k, v, out: paged.run(q, (k, v), out=out)


def _plan_decode(workload: Workload, inputs: Inputs) -> _Run:
    """The decode kernel that runs on CUDA cores."""
    spec = workload.spec
    # Naming a back end stops the wrapper from choosing cuDNN.
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), spec.kv_layout, use_tensor_cores=False, backend="fa2"
    )
    wrapper.plan(
        *_page_lists(workload, inputs),
        head_dim=spec.head_dim,
        page_size=spec.page_size,
        window_left=_window_left(workload),
        **_options(workload),
    )
    return lambda q, k, v, out: wrapper.run(q, (k, v), out=out)


def _plan_persistent(workload: Workload, inputs: Inputs) -> _Run:
    """The persistent kernel that balances prefill and decode in one launch."""
    spec = workload.spec
    page_indptr, pages, _ = _page_lists(workload, inputs)
    wrapper = flashinfer.BatchAttention(spec.kv_layout)
    wrapper.plan(
        torch.from_numpy(indptr(workload.q_lens)),
        page_indptr,
        pages,
        torch.from_numpy(workload.kv_lens.astype(np.int32)),
        head_dim_qk=spec.head_dim,
        head_dim_vo=spec.v_dim,
        page_size=spec.page_size,
        causal=_needs_causal_mask(workload),
        **_options(workload),
    )
    lse = torch.empty(int(workload.q_lens.sum()), spec.q_heads, dtype=torch.float32, device=pages.device)
    return lambda q, k, v, out: wrapper.run(q, (k, v), out=out, lse=lse)


def _options(workload: Workload) -> dict[str, Any]:
    """The arguments that every wrapper's `plan` names alike."""
    spec = workload.spec
    dtype = getattr(torch, spec.dtype)
    return {
        "num_qo_heads": spec.q_heads,
        "num_kv_heads": spec.kv_heads,
        "sm_scale": workload.score_scale,
        "q_data_type": dtype,
        "kv_data_type": dtype,
    }


def _needs_causal_mask(workload: Workload) -> bool:
    return workload.spec.causal and (workload.window is not None or bool((workload.q_lens > 1).any()))


def _window_left(workload: Workload) -> int:
    return -1 if workload.window is None else workload.window - 1


def _page_lists(workload: Workload, inputs: Inputs) -> list[torch.Tensor]:
    page_table = torch.from_dlpack(inputs["page_table"])
    lists = page_lists(page_table.cpu().numpy(), workload.kv_lens, workload.spec.page_size)
    return [torch.from_numpy(array).to(page_table.device) for array in lists]


def _workspace() -> torch.Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
