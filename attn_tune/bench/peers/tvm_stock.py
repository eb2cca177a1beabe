"""The TIR kernels that TVM's paged KV cache uses out of the box."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import te
from tvm.relax.frontend.nn.llm import _decode_kernels, _prefill_kernels
from tvm.s_tir import dlight
from tvm.target import Target

from attn_tune.bench.peers.contract import Backend, Call, Inputs, indptr, is_plain, page_lists
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Workload

_NO_ROPE = (0, 1.0, 1.0)  # Mode, scale and base.
_ALIGNMENT_BYTES = 64
_DECODE_THREADS, _DECODE_VECTOR = 512, 4


def backends(workload: Workload, target: str, stream: int) -> dict[str, Backend]:
    """The stock kernel for the workload, if there is one. It runs on tvm-ffi's current stream."""
    spec = workload.spec
    # TVM's sliding window is a property of its cache, not the mask that `window` describes.
    if workload.window is not None or not is_plain(workload):
        return {}
    if not spec.paged:
        kind = "ragged"
    elif spec.head_dim != spec.v_dim:
        return {}
    elif (workload.q_lens != 1).any():
        kind = "prefill"
    elif target == "cuda" and _decode_drops_heads(spec):
        return {}
    else:
        kind = "decode"
    return {"tvm-stock": partial(_prepare, workload, kind, target)}


def _decode_drops_heads(spec: Spec) -> bool:
    """The GPU kernel halves a group of heads until it fits a block, and never computes what that leaves over."""
    block_heads = spec.group
    while block_heads > 1 and block_heads * (spec.head_dim // _DECODE_VECTOR) > _DECODE_THREADS:
        block_heads //= 2
    return spec.group % block_heads != 0


def _prepare(workload: Workload, kind: str, target: str, inputs: Inputs) -> Call:
    spec = workload.spec
    q, k, v = (_aligned(inputs[name]) for name in "qkv")
    upload = partial(tvm.runtime.tensor, device=q.device)
    tokens = int(workload.q_lens.sum())
    q_indptr = upload(indptr(workload.q_lens))
    q_positions = upload(np.zeros(tokens, np.int32))
    kv_offsets = upload(np.zeros(len(workload.kv_lens), np.int32))
    out = upload(np.zeros((tokens, spec.q_heads, spec.v_dim), spec.dtype))
    lse = tvm.runtime.empty((tokens, spec.q_heads), "float32", q.device)

    if kind == "ragged":
        if spec.layout == "dense":
            q, k, v = (x._create_view((x.shape[0] * x.shape[1], *x.shape[2:])) for x in (q, k, v))
        kv_indptr = upload(indptr(workload.kv_lens))
        arguments = [q, q_indptr, k, v, kv_indptr, q_positions, kv_offsets, out, lse, int(spec.causal)]
    else:
        pages = tvm.runtime.empty((k.shape[0], 2, spec.kv_heads, spec.page_size, spec.head_dim), spec.dtype, q.device)
        _compiled(spec, "interleave", target)(k, v, pages)
        page_table = _aligned(inputs["page_table"]).numpy()
        lists = map(upload, page_lists(page_table, workload.kv_lens, spec.page_size))
        shared = [pages, *lists, kv_offsets, q_positions, out, lse]
        arguments = [q, *shared] if kind == "decode" else [q, q_indptr, *shared, int(spec.causal)]
    return Call(partial(_compiled(spec, kind, target), *arguments, *_NO_ROPE, workload.score_scale), lambda: out)


def _aligned(array: Any) -> Any:
    """The kernels assume an alignment that memory from NumPy may lack."""
    tensor = tvm_ffi.from_dlpack(array)
    return tensor.copyto(tensor.device) if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor


@cache
def _compiled(spec: Spec, kind: str, target: str) -> Callable[..., object]:
    module = build(spec, kind, Target.from_device("cuda" if target == "cuda" else "cpu"))
    function: Callable[..., object] = module["main"]
    return function


def build(spec: Spec, kind: str, target: Target) -> Any:
    """Compiles the `decode`, paged `prefill`, `ragged` prefill or `interleave` kernel as a module's `main`."""
    on_gpu = target.kind.name != "llvm"
    function = _interleave(spec) if kind == "interleave" else _attention(spec, kind, target if on_gpu else None)
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    if on_gpu and kind == "interleave":
        with target:
            module = dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(module)
    return tvm.tirx.build(module, target)


def _attention(spec: Spec, kind: str, gpu: Target | None) -> Any:
    heads = spec.kv_heads, spec.q_heads
    if kind == "ragged":
        ragged: tuple[Any, ...] = (*heads, spec.head_dim, spec.v_dim, spec.dtype, {})
        if gpu is None:
            return _prefill_kernels._attention_prefill_ragged_cpu(*ragged)
        return _prefill_kernels._attention_prefill_ragged(*ragged, gpu)
    for_cpu, for_gpu = {
        "decode": (_decode_kernels._attention_decode_cpu, _decode_kernels._attention_decode),
        "prefill": (_prefill_kernels._attention_prefill_cpu, _prefill_kernels._attention_prefill),
    }[kind]
    generate = for_cpu if gpu is None else partial(for_gpu, target=gpu)
    return generate(*heads, spec.head_dim, spec.dtype, sliding_window=False, rope_scaling={}, page_size=spec.page_size)


def _interleave(spec: Spec) -> Any:
    """Copies K and V pages into TVM's `[pages, 2, kv_heads, page_size, dim]` without a trip through the host."""
    pages = tvm.tirx.Var("pages", "int64")

    def stored(page: Any, head: Any, row: Any, column: Any) -> tuple[Any, ...]:
        return (page, head, row, column) if spec.kv_layout == "HND" else (page, row, head, column)

    page_shape = spec.kv_heads, spec.page_size, spec.head_dim
    k, v = (te.placeholder(stored(pages, *page_shape), spec.dtype, name) for name in "kv")

    def element(page: Any, is_value: Any, head: Any, row: Any, column: Any) -> Any:
        index = stored(page, head, row, column)
        return te.if_then_else(is_value == 1, v[index], k[index])

    return te.create_prim_func([k, v, te.compute((pages, 2, *page_shape), element, "interleaved")])
