"""The places where kernels run in tests: a target, and a family on it."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytest
import tvm_ffi
from emulator.build import COMPILER
from emulator.target import EmulatedGpu

from attn_tune.kernels.families import FAMILIES
from attn_tune.kernels.programs import Program
from attn_tune.measure.cases import edge_cases
from attn_tune.measure.checking import run_call, run_uploaded, upload
from attn_tune.problem.call import Call
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs, with_needles
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape, Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.sources import Pinned
from attn_tune.runtime.table import Choice
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.targets import open_target
from attn_tune.targets.buffers import BufferTarget
from attn_tune.targets.dlpack import DLTensor
from attn_tune.targets.target import Target

CASES = {case.name: case for case in edge_cases()}
EMULATED = {"emulator": "sm_90a", "emulator80": "sm_80"}
PORTABLE = {name: pytest.mark.needs(name.partition("_")[0]) for name in ("webgpu", "webgpu_plain", "opencl")}
needs_compiler = pytest.mark.skipif(not COMPILER, reason="the emulator needs a C++ compiler")
_emulator = cache(EmulatedGpu)


@cache
def _as_a_gpu(where: str) -> Target:
    """The devices that CI has are CPUs, but they get a GPU's treatment. "webgpu_plain" has no subgroups."""
    if where == "opencl":
        from attn_tune.targets.opencl.device import open_device

        target = open_device(0)
    else:
        from attn_tune.targets.webgpu.device import WebGpuTarget, adapters

        target = WebGpuTarget(adapters()[0], 0, subgroups=where == "webgpu")
    target.is_host = False
    return target


def named(name: str, *values: object, id: str | None = None):
    """A parameter for the `place` fixture, such as "cpu", "gpu" or "emulator-mma", with the marks that it needs."""
    marks = {"cpu": (), "gpu": pytest.mark.gpu, **PORTABLE}.get(name.partition("-")[0], needs_compiler)
    return pytest.param(name, *values, marks=marks, id=id or name)


def on(*names: str):
    """Runs a test in these places, rather than once for each family."""
    return pytest.mark.parametrize("place", [named(name) for name in names], indirect=True)


# Emulating a kernel takes seconds, so simt, which is a GPU's last resort, runs only a selection there.
EACH_FAMILY = ("cpu", "emulator-mma", "emulator-wgmma", "gpu-simt", "gpu-mma", "gpu-wgmma")
EACH_TARGET = ("cpu", "emulator", "gpu")
# The portable targets run a selection, in tests/targets. This gives them all the tests of tests/kernels.
if chosen := os.environ.get("ATTN_TUNE_TEST_PLACES"):
    EACH_FAMILY = EACH_TARGET = tuple(chosen.split(","))
on_each_target = on(*EACH_TARGET)


def changed(name: str, lengths: list[tuple[int, int]] | None = None, **fields: object) -> Workload:
    """An edge case with other fields, or another (q_len, kv_len) for each sequence."""
    batch = {"batch": [{"q_len": q_len, "kv_len": kv_len} for q_len, kv_len in lengths]} if lengths else {}
    return Workload.from_json(CASES[name].to_json() | fields | batch)


@dataclass(frozen=True)
class Place:
    target: Target
    family: str
    choose: Callable[[Spec, Shape, Device], Config]
    _view_axes: list[np.ndarray] = field(default_factory=list)  # views point into these

    @classmethod
    def open(cls, name: str, test: str) -> "Place":
        where, _, family = name.partition("-")
        if where in EMULATED:
            target = _emulator(EMULATED[where])
            target.random.seed(zlib.crc32(test.encode()))
        elif where in PORTABLE:
            target = _as_a_gpu(where)
        else:
            target = open_target("cuda" if where == "gpu" else where)
        family = family or ("cpu" if where == "cpu" else "simt")
        return cls(target, family, FAMILIES[family].default)

    def with_knobs(self, **knobs: int) -> "Place":
        return replace(self, choose=lambda *problem: Config.of(self.family, self.choose(*problem).knobs | knobs))

    def refusal(self, spec: Spec) -> str | None:
        return FAMILIES[self.family].refusal(spec, self.target.device)

    @property
    def dispatcher(self) -> Dispatcher:
        return Dispatcher.over(_Source(self))

    def load(self, program: Program) -> tvm_ffi.Function:
        if isinstance(self.target, EmulatedGpu):
            return self.target.load_program(program)
        return Pinned(self.target).function(program, self.target)

    def run(self, call: Call, **tensors: tvm_ffi.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """(out, lse), with `tensors` standing in for some of the call's arrays. Fails if a counter is not left zero."""
        if not tensors and isinstance(self.target, BufferTarget):  # its kernels need not clear their scratch
            return run_uploaded(self.dispatcher, self.target, call, upload(call, self.target))
        if not tensors:
            return run_call(self.dispatcher, self.target, call)
        out = self.target.empty((*call.arrays["q"].shape[:-1], call.arrays["v"].shape[-1]), call.q.dtype.name)
        uploaded = {name: self.target.upload(array) for name, array in call.arrays.items()}
        return run_uploaded(self.dispatcher, self.target, call, uploaded | {"out": out} | tensors)

    def check(self, call: Call, **tensors: tvm_ffi.Tensor) -> None:
        Checker(call).check(*self.run(call, **tensors))

    def check_workload(self, workload: Workload, seed: int = 0) -> None:
        call = make_inputs(workload, seed)
        self.check(call)
        self.check(with_needles(call, seed))

    def view(self, storage: tvm_ffi.Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]):
        """In elements. TVM's tensors cannot be sliced, so this rewrites a DLPack description."""
        capsule, axes = storage.__dlpack__(), np.array([shape, strides], np.int64)
        self._view_axes.append(axes)
        tensor = DLTensor.inside(capsule)
        tensor.data += offset * storage.dtype.itemsize
        tensor.rank, tensor.shape, tensor.strides = len(shape), axes[0].ctypes.data, axes[1].ctypes.data
        return tvm_ffi.from_dlpack(capsule)

    def upload_views(self, whole: np.ndarray, /, **views: np.ndarray) -> dict[str, tvm_ffi.Tensor]:
        """Views of one contiguous array, laid out on the device as they are on the host."""
        storage, size = self.target.upload(whole), whole.itemsize
        return {
            name: self.view(storage, (x.ctypes.data - whole.ctypes.data) // size, x.shape, np.array(x.strides) // size)
            for name, x in views.items()
        }


class _Source(Pinned):
    def __init__(self, place: Place) -> None:
        super().__init__(place.target, load=place.load)
        self._place = place

    def choose(self, spec: Spec, shape: Shape, device: Device) -> Choice:
        if reason := self._place.refusal(spec):
            pytest.skip(f"{self._place.family} does not serve this: {reason}")
        config = self._place.choose(spec, shape, device)
        print(config)  # pytest shows it on a failure
        return Choice(config, "pinned", "the test asked for it")
