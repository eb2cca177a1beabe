"""The library of a bundle whose kernels are launched from Python: its binaries in one zip file."""

import io
import platform
import zipfile
from collections.abc import Sequence
from pathlib import Path

import tvm_ffi

from attn_tune.errors import InputError
from attn_tune.targets.binary import Binary
from attn_tune.targets.target import Target

SUFFIX = ".zip"


def _host() -> str:
    return f"{platform.system()} on {platform.machine()}"


def archive_of(binaries: Sequence[Binary]) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.comment = _host().encode()
        for binary in binaries:
            for suffix, part in (("o", binary.host_object), ("bin", binary.device_module)):
                # A ZipInfo has no date, so the same kernels give the same file.
                archive.writestr(zipfile.ZipInfo(f"{binary.symbol}.{suffix}"), part, zipfile.ZIP_DEFLATED)
    return data.getvalue()


class Archive:
    """Stands for a module of tvm-ffi. A kernel is loaded when it is first asked for."""

    def __init__(self, path: Path, target: Target) -> None:
        self._archive, self._target = zipfile.ZipFile(io.BytesIO(path.read_bytes())), target
        self._loaded: dict[str, tvm_ffi.Function] = {}
        if (built_on := self._archive.comment.decode()) != _host():
            raise InputError(f"{path} has host code for {built_on}; this machine is {_host()}")

    def implements_function(self, symbol: str) -> bool:
        return f"{symbol}.o" in self._archive.namelist()

    def __getitem__(self, symbol: str) -> tvm_ffi.Function:
        if symbol not in self._loaded:
            host, device = (self._archive.read(f"{symbol}.{suffix}") for suffix in ("o", "bin"))
            self._loaded[symbol] = self._target.load(Binary(symbol, host, device, ""))
        return self._loaded[symbol]
