"""A plan: all that follows from a call's types, shapes and options, worked out once and then run many times."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import tvm_ffi

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.kernels.arguments import Arguments
from attn_tune.kernels.programs import Program
from attn_tune.runtime.checks import Tensors, check_arguments
from attn_tune.runtime.indices import Reader
from attn_tune.runtime.libraries import Tensor, library_of, stream_handle
from attn_tune.runtime.sources import Source
from attn_tune.targets.target import Target

CHECK_VARIABLE = "ATTN_TUNE_CHECK"


class Step(NamedTuple):
    """A program, with the arguments that the caller does not pass."""

    program: Program
    constants: dict[str, Any]
    scratch: tuple[int, int] | None = None  # floats and counter words


@dataclass(frozen=True)
class Recipe:
    """What a public call asks of the runtime."""

    arguments: Arguments
    step: Callable[[bool], Step]  # given whether rows are aligned
    results: dict[str, tuple[tuple[int, ...], str]]  # the shape and dtype of each, in the order of their return
    check_indices: Callable[[Tensors, Reader], None] | None = None
    public_names: Mapping[str, str] = field(default_factory=dict)


class Plan:
    def __init__(self, source: Source, target: Target, recipe: Recipe, tensors: Tensors, aligned: bool = True) -> None:
        check_arguments(recipe.arguments, tensors, recipe.public_names)
        self._source, self._target, self._recipe, self._aligned = source, target, recipe, aligned
        self._lead, *_ = tensors
        self._library = library = library_of(type(tensors[self._lead]))
        self._native = library.native and all(library_of(type(tensor)) is library for tensor in tensors.values())
        self._written = [
            x.name for x in recipe.arguments.tensors if x.written and x.name in tensors and not self._native
        ]
        self._made = [(name, *form) for name, form in recipe.results.items() if name not in tensors]
        self._checks_indices = os.environ.get(CHECK_VARIABLE, "0") not in ("", "0")
        self._names = recipe.arguments.names
        self._unaligned: Plan | None = None

    @cached_property
    def _kernel(self) -> tuple[Callable[..., object], dict[str, Any], tuple[int, int] | None]:
        program, constants, scratch = self._recipe.step(self._aligned)
        function = self._target.keeping_current_device(self._source.function(program, self._target))
        return function, constants | {"units": self._target.device.units}, scratch

    def __call__(self, tensors: Tensors, stream: Any = None) -> Any:
        library, target, lead = self._library, self._target, tensors[self._lead]
        if stream is not None:
            if target.is_host:
                raise InputError("stream was given, but the tensors are on the CPU")
            with library.on_stream(target.ffi_device, stream_handle(stream)):
                return self(tensors)
        for name, shape, dtype in self._made:
            tensors[name] = library.empty(lead, shape, dtype, target)
        if self._checks_indices:
            self._check_indices(tensors)
        self._launch(tensors)
        for name, _, _ in self._made:
            tensors[name] = library.hand_over(tensors[name], lead, target)
        results = tuple(map(tensors.get, self._recipe.results))
        return results[0] if len(results) == 1 else results or None

    def _launch(self, tensors: Tensors) -> None:
        (function, constants, scratch), target = self._kernel, self._target
        stream = 0 if target.is_host else self._library.stream(target.ffi_device)
        values = constants | (tensors if self._native else self._lent(tensors))
        if scratch:
            values["partials"], values["counters"] = target.scratch(stream, *scratch)
        try:
            if self._native or target.is_host:
                function(*map(values.get, self._names))
            else:
                with tvm_ffi.use_raw_stream(target.ffi_device, stream):
                    function(*map(values.get, self._names))
            return
        except ValueError as error:
            rejection = str(error).splitlines()[0]
        except (RuntimeError, BufferError) as error:
            self._lent(tensors)
            raise AttnTuneError(f"a kernel did not launch on {target.device.name}: {error}") from error
        self._mend(tensors, rejection)

    def _public(self, name: str) -> str:
        return self._recipe.public_names.get(name, name)

    def _lent(self, tensors: Tensors) -> dict[str, tvm_ffi.Tensor]:
        lent = {}
        for name, tensor in tensors.items():
            library = library_of(type(tensor))
            if name in self._written and not library.is_writable(tensor):
                raise InputError(f"{self._public(name)} is read-only; the call writes to it")
            try:
                lent[name] = library.lend(tensor)
            except (RuntimeError, BufferError) as error:
                cause = str(error).partition("\n")[0]  # PyTorch adds its C++ stack
                raise InputError(f"{self._public(name)} cannot be shared through DLPack: {cause}") from None
        return lent

    def _mend(self, tensors: Tensors, rejection: str) -> None:
        """A kernel checks what may change between calls of one plan: devices, strides, addresses and indices."""
        lent = self._lent(tensors)
        for name, tensor in lent.items():
            if tensor.device != (device := lent[self._lead].device):
                raise InputError(
                    f"{self._public(name)} is on {tensor.device}; it must be with {self._lead} on {device}"
                )
        copies: dict[str, Tensor] = {}
        for argument in self._recipe.arguments.tensors:
            name = argument.name
            if argument.rows and name in lent and lent[name].numel() and lent[name].strides[-1] != 1:
                if argument.written:
                    raise InputError(f"{self._public(name)} is written in place; its last axis must be contiguous")
                copies[name] = library_of(type(tensors[name])).contiguous(self._public(name), tensors[name])
        if copies:
            self._launch(tensors | copies)
        elif self._aligned and "rows that start at multiples" in rejection:
            self._unaligned = self._unaligned or Plan(self._source, self._target, self._recipe, tensors, aligned=False)
            self._unaligned._launch(tensors)
        else:
            self._check_indices(tensors)
            raise InputError(rejection)

    def _check_indices(self, tensors: Tensors) -> None:
        if self._recipe.check_indices:
            lent = self._lent(tensors)
            self._recipe.check_indices(tensors, lambda name: self._target.download(lent[name]).astype("int64"))
