"""What a WebGPU bundle holds for a browser: WGSL, each kernel's host code, the dispatch table and the loader."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path
from typing import Any

from attn_tune.export.contents import bundle_programs, bundle_table
from attn_tune.kernels.addresses import GATHERED, OFFSET_BITS
from attn_tune.kernels.families import tiling_of
from attn_tune.kernels.family import LONG_ROWS, ROWS_WEIGHT
from attn_tune.kernels.programs import Attention, MergeStates, Program, Scatter
from attn_tune.kernels.signatures.unpack import TYPE_CODES
from attn_tune.measure.builders import Builders
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.spec import Spec
from attn_tune.runtime.table import Table, position
from attn_tune.space.config import RUN_TIME_KNOBS
from attn_tune.space.device import Device
from attn_tune.store.cache import KernelCache
from attn_tune.store.results import Result
from attn_tune.targets.binary import Binary
from attn_tune.targets.compiling import symbol_of
from attn_tune.targets.device_code import DeviceCode
from attn_tune.targets.webgpu import LEAST_SHARED_BYTES, PLAIN_ARCH

LOADER, DISPATCH, KERNELS = "attn_tune.js", "dispatch.json", "kernels"


def browser_files(specs: Iterable[Spec], known: Table) -> dict[str, bytes]:
    """A page meets other GPUs than the tuned one, so a second table needs nothing beyond WebGPU's least."""
    specs = [spec for spec in specs if not (spec.batch_invariant or spec.prefix_part)]  # those take several kernels
    plain = replace(known.device, arch=PLAIN_ARCH, lanes=1, shared_bytes=LEAST_SHARED_BYTES)
    files, tables = dict[str, bytes](), []
    for device in dict.fromkeys((known.device, plain)):
        table = known if device == known.device else Table(device, known.results, known.fingerprint, known.times_beside)
        results = bundle_table(specs, table, aligned_only=True)
        programs = list(filter(_is_served, bundle_programs(results)))
        with Builders(device) as builders:
            for program, build in [(program, builders.build(program)) for program in programs]:
                KernelCache().put(binary := build.result())
                files |= _kernel_files(program, binary, device)
        rows = [_attention_row(result, device) for result in results]
        rows += [_row(program, device) for program in programs if not isinstance(program, Attention)]
        tables.append({"units": device.units, "lanes": device.lanes, "shared_bytes": device.shared_bytes, "rows": rows})
    constants = {"long_rows": LONG_ROWS, "rows_weight": ROWS_WEIGHT, "offset_bits": OFFSET_BITS, "gathered": GATHERED}
    dtypes = {name: [code, item_bytes(name)] for name, (code, *_) in TYPE_CODES.items()}
    dispatch = json.dumps(constants | {"dtypes": dtypes, "tables": tables}).encode()
    return files | {LOADER: (resources.files("attn_tune.export") / LOADER).read_bytes(), DISPATCH: dispatch}


def remove_replaced(folder: Path, written: Iterable[Path]) -> None:
    """The kernels of an earlier export, known by the form of their names."""
    for file in set(folder.glob(f"{KERNELS}/*_{'[0-9a-f]' * 24}*")).difference(written):
        file.unlink()


def _is_served(program: Program) -> bool:
    if isinstance(program, Scatter):
        return not program.q_heads
    return not (isinstance(program, MergeStates) and program.parts)


def _kernel_files(program: Program, binary: Binary, device: Device) -> dict[str, bytes]:
    code, arguments = DeviceCode.from_bytes(binary.device_module), program.arguments
    exports = {
        "tensors": [tensor.name for tensor in arguments.tensors],
        "numbers": arguments.scalars,
        "kernels": {kernel.name: kernel.parameters for kernel in code.kernels},
    }
    script = "".join(f"export const {name} = {json.dumps(value)};\n" for name, value in exports.items()) + code.script
    directive = "enable subgroups;\n" * (device.lanes > 1)  # which wgpu does not take
    sources = {f"{kernel.name}.wgsl": directive + kernel.source for kernel in code.kernels}
    return {f"{KERNELS}/{name}": text.encode() for name, text in (sources | {f"{binary.symbol}.js": script}).items()}


def _row(program: Program, device: Device) -> dict[str, Any]:
    fields = asdict(program.spec if isinstance(program, Attention) else program)
    pages = {f"page_{name.removeprefix('page_')}": x for name, x in (fields.pop("pages", None) or {}).items()}
    return {"spec": {"program": type(program).__name__} | fields | pages, "kernel": symbol_of(program, device)}


def _attention_row(result: Result, device: Device) -> dict[str, Any]:
    knobs = {name: result.config.knobs[name] for name in RUN_TIME_KNOBS}
    scratch = tiling_of(result.spec, device, result.config).scratch_size(knobs["partitions"], 1, False)
    details = {"position": position(result.spec, result.shape), "knobs": knobs, "scratch": scratch}
    return _row(Attention(result.spec, result.config), device) | details
