"""The WebGPU kernels of TVM's paged KV cache, as a peer. TVM's wheel cannot launch them, so attn-tune's target does."""

import re
from functools import cache, partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from attn_tune.bench.peers import tvm_stock
from attn_tune.bench.peers.contract import Backend, Call, Inputs, page_lists
from attn_tune.problem.inputs import indptr
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Workload
from attn_tune.targets import open_target
from attn_tune.targets.binary import Binary, load_object
from attn_tune.targets.buffers import Dispatch
from attn_tune.targets.device_code import BUFFER, WRITTEN_BUFFER, DeviceCode, Kernel
from attn_tune.targets.lowering import object_code

NO_ROPE = (0, 1.0, 1.0)  # mode, scale and base


def backends(workload: Workload, target: str, stream: int) -> dict[str, Backend]:
    """For a paged workload with no option but causal."""
    return {"tvm-stock": partial(_bound, workload)}


def _bound(workload: Workload, inputs: Inputs) -> Call:
    target, spec, q_lens = open_target("webgpu"), workload.spec, workload.q_lens
    k, v, table = (target.download(inputs[name]) for name in ("k", "v", "page_table"))
    pages = np.stack([k, v], axis=1).swapaxes(2, 3)
    positions = np.zeros(len(q_lens), np.int32), np.zeros(q_lens.sum(), np.int32)
    keys = map(target.upload, (pages, *page_lists(table, workload.kv_lens, spec.page_size), *positions))
    q, out = inputs["q"], target.empty(inputs["out"].shape, spec.dtype)
    results = out, target.empty(out.shape[:-1], "float32")
    if spec.decode:
        arguments = q, *keys, *results
    else:
        arguments = q, target.upload(indptr(q_lens)), *keys, *results, int(spec.causal)
    return Call(partial(_function(spec), *arguments, *NO_ROPE, workload.score_scale), lambda: out)


@cache
def _function(spec: Spec) -> tvm_ffi.Function:
    target = open_target("webgpu")
    module = tvm_stock.build(spec, "decode" if spec.decode else "prefill", tvm.target.Target("webgpu", host="llvm"))
    source = module.imports[0].inspect_source("")
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    axes = re.findall(r"(?:block|thread)Idx\.[xyz]", packed.partition(b"paramWriteAccess")[0].decode("latin-1"))
    (name,) = re.findall(r"^fn (\w+)\(", source, re.MULTILINE)
    buffers = [WRITTEN_BUFFER if x else BUFFER for x in re.findall(r"var<storage, read(_write)?>", source)]
    fields = re.findall(r": ([if])32,", source.partition("struct PODArgs")[2].partition("}")[0])
    parameters = [*buffers, *({"i": "int32", "f": "float32"}[x] for x in fields)]

    @cache
    def pipeline(columns: int) -> Any:
        """attn-tune's launches have one axis, so the kernel works out its place on two."""
        place = f") {{\n  let blockIdx = vec3<u32>(flat.x % {columns}u, flat.x / {columns}u, 0u);\n"
        flat = source.replace("(workgroup_id) blockIdx", "(workgroup_id) flat").replace("\n) {\n", f"\n{place}", 1)
        return target.prepare(DeviceCode([Kernel(name, parameters, flat)]))[0]

    def launch(*given: Any) -> None:
        grid = dict(zip(axes, given[len(parameters) :], strict=True))
        bound = [target.find(pointer.value)[0].buffer for pointer in given[: len(buffers)]]
        blocks = grid["blockIdx.x"] * grid.get("blockIdx.y", 1)
        target.run(Dispatch(pipeline(grid["blockIdx.x"]), bound, given[len(buffers) : len(parameters)], blocks, 0))

    host = load_object(Binary("main", object_code(module), b"", ""))["main"]

    def call(*arguments: object) -> None:
        """Every such kernel has the same name. Host code looks it up once, on its first launch."""
        tvm_ffi.register_global_func(name, launch, override=True)
        tvm_ffi.register_global_func("__tvm_set_device", lambda *_: 0, override=True)
        host(*arguments)

    return tvm_ffi.convert(call)
