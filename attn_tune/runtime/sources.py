"""Where a dispatcher gets its configs and its kernels."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import tvm_ffi

from attn_tune.errors import InputError
from attn_tune.kernels.programs import Program
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.runtime.libraries import Tensor
from attn_tune.runtime.portfolio import Portfolio
from attn_tune.runtime.table import Choice, Table, default_choice, most_alike, refusals
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.store.cache import KernelCache
from attn_tune.store.places import database_path
from attn_tune.store.results import Result, shipped_results
from attn_tune.targets import BACKENDS, open_target
from attn_tune.targets.binary import Binary
from attn_tune.targets.compiling import compile_program, fingerprint, symbol_of
from attn_tune.targets.forks import lock_that_forks_await
from attn_tune.targets.target import Target

if TYPE_CHECKING:
    from attn_tune.store.database import Database


log = logging.getLogger("attn_tune")
# Never unloaded: a captured graph may hold a kernel after its dispatcher is gone.
_loaded: dict[tuple[str, Target], tvm_ffi.Function] = {}
_loading = lock_that_forks_await()


class Source(ABC):
    is_recorded = True  # by ATTN_TUNE_RECORD

    def target_for(self, tensor: Tensor) -> Target:
        try:
            kind, index = tensor.__dlpack_device__()
        except AttributeError:
            raise InputError(f"a {type(tensor).__name__} has no memory; call attn-tune outside jax.jit") from None
        except (ValueError, BufferError) as error:
            raise InputError(f"the tensors are on a device that DLPack does not know: {error}") from None
        for name, backend in BACKENDS.items():
            if kind in backend.dlpack_devices:
                return open_target(name, index)
        raise InputError(
            f"the tensors are on a device of DLPack type {int(kind)}; the targets are {', '.join(BACKENDS)}"
        )

    @abstractmethod
    def choose(self, spec: Spec, shape: Shape, device: Device) -> Choice: ...

    def serve(self, spec: Spec, shape: Shape, device: Device) -> Config:
        """The choice for a call that is about to run."""
        config = self.choose(spec, shape, device).config
        _warn_of_fallback(spec, device, config.family)
        return config

    def function(self, program: Program, target: Target) -> tvm_ffi.Function:
        key = program.key, target
        if key not in _loaded:
            binary = binary_of(program, target.device)
            with _loading:
                if key not in _loaded:
                    _loaded[key] = target.load(binary)
        return _loaded[key]

    def portfolio(self, spec: Spec, device: Device) -> Portfolio | None:
        """The table that serves every shape of the spec, if there is one to compile ahead."""
        return None

    def forget_choices(self) -> None:  # noqa: B027
        """Drops what was read of results that may have changed."""


def binary_of(program: Program, device: Device) -> Binary:
    """From the cache on disk, or else compiled and put there."""
    kernels = KernelCache()
    if (binary := kernels.get(symbol_of(program, device))) is None:
        kernels.put(binary := compile_program(program, device))
    return binary


@cache
def _warn_of_fallback(spec: Spec, device: Device, family: str) -> None:
    if why := refusals(spec, device):
        log.warning("attn-tune runs %s on the %s family: %s", spec, family, why)


class Tuned(Source):
    """The user's winners, then the shipped ones, then defaults. Kernels are compiled on first use."""

    def __init__(self, db: Path | None) -> None:
        self._path = database_path(db)
        self._tables: dict[tuple[Device, Spec | None], Table] = {}
        self._portfolios: dict[tuple[Spec, Device], Portfolio] = {}

    def table(self, device: Device, like: Spec | None = None) -> Table:
        """With `like`, it reads only the winners of the specs that are most like that one."""
        key = device, like
        if (table := self._tables.get(key)) is None:
            alike = self._specs_like(like, device) if like else None
            results = [winner.result for winner in self._read(lambda database: database.winners(device, alike))]
            histories = cache(lambda spec, builds: self._read(lambda x: x.histories(device, [spec], builds=builds)))

            def times_beside(result: Result, builds: frozenset[Config]) -> dict[Config, float]:
                """Read only for a spec with too many winners."""
                own = (history for history in histories(result.spec, builds) if history.is_of(result))
                return {trial.config: trial.time_us for history in own for trial in history.trials if trial.time_us}

            table = Table(device, [*results, *shipped_results(device)], fingerprint(device.target), times_beside)
            self._tables[key] = table
        return table

    def _specs_like(self, spec: Spec, device: Device) -> list[Spec]:
        return most_alike(spec, self._read(lambda database: database.specs(device, spec.head_dim, spec.group)))

    def _read[Record](self, query: Callable[["Database"], list[Record]]) -> list[Record]:
        if not self._path.exists():
            return []
        from attn_tune.store.database import Database  # a bundle is served by a Python that lacks SQLite too

        with Database.reading(self._path) as database:
            return query(database)

    def portfolio(self, spec: Spec, device: Device) -> Portfolio | None:
        if spec.batch_invariant or not (table := self.table(device, spec)).usable(spec):
            return None
        if (portfolio := self._portfolios.get((spec, device))) is None:
            portfolio = self._portfolios[spec, device] = Portfolio(table, spec)
        return portfolio

    def choose(self, spec: Spec, shape: Shape, device: Device) -> Choice:
        portfolio = self.portfolio(spec, device)
        return portfolio.choose(shape) if portfolio else default_choice(spec, shape, device)

    def forget_choices(self) -> None:
        self._tables.clear()
        self._portfolios.clear()


class Pinned(Source):
    """One target, and one config or else the defaults, whatever was tuned. For measuring and checking."""

    is_recorded = False

    def __init__(
        self, target: Target, config: Config | None = None, load: Callable[[Program], tvm_ffi.Function] | None = None
    ) -> None:
        self._target, self._config, self._load = target, config, load

    def target_for(self, tensor: Tensor) -> Target:
        return self._target

    def choose(self, spec: Spec, shape: Shape, device: Device) -> Choice:
        return (
            Choice(self._config, "pinned", "it was asked for") if self._config else default_choice(spec, shape, device)
        )

    def serve(self, spec: Spec, shape: Shape, device: Device) -> Config:
        return self.choose(spec, shape, device).config

    def function(self, program: Program, target: Target) -> tvm_ffi.Function:
        return self._load(program) if self._load else super().function(program, target)
