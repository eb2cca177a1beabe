"""Compiled kernels on disk, under names that cover all that their code depends on. Any of them may be deleted."""

import io
import logging
import zipfile
import zlib
from functools import cache
from pathlib import Path

from attn_tune.store.atomic import write_atomically
from attn_tune.store.places import cache_folder
from attn_tune.targets.binary import Binary

PARTS = ("host.o", "device.bin", "source.txt")


class KernelCache:
    def __init__(self) -> None:
        self._folder = cache_folder() / "kernels"

    def get(self, symbol: str) -> Binary | None:
        """A damaged entry, which the archive's checksums reveal, counts as absent."""
        try:
            with zipfile.ZipFile(self._folder / f"{symbol}.zip") as archive:
                host, device, source = map(archive.read, PARTS)
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return None
        return Binary(symbol, host, device, source.decode())

    def put(self, binary: Binary) -> None:
        """Serving goes on without a writable cache."""
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            parts = binary.host_object, binary.device_module, binary.source.encode()
            for name, part in zip(PARTS, parts, strict=True):
                archive.writestr(name, part)
        try:
            write_atomically(self._folder / f"{binary.symbol}.zip", data.getvalue())
        except OSError as error:
            _warn_once(self._folder, error.strerror)


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logging.getLogger("attn_tune").warning(
        "attn-tune cannot keep kernels in %s (%s); each process compiles anew", folder, cause
    )
