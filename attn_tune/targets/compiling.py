"""From a program to a binary, for any device, present or not. TVM is imported on first use."""

import hashlib
import importlib
from functools import cache
from importlib import metadata
from pathlib import Path

from attn_tune import kernels
from attn_tune.errors import AttnTuneError, CompileError, TargetUnavailableError
from attn_tune.kernels.families import outside_sources
from attn_tune.kernels.programs import Program
from attn_tune.space.device import Device
from attn_tune.targets import BACKENDS
from attn_tune.targets.binary import Binary
from attn_tune.targets.forks import lock_that_forks_await

_one_at_a_time = lock_that_forks_await()  # TVM's registries and the environment are shared


@cache
def fingerprint(target: str) -> str:
    """Changes with the generators' source and the compilers' versions, and so with any kernel's code."""
    backend = importlib.import_module(BACKENDS[target].package)
    assert backend.__file__ is not None
    root = Path(kernels.__file__).parent
    files = [
        *(file for file in root.rglob("*.py") if target == "llvm" or not _is_for_cpus(file.relative_to(root))),
        *outside_sources(),
        Path(__file__).with_name("lowering.py"),
        Path(__file__).with_name("portable.py"),
        *(file for name in ("compiler.py", "compiler/*.py") for file in Path(backend.__file__).parent.glob(name)),
    ]
    digest = hashlib.sha256(f"{metadata.version('apache-tvm')} {backend.compiler_version()}".encode())
    for file in sorted(files):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _is_for_cpus(file: Path) -> bool:
    return "cpu" in file.with_suffix("").parts


def is_current(target: str, measured_with: str) -> bool:
    """Whether a time with this fingerprint is of the code that would be built here today."""
    try:
        return target in BACKENDS and fingerprint(target) == measured_with
    except TargetUnavailableError:
        return False


def symbol_of(program: Program, device: Device) -> str:
    """Names all that the code depends on, and so also addresses it in the cache."""
    identity = (program.key, device.arch, device.lanes, fingerprint(device.target))
    return f"{type(program).__name__.lower()}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}"


def compile_program(program: Program, device: Device) -> Binary:
    with _one_at_a_time:
        compiler = importlib.import_module(f"{BACKENDS[device.target].package}.compiler")
        try:
            return compiler.compile_program(program, device, symbol_of(program, device))
        except AttnTuneError:
            raise
        except Exception as error:
            raise CompileError(f"{program.key} did not compile for {device.arch}: {error}") from error
