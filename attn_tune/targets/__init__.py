"""Where kernels run. Finding a device and loading a kernel need only TVM's runtime; compiling imports TVM."""

import importlib
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from attn_tune.errors import TargetUnavailableError
from attn_tune.problem.fields import one_of

if TYPE_CHECKING:
    from attn_tune.targets.target import Target


class Backend(NamedTuple):
    package: str  # has compiler_version, device.open_device and compiler.compile_program
    dlpack_devices: tuple[int, ...]  # the host has two: plain and pinned memory


# From the fastest kind of device to the slowest.
BACKENDS = {"cuda": Backend("attn_tune.targets.cuda", (2,)), "llvm": Backend("attn_tune.targets.llvm", (1, 3))}
ALIASES = {"cpu": "llvm"}


def target_name(name: str) -> str:
    return ALIASES.get(one_of("target", name, [*BACKENDS, *ALIASES]), name)


def open_target(name: str | None = None, index: int = 0) -> "Target":
    """With no name, the best device present."""
    if name is not None:
        return _open(target_name(name), index)
    *accelerators, host = BACKENDS
    for accelerator in accelerators:
        try:
            return _open(accelerator, index)
        except TargetUnavailableError:
            continue
    return _open(host, index)


@cache
def _open(name: str, index: int) -> "Target":
    return importlib.import_module(f"{BACKENDS[name].package}.device").open_device(index)
