"""Serves an exported bundle: a manifest with the look-up table, and one shared library."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import tvm_ffi

from attn_tune.errors import InputError
from attn_tune.kernels.arguments import Arguments
from attn_tune.kernels.programs import Program, Scatter
from attn_tune.problem.files import parse_json, read_document
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.runtime.sources import Source
from attn_tune.runtime.table import Choice, Table
from attn_tune.space.device import Device
from attn_tune.store.results import malformed_as_input_error, parse_results
from attn_tune.targets import archive, open_target
from attn_tune.targets.target import Target

MANIFEST = "manifest.json"
# What tells the kernels of split_qkv apart, beyond an attention spec's heads and pages, with the usual values.
SPLIT_FIELDS = {"flat": True, "bias": False, "rotary_dim": 0, "rope_interleaved": False, "same_axis": 0, "logn": False}
_libraries: list[tvm_ffi.Module] = []  # never unloaded: a captured graph may hold their kernels


def described(arguments: Arguments) -> list[str]:
    """As a manifest lists them."""
    tensors = [f"{tensor.name}: {tensor.needs}{', or none' * tensor.optional}" for tensor in arguments.tensors]
    return [*tensors, *(f"{name}: {dtype}" for name, dtype in arguments.scalars.items())]


def _remedy(program: Program) -> str:
    if not (isinstance(program, Scatter) and program.q_heads and program.aligned):
        return ""
    form = {name: value for name, usual in SPLIT_FIELDS.items() if (value := getattr(program, name)) != usual}
    return f"; export attention with these heads and pages, and add --split-qkv '{json.dumps(form)}'"


class Manifest(NamedTuple):
    table: Table
    kernels: dict[str, tuple[str, list[str]]]  # by a program's key: its symbol and its arguments
    library: str
    sha256: str

    @classmethod
    def parse(cls, data: bytes) -> "Manifest":
        document = parse_json(data)
        device, results = parse_results(document, "the bundle")
        with malformed_as_input_error():
            kernels = {
                json.dumps(kernel["program"], sort_keys=True): (symbol, kernel["arguments"])
                for symbol, kernel in document["kernels"].items()
            }
            table, library = Table(device, results, document["fingerprint"]), document["library"]
            return cls(table, kernels, Path(library["file"]).name, library["sha256"])


class Bundle(Source):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._table, self._kernels, name, digest = read_document(folder / MANIFEST, Manifest.parse)
        library = folder / name
        if not library.is_file() or hashlib.sha256(library.read_bytes()).hexdigest() != digest:
            raise InputError(f"{library} is missing or damaged: it is not the file that {MANIFEST} describes")
        self._check((target := open_target(self._table.device.target)).device)
        try:
            packed = library.suffix == archive.SUFFIX
            self._module = archive.Archive(library, target) if packed else tvm_ffi.load_module(str(library.resolve()))
        except RuntimeError as error:
            raise InputError(f"{library} does not load on this machine: {error}") from None
        _libraries.append(self._module)

    def _check(self, device: Device) -> None:
        built_for = self._table.device
        if not device.runs_code_of(built_for):
            raise InputError(
                f"{self._folder} was built for {built_for.name} ({built_for.arch}), "
                f"and does not run on {device.name} ({device.arch})"
            )

    def choose(self, spec: Spec, shape: Shape, device: Device) -> Choice:
        self._check(device)
        if choice := self._table.choose(spec, shape, compiled_only=True):
            return choice
        held = "\n  ".join(dict.fromkeys(str(result.spec) for result in self._table.results if result.spec.aligned))
        raise InputError(f"{self._folder} has no kernel for {spec}; tune it and export again. It has:\n  {held}")

    def function(self, program: Program, target: Target) -> tvm_ffi.Function:
        self._check(target.device)
        symbol, arguments = self._kernels.get(program.key, ("", None))
        if not self._module.implements_function(symbol):
            raise InputError(f"{self._folder} has no kernel for {program.key}{_remedy(program)}")
        if arguments != described(program.arguments):
            raise InputError(f"{self._folder} is from a version of attn-tune with other arguments; export it again")
        return self._module[symbol]
