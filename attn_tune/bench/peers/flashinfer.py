"""FlashInfer's batch wrappers, each planned once for the workload's exact lengths."""

from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

import flashinfer
import numpy as np
import torch

from attn_tune.bench.peers.contract import Backend, Call, Inputs, is_plain, page_lists
from attn_tune.bench.peers.pytorch import keeping_outputs, use_stream
from attn_tune.problem.inputs import FP8_SCALES, indptr
from attn_tune.problem.workload import Workload

_WORKSPACE_BYTES = 512 << 20  # Holds the partial outputs of split sequences; a plan that needs more raises.
_CUDA_CORE_GROUPS = (1, 2, 3, 4, 6, 8, 16)
_USUAL_WIDTHS = ((64, 64), (128, 128), (256, 256))  # Of keys and of values.
_FA3_WIDTHS = (*_USUAL_WIDTHS, (192, 128))
_MLA_WIDTHS = (576, 512)

# A planned wrapper's launch: `run(q, k, v, out)` returns the output, with q and out as `[all tokens, heads, dim]`.
_Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
_Plan = Callable[[Workload, Inputs], _Run]


def backends(workload: Workload, target: str, stream: int) -> dict[str, Backend]:
    """The back ends that support the workload on this GPU. FlashInfer compiles each on its first use."""
    if target != "cuda" or not _has_options_of(workload) or not use_stream(stream):
        return {}
    hopper = torch.cuda.get_device_capability()[0] == 9
    plans = _mla_plans(workload, hopper) if workload.spec.v_in_k else _plans(workload, hopper)
    return {f"flashinfer-{name}": _Planned(workload, plan) for name, plan in plans.items()}


def _has_options_of(workload: Workload) -> bool:
    spec, rope = workload.spec, workload.rope
    # FlashInfer's window has no right edge, so it matches ours only under a causal mask.
    if spec.dtype == "float32" or (workload.window is not None and not spec.causal):
        return False
    # Its kernels know only Llama's first RoPE: the halves of a whole head, at frequencies that follow from a base.
    if rope and (rope.frequencies or rope.factor != 1 or rope.interleaved or spec.rotary_dim != spec.head_dim):
        return False
    return is_plain(workload, but_for=("fp8", "softcap", "rotary_dim", "v_in_k"))


def _plans(workload: Workload, hopper: bool) -> dict[str, _Plan]:
    """FA3 and the persistent kernel would ignore RoPE, and FA3 reads an FP8 cache only with FP8 queries."""
    spec = workload.spec
    widths = spec.head_dim, spec.v_dim
    plans: dict[str, _Plan] = {"fa2": partial(_plan_prefill, "fa2")}
    if hopper and widths in _FA3_WIDTHS and not (workload.rope or spec.fp8):
        plans["fa3"] = partial(_plan_prefill, "fa3")
    if spec.paged and widths in _USUAL_WIDTHS:
        if (workload.q_lens == 1).all() and spec.group in _CUDA_CORE_GROUPS:
            plans["cuda-core"] = _plan_decode
        if not (workload.window or workload.rope):
            plans["persistent"] = _plan_persistent
        if _can_cascade(workload):
            plans["cascade"] = _plan_cascade
    return plans


def _can_cascade(workload: Workload) -> bool:
    """Each level counts positions from its own first key, only the last is masked, and none takes a cache's scales."""
    if not workload.shared_prefix or workload.window or workload.rope or workload.spec.fp8:
        return False
    return bool((workload.kv_lens - workload.shared_prefix >= workload.q_lens).all())


def _mla_plans(workload: Workload, hopper: bool) -> dict[str, _Plan]:
    spec = workload.spec
    deepseek = spec.paged and spec.kv_heads == 1 and (spec.head_dim, spec.v_dim) == _MLA_WIDTHS
    if not deepseek or workload.window or not is_plain(workload, but_for=("v_in_k",)):
        return {}
    return {f"mla-{backend}": partial(_plan_mla, backend) for backend in (("fa2", "fa3") if hopper else ("fa2",))}


class _Planned:
    """A back end that plans on the first copy of the inputs and reuses the plan for the others."""

    def __init__(self, workload: Workload, plan: _Plan) -> None:
        self._workload = workload
        self._plan = plan
        self._run: _Run | None = None

    def __call__(self, inputs: Inputs) -> Call:
        spec = self._workload.spec
        run = self._run = self._run or self._plan(self._workload, inputs)
        q, k = (torch.from_dlpack(inputs[name]) for name in "qk")
        v = k[..., : spec.v_dim] if spec.v_in_k else torch.from_dlpack(inputs["v"])
        if spec.layout == "dense":
            q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        # Zeroed, or memory recycled from another back end's right answer could pass the check.
        out = q.new_zeros(*q.shape[:2], spec.v_dim)
        return keeping_outputs(lambda: [run(q, k, v, out)], itemgetter(0))


def _plan_prefill(backend: str, workload: Workload, inputs: Inputs) -> _Run:
    """The tensor-core kernels, which also serve decode."""
    spec, scales = workload.spec, _cache_scales(workload)
    q_indptr = torch.from_numpy(indptr(workload.q_lens))
    options = _options(workload) | _position_options(workload)
    options |= {"head_dim_qk": spec.head_dim, "head_dim_vo": spec.v_dim, "causal": _needs_causal_mask(workload)}
    if not spec.paged:
        ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(), "NHD", backend=backend)
        ragged.plan(q_indptr, torch.from_numpy(indptr(workload.kv_lens)), **options)
        return lambda q, k, v, out: ragged.run(q, k, v, out=out, **scales)
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), spec.kv_layout, backend=backend)
    paged.plan(q_indptr, *_page_lists(workload, inputs), page_size=spec.page_size, **options)
    return lambda q, k, v, out: paged.run(q, (k, v), out=out, **scales)


def _plan_decode(workload: Workload, inputs: Inputs) -> _Run:
    """The decode kernel that runs on CUDA cores."""
    spec, scales = workload.spec, _cache_scales(workload)
    # Naming a back end stops the wrapper from choosing cuDNN.
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), spec.kv_layout, use_tensor_cores=False, backend="fa2"
    )
    wrapper.plan(
        *_page_lists(workload, inputs),
        head_dim=spec.head_dim,
        page_size=spec.page_size,
        **_options(workload),
        **_position_options(workload),
    )
    return lambda q, k, v, out: wrapper.run(q, (k, v), out=out, **scales)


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
    # This wrapper's plan only chooses the kernel with a cap; the cap's value comes with each run.
    values = _cache_scales(workload) | {"logits_soft_cap": workload.softcap or 0.0}
    return lambda q, k, v, out: wrapper.run(q, (k, v), out=out, lse=lse, **values)[0]


def _plan_cascade(workload: Workload, inputs: Inputs) -> _Run:
    """All queries as one sequence over the shared pages, each sequence over its own, and a merge."""
    spec, prefix = workload.spec, workload.shared_prefix
    page_table, shared_pages = torch.from_dlpack(inputs["page_table"]), prefix // spec.page_size
    shared = _uploaded_lists(page_table[:1, :shared_pages], np.array([prefix]), spec.page_size)
    own = _uploaded_lists(page_table[:, shared_pages:], workload.kv_lens - prefix, spec.page_size)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace(), spec.kv_layout)
    wrapper.plan(
        [torch.from_numpy(indptr(q_lens)) for q_lens in (workload.q_lens.sum(keepdims=True), workload.q_lens)],
        *zip(shared, own, strict=True),
        head_dim=spec.head_dim,
        page_size=spec.page_size,
        causal=_needs_causal_mask(workload),
        **_options(workload),
    )
    return lambda q, k, v, _: wrapper.run(q, (k, v))  # It takes no `out`.


def _plan_mla(backend: str, workload: Workload, inputs: Inputs) -> _Run:
    """The kernels that read a latent cache once, as both keys and values."""
    spec, options = workload.spec, _options(workload)
    page_indptr, pages, _ = _page_lists(workload, inputs)
    q_indptr, kv_lens = (
        torch.from_numpy(array).to(pages.device, torch.int32) for array in (indptr(workload.q_lens), workload.kv_lens)
    )
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(_workspace(), backend=backend)
    wrapper.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(q_indptr, page_indptr, pages, kv_lens),
        num_heads=spec.q_heads,
        head_dim_ckv=spec.v_dim,
        head_dim_kpe=spec.head_dim - spec.v_dim,
        page_size=spec.page_size,
        causal=_needs_causal_mask(workload),
        **{name: options[name] for name in ("sm_scale", "q_data_type", "kv_data_type")},
    )
    return lambda q, k, v, out: wrapper.run(query=q, kv_cache=k.flatten(1, 2), out=out)


def _options(workload: Workload) -> dict[str, Any]:
    """The arguments that the wrappers' `plan` methods name alike."""
    spec = workload.spec
    return {
        "num_qo_heads": spec.q_heads,
        "num_kv_heads": spec.kv_heads,
        "sm_scale": workload.score_scale,
        "logits_soft_cap": workload.softcap,
        "q_data_type": getattr(torch, spec.dtype),
        "kv_data_type": getattr(torch, spec.kv_dtype),
    }


def _position_options(workload: Workload) -> dict[str, Any]:
    window = {"window_left": -1 if workload.window is None else workload.window - 1}
    rope = {"pos_encoding_mode": "ROPE_LLAMA", "rope_theta": workload.rope.base} if workload.rope else {}
    return {**window, **rope}


def _cache_scales(workload: Workload) -> dict[str, float]:
    """All wrappers but the persistent one apply `v_scale` in a launch of its own, which is timed with them."""
    return FP8_SCALES if workload.spec.fp8 else {}


def _needs_causal_mask(workload: Workload) -> bool:
    return workload.spec.causal and (workload.window is not None or bool((workload.q_lens > 1).any()))


def _page_lists(workload: Workload, inputs: Inputs) -> list[torch.Tensor]:
    return _uploaded_lists(torch.from_dlpack(inputs["page_table"]), workload.kv_lens, workload.spec.page_size)


def _uploaded_lists(page_table: torch.Tensor, kv_lens: np.ndarray, page_size: int) -> list[torch.Tensor]:
    lists = page_lists(page_table.cpu().numpy(), kv_lens, page_size)
    return [torch.from_numpy(array).to(page_table.device) for array in lists]


@cache
def _workspace() -> torch.Tensor:
    """One for all wrappers: they run on one stream, and keep nothing in it between calls."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
