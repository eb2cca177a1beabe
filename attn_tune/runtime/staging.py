"""Calls with `target=`: host arrays are copied to that device, and the results back."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from attn_tune.errors import InputError
from attn_tune.runtime.checks import Tensors, check_is_writable, is_tensor, lend
from attn_tune.runtime.libraries import Tensor, dtype_name, library_of
from attn_tune.runtime.options import OPTION_NAMES, Settings
from attn_tune.runtime.sources import Source
from attn_tune.targets import BACKENDS, open_target, target_name

Planner = Callable[[Source, Tensors, Settings], Callable[..., Any]]
WRITTEN = ("out", "k_pages", "v_pages")  # the attention calls know their pages as k and v


def plan_on_target(planner: Planner, source: Source, tensors: Tensors, settings: Settings) -> Callable[..., Any]:
    settings, lead = dict(settings), next(iter(tensors.values()), None)
    name = target_name(settings.pop("target"))
    if not is_tensor(lead) or source.target_for(lead).device.target == name:
        return planner(source, tensors, settings)
    target, host = open_target(name), open_target("llvm")
    plans: list[Callable[..., Any]] = []

    def run(given: Tensors, stream: Any = None) -> Any:
        if stream is not None:
            raise InputError("stream was given, but a call that copies host arrays to a target waits for its result")
        # What is no tensor is left for the planner to refuse.
        arrays = {key: _host_array(key, x, name) for key, x in given.items() if is_tensor(x)}
        copies = given | {key: target.upload(array) for key, array in arrays.items()}
        if not plans:
            plans.append(planner(source, dict(copies), settings))
        results = plans[0](copies, None)  # which adds what it makes to `copies`
        for key in arrays.keys() & WRITTEN:
            arrays[key][...] = target.download(copies[key])
        like = next(iter(given.values()))
        library = library_of(type(like))

        def fetched(result: Tensor) -> Tensor:
            if key := next((key for key in given if copies[key] is result), None):
                return given[key]
            tensor = library.empty(like, tuple(result.shape), str(result.dtype), host)
            _host_array("result", tensor, name)[...] = target.download(result)
            return library.hand_over(tensor, like)

        if results is None:
            return None
        return tuple(map(fetched, results)) if isinstance(results, tuple) else fetched(results)

    return run


def _host_array(name: str, tensor: Tensor, target: str) -> np.ndarray:
    """A view of the tensor's memory. NumPy's own from_dlpack refuses bfloat16 and FP8."""
    public = OPTION_NAMES.get(name, name)
    if name in WRITTEN:
        check_is_writable(public, tensor)
    if isinstance(tensor, np.ndarray):
        return tensor
    lent = lend(public, tensor)
    if lent.device.dlpack_device_type() not in BACKENDS["llvm"].dlpack_devices:
        raise InputError(f"{public} is on {lent.device}; to be copied to {target} it must be on the host")
    dtype = np.dtype(dtype_name(tensor))
    if not lent.numel():
        return np.empty(tuple(lent.shape), dtype)
    first = np.ctypeslib.as_array((ctypes.c_uint8 * dtype.itemsize).from_address(lent.data_ptr()))
    strides = [stride * dtype.itemsize for stride in lent.strides]
    return np.lib.stride_tricks.as_strided(first.view(f"u{dtype.itemsize}"), tuple(lent.shape), strides).view(dtype)
