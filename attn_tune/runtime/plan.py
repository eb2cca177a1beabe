"""A plan: all that follows from a call's types, shapes and options, worked out once and then run many times."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import tvm_ffi

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.kernels.arguments import ALIGNED_ROWS, Arguments
from attn_tune.kernels.programs import Program
from attn_tune.runtime.checks import Tensors, check_arguments, check_is_writable, lend
from attn_tune.runtime.indices import Reader
from attn_tune.runtime.libraries import Tensor, library_of, stream_handle
from attn_tune.runtime.sources import Source
from attn_tune.targets.target import Scratch, Target

CHECK_VARIABLE = "ATTN_TUNE_CHECK"
ABSENT = ""  # where an optional tensor that was not given finds its None
Forms = dict[str, tuple[tuple[int, ...], str]]  # tensors' shapes and dtypes


class Step(NamedTuple):
    """A program, with the arguments that the caller does not pass."""

    program: Program
    constants: dict[str, Any]
    scratch: tuple[int, int] | None = None  # floats and counter words
    renamed: Mapping[str, str] = {}  # arguments that take a tensor of another name


@dataclass(frozen=True)
class Recipe:
    """What a public call asks of the runtime."""

    arguments: Arguments
    steps: Callable[[bool], list[Step]]  # given whether rows are aligned
    results: Forms  # in the order of their return
    check_indices: Callable[[Tensors, Reader], None] | None = None
    public_names: Mapping[str, str] = field(default_factory=dict)
    temporaries: Forms = field(default_factory=dict)
    count: Callable[[], object] | None = None  # of each call, while calls are recorded


class _Launch(NamedTuple):
    function: Callable[..., object]
    in_order: Callable[[tuple[Any, ...]], tuple[Any, ...]]  # from the call's tensors, the scratch and the constants
    constants: tuple[Any, ...]
    scratch: tuple[int, int] | None


class Plan:
    """Every call of one plan has the same tensors' names, in the same order."""

    def __init__(self, source: Source, target: Target, recipe: Recipe, tensors: Tensors, aligned: bool = True) -> None:
        check_arguments(recipe.arguments, tensors, recipe.public_names)
        self._source, self._target, self._recipe, self._aligned = source, target, recipe, aligned
        self._lead, *_ = tensors
        self._library = library = library_of(type(tensors[self._lead]))
        self._native = library.native and all(library_of(type(tensor)) is library for tensor in tensors.values())
        self._written = [
            x.name for x in recipe.arguments.tensors if x.written and x.name in tensors and not self._native
        ]
        wanted = recipe.results | recipe.temporaries
        self._made = [(name, *form) for name, form in wanted.items() if name not in tensors]
        self._names = [*tensors, *(name for name, _, _ in self._made)]
        self._checks_indices = os.environ.get(CHECK_VARIABLE, "0") not in ("", "0")
        self._current_stream = (lambda: 0) if target.is_host else library.stream_finder(target.ffi_device)
        self._results = itemgetter(*recipe.results) if recipe.results else lambda _: None
        self._unaligned: Plan | None = None
        self._steps: list[Step] = []
        self._launches: list[_Launch] = []

    def _load(self) -> list[_Launch]:
        self._steps = self._recipe.steps(self._aligned)
        self._launches = [self._prepared(step, self._names) for step in self._steps]
        return self._launches

    def _prepared(self, step: Step, given: Sequence[str]) -> _Launch:
        function = self._target.keeping_current_device(self._source.function(step.program, self._target))
        constants = step.constants | {"units": self._target.device.units, ABSENT: None}
        places = [*given, *(Scratch._fields if step.scratch else ()), *constants]
        names = (step.renamed.get(name, name) for name in step.program.arguments.names)
        in_order = itemgetter(*(places.index(name if name in places else ABSENT) for name in names))
        return _Launch(function, in_order, tuple(constants.values()), step.scratch)

    def __call__(self, tensors: Tensors, stream: Any = None) -> Any:
        library, target = self._library, self._target
        if stream is not None:
            if target.is_host:
                raise InputError("stream was given, but the tensors are on the CPU")
            with library.on_stream(target.ffi_device, stream_handle(stream)):
                return self(tensors)
        for name, shape, dtype in self._made:
            tensors[name] = library.empty(tensors[self._lead], shape, dtype, target)
        if self._checks_indices:
            self._check_indices(tensors)
        self._launch(tensors)
        if self._recipe.count:
            self._recipe.count()
        if not library.native:
            if library.waits:
                target.synchronize()
            for name, _, _ in self._made:
                tensors[name] = library.hand_over(tensors[name], tensors[self._lead])
        return self._results(tensors)

    def shortcut(self, given: Sequence[str]) -> Callable[..., Any] | None:
        """This plan with the least Python around it, for tensors passed by position, of which some may be None.

        It checks nothing: the kernel's own checks raise ValueError for any tensors that the plan does not fit.
        """
        steps = self._steps  # the long way has run it
        if not self._native or self._checks_indices or self._unaligned or len(steps) > 1 or not steps[0].scratch:
            return None
        names = [
            *(name if name in self._names[: len(self._names) - len(self._made)] else "none" for name in given),
            *(x[0] for x in self._made),
        ]
        function, in_order, constants, _ = self._prepared(steps[0], names)
        floats, words = steps[0].scratch
        forms, results = [made[1:] for made in self._made], itemgetter(*map(names.index, self._recipe.results))
        empty, target, scratch, current_stream = (
            self._library.empty,
            self._target,
            self._target.scratch,
            self._current_stream,
        )

        def run(tensors: tuple[Tensor, ...]) -> Any:
            for shape, dtype in forms:
                tensors += (empty(tensors[0], shape, dtype, target),)
            function(*in_order(tensors + scratch(current_stream(), floats, words) + constants))
            return results(tensors)

        if not (count := self._recipe.count):
            return run

        def counted(tensors: tuple[Tensor, ...]) -> Any:
            result = run(tensors)
            count()
            return result

        return counted

    def _launch(self, tensors: Tensors) -> None:
        launches, stream, target = self._launches or self._load(), self._current_stream(), self._target
        values = (tensors if self._native else self._lent(tensors)).values()
        try:
            for function, in_order, constants, scratch in launches:
                arguments = in_order((*values, *(target.scratch(stream, *scratch) if scratch else ()), *constants))
                if self._native or target.is_host:
                    function(*arguments)
                else:
                    with tvm_ffi.use_raw_stream(target.ffi_device, stream):
                        function(*arguments)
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
            if name in self._written:
                check_is_writable(self._public(name), tensor)
            lent[name] = lend(self._public(name), tensor)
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
        elif self._aligned and ALIGNED_ROWS in rejection:
            self._unaligned = self._unaligned or Plan(self._source, self._target, self._recipe, tensors, aligned=False)
            self._unaligned._launch(tensors)
        else:
            self._check_indices(tensors)
            raise InputError(rejection)

    def _check_indices(self, tensors: Tensors) -> None:
        if self._recipe.check_indices:
            lent = self._lent(tensors)
            self._recipe.check_indices(tensors, lambda name: self._target.download(lent[name]).astype("int64"))
