"""The decision table as C, for native/dispatch.c."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from typing import Any

from attn_tune.export.c_text import c_array, c_braces, c_defines, c_string
from attn_tune.kernels.families import tiling_of
from attn_tune.kernels.family import LONG_ROWS, ROWS_WEIGHT
from attn_tune.kernels.programs import Attention, Program, Scatter
from attn_tune.problem.dtypes import FP8
from attn_tune.problem.spec import ALIGNMENT_BYTES, KV_LAYOUTS, LAYOUTS, MASK_DTYPES, PAGE_LISTS, Spec
from attn_tune.runtime.table import position
from attn_tune.space.config import RUN_TIME_KNOBS
from attn_tune.space.device import Device
from attn_tune.store.results import Result
from attn_tune.targets.compiling import symbol_of

WORDS = ("absent", "unknown", *MASK_DTYPES, FP8, *LAYOUTS, *KV_LAYOUTS, *PAGE_LISTS)
SUPPLIED = ("partials", "counters", "units", *RUN_TIME_KNOBS)  # by the library, not its caller
# The tensors and floats of attn_tune.h.
TENSORS = (
    "q k v out lse q_indptr kv_indptr page_table page_indptr kv_lens kv_starts kv_ends sinks alibi_slopes mask "
    "mask_lens rope_turns q_positions kv_offsets k_scales v_scales k_pages v_pages slots"
)
FLOATS = "scale softcap k_scale v_scale rope_factor"
END = "{0}"


def compiled_table(device: Device, results: Sequence[Result], programs: Sequence[Program]) -> str:
    """Leaves out the specs whose calls take several kernels."""
    results = [result for result in results if not (result.spec.batch_invariant or result.spec.prefix_part)]
    appends = [program for program in programs if isinstance(program, Scatter) and not program.q_heads]
    symbols = {symbol_of(x, device): x for x in (*(Attention(x.spec, x.config) for x in results), *appends)}
    attention = [
        (asdict(spec), [_attention_row(result, device) for result in results if result.spec == spec])
        for spec in dict.fromkeys(result.spec for result in results)
    ]
    append = [(_append_spec(program), [c_braces(_kernel(program, device))]) for program in appends]
    scratch = [
        tiling_of(x.spec, device, x.config).scratch_size(x.config.knobs["partitions"], 1, False) for x in results
    ]
    constants = c_defines(
        ALIGNMENT_BYTES=ALIGNMENT_BYTES,
        LONG_ROWS=LONG_ROWS,
        ROWS_WEIGHT=ROWS_WEIGHT,
        MOST_ARGUMENTS=max(len(program.arguments.names) for program in programs),
        FLOATS_PER_UNIT=max((-(-floats // device.units) for floats, _ in scratch), default=0),
        WORDS_PER_UNIT=max((-(-words // device.units) for _, words in scratch), default=0),
    )
    given = dict.fromkeys(TENSORS.split(), "tensor") | dict.fromkeys(FLOATS.split(), "float32")
    parts = [constants, *_spec_type(), _arguments("GIVEN", given)]
    for symbol, program in symbols.items():
        kinds = {tensor.name: "tensor" for tensor in program.arguments.tensors} | program.arguments.scalars
        parts += [f"int __tvm_ffi_{symbol}(void *, const TVMFFIAny *, int32_t, TVMFFIAny *);\n"]
        parts += [_arguments(f"{symbol}_arguments", kinds)]
    return "".join([*parts, *_table("ATTENTION", attention), *_table("APPEND", append)])


def _spec_type() -> Iterator[str]:
    kinds = {field.name: "f" if field.type is bool else "n" if field.type is int else "w" for field in fields(Spec)}
    yield f"enum {c_braces(f'WORD_{word}' for word in WORDS)};\n"
    yield c_array("const char *const WORDS", (f'"{word}"' for word in WORDS))
    yield f"typedef struct {{ int32_t {', '.join(kinds)}; }} Spec;\n"
    yield "typedef struct { Spec spec; const Row *rows; } Entry;\n"
    named = (f"{{\"{name}\", '{kind}'}}" for name, kind in kinds.items())
    yield c_array("const struct { const char *name; char kind; } FIELDS", named)
    yield f"static const Spec DEFAULT_SPEC = {_spec({})};\n"


def _spec(values: Mapping[str, Any]) -> str:
    given = (values.get(field.name, None if field.default is MISSING else field.default) for field in fields(Spec))
    return c_braces(WORDS.index(x) if isinstance(x, str) else int(x or 0) for x in given)


def _append_spec(program: Scatter) -> dict[str, Any]:
    assert program.pages is not None
    pages = {
        "kv_dtype": program.pages.dtype,
        "kv_layout": program.pages.kv_layout,
        "page_size": program.pages.page_size,
    }
    return asdict(program) | pages | {"layout": "paged"}


def _arguments(array: str, kinds: Mapping[str, str]) -> str:
    entries = (
        f'{{"{name}", {kind.upper()}, offsetof(Values, {"" if name in SUPPLIED else "call."}{name})}}'
        for name, kind in kinds.items()
    )
    return c_array(f"const Argument {array}", [*entries, END])


def _kernel(program: Program, device: Device) -> list[str]:
    symbol = symbol_of(program, device)
    return [f"__tvm_ffi_{symbol}", f"{symbol}_arguments"]


def _attention_row(result: Result, device: Device) -> str:
    at = c_braces(x.hex() for x in position(result.spec, result.shape))
    knobs = (f".{name} = {result.config.knobs[name]}" for name in RUN_TIME_KNOBS)
    return c_braces([*_kernel(Attention(result.spec, result.config), device), c_string(str(result.config)), at, *knobs])


def _table(name: str, entries: Sequence[tuple[Mapping[str, Any], list[str]]]) -> Iterator[str]:
    for index, (_, rows) in enumerate(entries):
        yield c_array(f"const Row {name}_{index}", [*rows, END])
    yield c_array(f"const Entry {name}", [*(f"{{{_spec(x)}, {name}_{i}}}" for i, (x, _) in enumerate(entries)), END])
