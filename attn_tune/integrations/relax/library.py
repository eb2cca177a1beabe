"""The kernels that go into one module: which configs they have, and their code in the form that TVM links."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm import relax

from attn_tune.kernels.programs import Program
from attn_tune.kernels.signatures.routes import Route
from attn_tune.measure.builders import fill_cache
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.runtime.sources import Source, binary_of
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.compiling import symbol_of
from attn_tune.targets.webgpu import TVM_WEB
from attn_tune.targets.webgpu.compiler.tvm_web import system_library

# Where no portfolio is taken whole, configs are looked up at these for the sizes that are symbolic.
SIZES = ((1, 1024), (1, 8192), (32, 2048))  # sequences, and the keys of each
SHORT_ROWS, LONG_QUERIES = (16, 64), 1024  # of a sequence


class Library:
    def __init__(self, source: Source, device: Device) -> None:
        self._source, self.device = source, device
        self.is_for_browsers = device.arch.endswith(TVM_WEB)
        self._programs: dict[str, Program] = {}

    def routes(
        self,
        spec: Spec,
        q_lens: Sequence[int] = (),
        batch: int | None = None,
        kv_len: int | None = None,
        window: int | None = None,
    ) -> tuple[Route, ...]:
        """For sequences with each of `q_lens` queries, or with any number. Sizes that are None show only in a call."""
        all_fixed = spec.decode and batch and kv_len
        if not q_lens and not all_fixed and (portfolio := self._source.portfolio(spec, self.device)):
            return tuple(Route(spec.decode, row.shape, row.config) for row in portfolio.results)
        routes = []
        for q_len in q_lens or usual_q_lens(spec):
            for sequences, keys in SIZES:
                sequences, keys = batch or sequences, kv_len or keys
                shape = Shape(sequences, sequences * q_len, min(keys, window or keys), q_len)
                routes.append(Route(spec.decode, shape, self._source.serve(spec, shape, self.device)))
        return tuple(dict.fromkeys(routes))

    def function(self, program: Program) -> relax.ExternFunc:
        self._programs[program.key] = program
        return relax.ExternFunc(symbol_of(program, self.device))

    def modules(self) -> list[tvm.runtime.Module]:
        if len(self._programs) > 1:
            fill_cache(self._programs.values(), self.device)
        modules = [self._module(binary_of(program, self.device)) for program in self._programs.values()]
        return [*modules, system_library()] if modules and self.is_for_browsers else modules

    def _module(self, binary: Binary) -> tvm.runtime.Module:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.o")).write_bytes(binary.host_object)
            module = tvm.runtime.load_static_library(str(path), [binary.symbol])
        if binary.device_module:
            load = tvm.get_global_func(f"ffi.Module.load_from_bytes.{self.device.target}")
            module.import_module(load(binary.device_module))
        return module


def short_q_lens(spec: Spec) -> list[int]:
    return sorted({max(rows // spec.group, 1) for rows in SHORT_ROWS})


def usual_q_lens(spec: Spec) -> list[int]:
    return [1] if spec.decode else [*short_q_lens(spec), LONG_QUERIES]


def fixed(size: tvm.ir.Expr) -> int | None:
    return size.value if isinstance(size, tvm.tirx.IntImm) else None
