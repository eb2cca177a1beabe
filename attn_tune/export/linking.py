"""Links binaries into one shared library, which tvm-ffi can load and a C program can link."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import tvm_ffi.libinfo

from attn_tune.errors import AttnTuneError, InputError, TargetUnavailableError
from attn_tune.export.c_text import c_defines, c_string
from attn_tune.export.cubins import compiled_kernels
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.cuda import INSTALL
from attn_tune.targets.llvm.device import X86_LEVELS

NATIVE = resources.files("attn_tune.export") / "native"
HEADER, CMAKE_CONFIG = "attn_tune.h", "attn_tune-config.cmake"
NEEDS = {"cuda": "tvm_ffi", "llvm": "tvm_runtime tvm_ffi"}  # the libraries that a program links beside a bundle's
# The C compilers' names for features, where they are not NumPy's in lower case. Not all know F16C, which AVX2 implies.
FEATURES = {"FMA3": "fma", "F16C": "avx2"}


def find_compiler() -> list[str]:
    names = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    for command in map(shlex.split, names):
        if shutil.which(command[0]):
            return command
    raise InputError(
        f"exporting a library needs a C compiler to link it, and {' or '.join(names)} was not found; "
        "install one, set CC, or use --format json or --format source"
    )


def _device_source(device: Device, binaries: Sequence[Binary]) -> str:
    source = c_defines(BUILT_FOR=c_string(f"{device.name[:200]} ({device.arch[:50]})"))
    if device.target == "cuda":
        limits = c_defines(CAPABILITY=device.capability, SHARED_BYTES=device.shared_bytes)
        return source + limits + compiled_kernels(binaries)
    features = X86_LEVELS[device.arch][0] if device.arch in X86_LEVELS else ()
    checks = (f'__builtin_cpu_supports("{FEATURES.get(name, name.lower())}")' for name in features)
    return source + c_defines(HAS_INSTRUCTIONS=" && ".join(checks) or 1)


def header_folders(target: str) -> list[str]:
    folders = [tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()]
    if target != "cuda":
        return folders
    from cuda.pathfinder import find_nvidia_header_directory

    if (cuda := find_nvidia_header_directory("cudart")) is None:
        raise TargetUnavailableError(f"exporting a CUDA library needs cuda.h; {INSTALL}")
    return [*folders, cuda]


def link(compiler: list[str], device: Device, binaries: Sequence[Binary], table: str) -> bytes:
    """`table` is the compiled table's source."""
    with tempfile.TemporaryDirectory() as folder, resources.as_file(NATIVE) as native:
        objects = {f"{binary.symbol}.o": binary.host_object for binary in binaries}
        generated = {"table.inc": table.encode(), "device.inc": _device_source(device, binaries).encode()}
        for name, data in (objects | generated).items():
            Path(folder, name).write_bytes(data)
        sources = [str(native / name) for name in ("dispatch.c", f"{device.target}.c")]
        flags = ["-std=gnu11", "-O2", "-ffp-contract=off", *(f"-I{x}" for x in (".", *header_folders(device.target)))]
        flags += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        command = [
            *compiler,
            "-shared",
            "-fPIC",
            *flags,
            "-o",
            "kernels.so",
            *sources,
            *objects,
            "-lm",
            "-ldl",
            "-pthread",
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise AttnTuneError(f"{compiler[0]} could not link the library: {done.stderr[-2000:]}")
        return Path(folder, "kernels.so").read_bytes()


def files_for_c(library: str, target: str) -> dict[str, bytes]:
    config = (NATIVE / f"{CMAKE_CONFIG}.in").read_text()
    for name, value in {"LIBRARY": library, "NEEDS": NEEDS[target], "TARGET": target}.items():
        config = config.replace(f"@{name}@", value)
    return {HEADER: (NATIVE / HEADER).read_bytes(), CMAKE_CONFIG: config.encode()}
