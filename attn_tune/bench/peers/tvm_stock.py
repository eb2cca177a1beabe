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

from attn_tune.bench.peers.contract import Backend, Call, Inputs, is_plain, page_lists
from attn_tune.problem.inputs import indptr
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Workload

_NO_ROPE = (0, 1.0, 1.0)  # Mode, scale and base.
_PAGE_LISTS = ("page_indptr", "pages", "last_page_lens")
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
    return {"tvm-stock": _Stock(workload, kind, target)}


def _decode_drops_heads(spec: Spec) -> bool:
    """The GPU kernel halves a group of heads until it fits a block, and never computes what that leaves over."""
    block_heads = spec.group
    while block_heads > 1 and block_heads * (spec.head_dim // _DECODE_VECTOR) > _DECODE_THREADS:
        block_heads //= 2
    return spec.group % block_heads != 0


class _Stock:
    """A kernel with its index arrays, which the copies of the inputs share."""

    def __init__(self, workload: Workload, kind: str, target: str) -> None:
        self._workload, self._kind, self._target = workload, kind, target
        self._indices: dict[str, Any] = {}

    def _upload_indices(self, inputs: Inputs, device: Any) -> dict[str, Any]:
        workload = self._workload
        arrays = {
            "q_indptr": indptr(workload.q_lens),
            "kv_indptr": indptr(workload.kv_lens),
            "q_positions": np.zeros(workload.q_lens.sum(), np.int32),
            "kv_offsets": np.zeros(len(workload.kv_lens), np.int32),
        }
        if workload.spec.paged:
            lists = page_lists(_aligned(inputs["page_table"]).numpy(), workload.kv_lens, workload.spec.page_size)
            arrays.update(zip(_PAGE_LISTS, lists, strict=True))
        return {name: tvm.runtime.tensor(array, device) for name, array in arrays.items()}

    def __call__(self, inputs: Inputs) -> Call:
        spec, kind = self._workload.spec, self._kind
        q, k, v = (_aligned(inputs[name]) for name in "qkv")
        index = self._indices = self._indices or self._upload_indices(inputs, q.device)
        rows = int(self._workload.q_lens.sum()), spec.q_heads
        out = tvm.runtime.tensor(np.zeros((*rows, spec.v_dim), spec.dtype), q.device)
        lse = tvm.runtime.empty(rows, "float32", q.device)

        if kind == "ragged":
            if spec.layout == "dense":
                q, k, v = (x._create_view((x.shape[0] * x.shape[1], *x.shape[2:])) for x in (q, k, v))
            keys = [k, v, index["kv_indptr"], index["q_positions"], index["kv_offsets"]]
        else:
            shape = k.shape[0], 2, spec.kv_heads, spec.page_size, spec.head_dim
            pages = tvm.runtime.empty(shape, spec.dtype, q.device)
            _kernel(spec, "interleave", self._target)(k, v, pages)
            keys = [pages, *(index[name] for name in (*_PAGE_LISTS, "kv_offsets", "q_positions"))]
        arguments = (
            [q, *keys, out, lse] if kind == "decode" else [q, index["q_indptr"], *keys, out, lse, int(spec.causal)]
        )
        run = partial(_kernel(spec, kind, self._target), *arguments, *_NO_ROPE, self._workload.score_scale)
        return Call(run, lambda: out)


def _aligned(array: Any) -> Any:
    """The kernels assume an alignment that memory from NumPy may lack."""
    tensor = tvm_ffi.from_dlpack(array)
    return tensor.copyto(tensor.device) if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor


def _kernel(spec: Spec, kind: str, target: str) -> Callable[..., object]:
    """Compiled once for all the specs that differ only in what the kernel does not depend on."""
    q_heads, kv_layout = (spec.kv_heads, spec.kv_layout) if kind == "interleave" else (spec.q_heads, "HND")
    widths, dtypes = (spec.head_dim, spec.v_dim), (spec.dtype, spec.dtype)
    return _compiled(Spec(q_heads, spec.kv_heads, *widths, *dtypes, "paged", kv_layout, spec.page_size), kind, target)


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
