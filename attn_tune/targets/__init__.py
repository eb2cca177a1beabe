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


BACKENDS = {
    name: Backend(f"attn_tune.targets.{name}", dlpack_devices)
    for name, dlpack_devices in (
        ("cuda", (2,)),
        ("llvm", (1, 3)),
        ("webgpu", (15,)),
        ("opencl", (4,)),
        ("rocm", (10,)),
        ("metal", (8,)),
    )
}
ALIASES = {"cpu": "llvm"}


def target_name(name: str) -> str:
    return ALIASES.get(one_of("target", name, [*BACKENDS, *ALIASES]), name)


def open_target(name: str | None = None, index: int = 0) -> "Target":
    """With no name, an NVIDIA GPU or else the CPU. The other targets' devices may be emulated, and slower than it."""
    if name is not None:
        return _open(target_name(name), index)
    try:
        return _open("cuda", index)
    except TargetUnavailableError:
        return _open("llvm", index)


@cache
def _open(name: str, index: int) -> "Target":
    return importlib.import_module(f"{BACKENDS[name].package}.device").open_device(index)
