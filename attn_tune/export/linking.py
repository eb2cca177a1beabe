"""Links binaries into one shared library that tvm-ffi loads."""

import os
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.targets.binary import Binary

LINE_BYTES = 1024
ESCAPES = [f"\\{byte:03o}" for byte in range(256)]


def find_compiler() -> list[str]:
    names = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    for command in map(shlex.split, names):
        if shutil.which(command[0]):
            return command
    raise InputError(
        f"exporting a library needs a C compiler to link it, and {' or '.join(names)} was not found; "
        "install one, set CC, or use --format json or --format source"
    )


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _imports(target: str, modules: Sequence[bytes]) -> bytes:
    """tvm-ffi's form of a library's imports: their tree in CSR form, then each module's kind and bytes."""

    def array(values: Sequence[int]) -> bytes:
        return struct.pack(f"<{1 + len(values)}Q", len(values), *values)

    tree = array([0, *[len(modules)] * (len(modules) + 1)]) + array(range(1, len(modules) + 1))
    return _sized(tree + _sized(b"_lib") + b"".join(_sized(target.encode()) + _sized(module) for module in modules))


def _c_array(name: str, data: bytes) -> str:
    lines = (
        "".join(ESCAPES[byte] for byte in data[start : start + LINE_BYTES]) for start in range(0, len(data), LINE_BYTES)
    )
    return f"const char {name}[] __attribute__((aligned(8))) =\n" + "\n".join(f'"{line}"' for line in lines) + ";\n"


def link(compiler: list[str], target: str, binaries: Sequence[Binary]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        files = {f"{binary.symbol}.o": binary.host_object for binary in binaries}
        if modules := [binary.device_module for binary in binaries if binary.device_module]:
            files["imports.c"] = _c_array("__tvm_ffi__library_bin", _imports(target, modules)).encode()
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        late_binding = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        command = [*compiler, "-shared", "-fPIC", *late_binding, "-o", "kernels.so", *files, "-lm"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise AttnTuneError(f"{compiler[0]} could not link the library: {done.stderr[-2000:]}")
        return Path(folder, "kernels.so").read_bytes()
