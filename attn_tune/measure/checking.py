"""Runs a call on a target in such a way that no leftover can pass for its result."""

import ctypes

import numpy as np
import tvm_ffi

from attn_tune.errors import WrongResultError
from attn_tune.problem.call import Call
from attn_tune.runtime.checks import Tensors
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.targets.dlpack import DLTensor
from attn_tune.targets.target import Target

NAN_BYTE = 0xFF


def upload(call: Call, target: Target) -> Tensors:
    """The call's arrays on the device, with an `out`. A V that is a view of K stays one."""
    k, v = call.arrays["k"], call.arrays["v"]
    shared = v.shape[-1] < k.shape[-1] and v.ctypes.data == k.ctypes.data and v.strides == k.strides
    tensors = {name: target.upload(array) for name, array in call.arrays.items() if not (shared and name == "v")}
    if shared:
        tensors["v"] = _first_columns(tensors["k"], v.shape[-1])
    return tensors | {"out": target.empty((*call.arrays["q"].shape[:-1], v.shape[-1]), call.q.dtype.name)}


def clone(tensors: Tensors, target: Target) -> Tensors:
    twins = {name: target.clone(tensor) for name, tensor in tensors.items() if tensor.is_contiguous()}
    return twins if "v" in twins else twins | {"v": _first_columns(twins["k"], tensors["v"].shape[-1])}


def _first_columns(tensor: tvm_ffi.Tensor, width: int) -> tvm_ffi.Tensor:
    """TVM's tensors cannot be sliced, so this narrows a second view of the whole through its DLPack description."""
    view = tvm_ffi.get_global_func("runtime.TVMTensorCreateView")(tensor, tvm_ffi.Shape(tensor.shape), tensor.dtype, 0)
    capsule = view.__dlpack__()
    shape = ctypes.cast(DLTensor.inside(capsule).shape, ctypes.POINTER(ctypes.c_int64))
    shape[tensor.ndim - 1] = width
    return tvm_ffi.from_dlpack(capsule)


def run_uploaded(
    dispatcher: Dispatcher, target: Target, call: Call, tensors: Tensors, fresh_scratch: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Returns (out, lse). The output and a fresh scratch hold NaN beforehand; the counters must be zero afterwards."""
    with target.measuring() as stream:
        target.fill(tensors["out"], NAN_BYTE)
        if fresh_scratch:
            target.fill(target.scratch(stream, 1, 1).partials, NAN_BYTE)
        out, lse = dispatcher.attend(call.layout, tensors, call.options | {"return_lse": True})
        results = target.download(out), target.download(lse)
        target.fill(lse, NAN_BYTE)  # the next call's may be the same memory
        if target.download(counters := target.scratch(stream, 1, 1).counters).any():
            target.fill(counters, 0)
            raise WrongResultError("the kernel did not reset its counters")
    return results


def run_call(dispatcher: Dispatcher, target: Target, call: Call) -> tuple[np.ndarray, np.ndarray]:
    """Also reads all of a GPU's scratch back, which takes too long for every trial of a search."""
    results = run_uploaded(dispatcher, target, call, upload(call, target))
    with target.measuring() as stream:
        if not target.is_host and (target.download(target.scratch(stream, 1, 1).partials).view(np.int32) != -1).any():
            raise WrongResultError("the kernel left partial results in its scratch")
    return results
