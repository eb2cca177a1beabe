"""Compiles Relax modules with our kernels, for a CPU, the emulator, a GPU or a browser."""

import itertools
import re
import shutil
from functools import cache

import pytest
import tvm
import tvm_ffi
from emulator.build import Kernel
from emulator.target import EmulatedGpu
from integrations.relax.browser import Browser
from tvm import relax

from attn_tune.integrations.relax import UseTunedAttention, rewrite
from attn_tune.integrations.relax.library import Library
from attn_tune.kernels.families import FAMILIES
from attn_tune.problem.workload import Shape
from attn_tune.runtime.sources import Pinned
from attn_tune.runtime.table import Choice

EVERYWHERE = [0, 2**63]  # a function's own scratch is among no arguments
needs_linker = pytest.mark.skipif(not shutil.which("g++"), reason="TVM links with g++")
_numbers = itertools.count()
launched = []  # the source of each emulated launch


def _emulated(gpu, program):
    """Like EmulatedGpu.load_program, for a function with several kernels."""
    host, sources = gpu.host_and_source(program)
    preamble, *kernels = re.split(r'(?=extern "C" __global__)', sources)
    for source in kernels:
        if head := re.match(r".* (\w+)\(.*\) \{", source):
            launcher = cache(lambda source=source: gpu.launcher(Kernel(preamble + source), EVERYWHERE))

            def launch(*arguments, launcher=launcher, source=source):
                launched.append(source)
                launcher()(*arguments)

            tvm_ffi.register_global_func(head[1], launch)
    return host


class OneBuild(Pinned):
    """One config for all the shapes of a spec, which saves compiling. It is of `family` if that serves the spec."""

    def __init__(self, target, family):
        super().__init__(target)
        self._family = FAMILIES[family]

    def choose(self, spec, shape, device):
        shape = Shape(1, 1 if spec.decode else 16, 1024)
        if self._family.refusal(spec, device):
            return super().choose(spec, shape, device)
        return Choice(self._family.default(spec, shape, device), "pinned", "the test asked for it")


class LazyLibrary(Library):
    """Links nothing, and compiles a function when it is first called."""

    def __init__(self, target, source=None):
        super().__init__(source or Pinned(target), target.device)
        self._target, self.programs = target, []

    def function(self, program):
        self.programs.append(program)
        return relax.ExternFunc(_registered(self._target, program))


@cache
def _registered(target, program):
    emulated, name = isinstance(target, EmulatedGpu), f"lazy_{next(_numbers)}"
    loaded = cache(lambda: _emulated(target, program) if emulated else Pinned(target).function(program, target))
    tvm_ffi.register_global_func(name, lambda *arguments: loaded()(*arguments))
    return name


def tvm_target(place):
    if isinstance(place, Browser):
        return place.tvm_target
    on_gpu = place.target.ffi_device != tvm.cpu()
    return tvm.target.Target.from_device(tvm.cuda()) if on_gpu else tvm.target.Target("llvm")


def machine_for(module, place):
    """On a GPU and in a browser, just as a user would."""
    target = tvm_target(place)
    if isinstance(place, Browser):
        return place.load(tvm.compile(UseTunedAttention(target)(module), target))
    on_gpu = target.kind.name == "cuda"
    module = (
        UseTunedAttention(target)(module)
        if on_gpu
        else rewrite(module, LazyLibrary(place.target, OneBuild(place.target, place.family)))
    )
    return relax.VirtualMachine(tvm.compile(module, target), place.target.ffi_device)


def upload(place, array):
    return place.upload(array) if isinstance(place, Browser) else tvm.runtime.tensor(array, place.target.ffi_device)


def global_function(place, name):
    return place.global_function(name) if isinstance(place, Browser) else tvm.get_global_func(name)


def run(function, place, *arrays):
    return function(*(upload(place, array) for array in arrays))
