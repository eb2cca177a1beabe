"""Writes the three formats."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.export.browser import browser_files, remove_replaced
from attn_tune.export.compiled_table import compiled_table
from attn_tune.export.contents import bundle_programs, bundle_table
from attn_tune.export.linking import files_for_c, find_compiler, link
from attn_tune.kernels.families import tiling_of
from attn_tune.kernels.programs import Attention, Program
from attn_tune.kernels.simt.rules import PORTABLE_TARGETS
from attn_tune.measure.builders import Builders
from attn_tune.problem.spec import Spec
from attn_tune.runtime.bundle import MANIFEST, described
from attn_tune.runtime.table import Table
from attn_tune.space.device import Device
from attn_tune.store.atomic import write_atomically
from attn_tune.store.cache import KernelCache
from attn_tune.store.results import Result, results_document
from attn_tune.targets import archive
from attn_tune.targets.compiling import fingerprint, symbol_of

TABLE = "table.json"
SOURCE_SUFFIXES = {"cuda": "cu", "llvm": "ll", "webgpu": "wgsl", "opencl": "cl", "rocm": "ll", "metal": "metal"}


def export(
    folder: Path, form: str, specs: Iterable[Spec], known: Table, splits: Sequence[Mapping[str, Any]] = ()
) -> list[Path]:
    """Returns the files written. Other files in the folder are left alone, but for a library that this one replaces."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; the output must be a folder")
    device, specs = known.device, list(specs)
    compiler = find_compiler() if form == "library" and device.target not in PORTABLE_TARGETS else []
    results = bundle_table(specs, known, aligned_only=device.target == "llvm")
    programs, document = bundle_programs(results, splits), results_document(device, results)
    if form == "json":
        return _write(folder, {TABLE: _encoded(document)})
    with Builders(device) as builders:
        binaries = [build.result() for build in [builders.build(program) for program in programs]]
    for binary in binaries:
        KernelCache().put(binary)
    document |= _kernels(device, document["table"], results, programs)
    if form == "source":
        sources = {f"{binary.symbol}.{SOURCE_SUFFIXES[device.target]}": binary.source.encode() for binary in binaries}
        return _write(folder, sources | {TABLE: _encoded(document)})
    if device.target in PORTABLE_TARGETS:
        for_pages = browser_files(specs, known) if device.target == "webgpu" else {}
        written = _write_bundle(folder, document, archive.archive_of(binaries), archive.SUFFIX, lambda _: for_pages)
        remove_replaced(folder, written)
        return written
    library = link(compiler, device, binaries, compiled_table(device, results, programs))
    return _write_bundle(folder, document, library, ".so", lambda name: files_for_c(name, device.target))


def _write_bundle(
    folder: Path, document: dict[str, Any], library: bytes, suffix: str, beside: Callable[[str], dict[str, bytes]]
) -> list[Path]:
    """The library is named by its content and the manifest comes last, so a reader never sees half of an update."""
    digest, replaced = hashlib.sha256(library).hexdigest(), _library_in(folder)
    name = f"libattn_tune-{digest[:12]}{suffix}"
    manifest = _encoded(document | {"library": {"file": name, "sha256": digest}})
    written = _write(folder, {name: library, **beside(name), MANIFEST: manifest})
    if replaced and replaced not in written:
        replaced.unlink(missing_ok=True)
    return written


def _library_in(folder: Path) -> Path | None:
    if not (folder / MANIFEST).exists():
        return None
    try:
        return folder / Path(json.loads((folder / MANIFEST).read_bytes())["library"]["file"]).name
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder / MANIFEST} is not a bundle's manifest; move it, or export to another folder"
        ) from None


def _kernels(
    device: Device, rows: list[dict[str, Any]], results: Sequence[Result], programs: Sequence[Program]
) -> dict[str, Any]:
    """What a caller in another language needs: each row's kernel and scratch, and each kernel's arguments."""
    table = [
        row
        | {
            "kernel": symbol_of(Attention(result.spec, result.config), device),
            "floats_per_partition": tiling_of(result.spec, device, result.config).partial_floats,
        }
        for row, result in zip(rows, results, strict=True)
    ]
    kernels = {symbol_of(x, device): {"program": x.to_json(), "arguments": described(x.arguments)} for x in programs}
    return {"fingerprint": fingerprint(device.target), "table": table, "kernels": kernels}


def _encoded(document: dict[str, Any]) -> bytes:
    """A line for each row of the table and each kernel."""

    def lines(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in value) + "\n ]"
        if isinstance(value, dict) and all(isinstance(entry, dict) for entry in value.values()):
            return (
                "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items()) + "\n }"
            )
        return json.dumps(value)

    return (
        "{\n" + ",\n".join(f" {json.dumps(key)}: {lines(value)}" for key, value in document.items()) + "\n}\n"
    ).encode()


def _write(folder: Path, files: dict[str, bytes]) -> list[Path]:
    try:
        for name, data in files.items():
            write_atomically(folder / name, data)
    except OSError as error:
        raise AttnTuneError(f"cannot write to {folder}: {error.strerror}") from None
    return [folder / name for name in files]
