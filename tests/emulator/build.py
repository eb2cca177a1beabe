"""From CUDA source to a function that the emulated machine can launch."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from emulator.tensor_maps import TensorMap

HERE = Path(__file__).parent
MACHINE_FLAGS = ("-O2", "-fcf-protection=none", "-U_FORTIFY_SOURCE")
CHECKS = "thread,signed-integer-overflow,integer-divide-by-zero,shift-exponent"  # machine.cpp has their hooks
# Each with its flag against hooks on calls. Clang takes less than half the time over a kernel.
COMPILERS = {"clang++-22": "-fno-sanitize-thread-func-entry-exit", "g++": "--param=tsan-instrument-func-entry-exit=0"}
COMPILER = next(filter(shutil.which, COMPILERS), None)
KERNEL_FLAGS = ("-O0", f"-fsanitize={CHECKS}", COMPILERS.get(COMPILER))
ASSEMBLY = re.compile(r'asm volatile\("(\S+?)(?: (.*?))?;" :(.*)\);')
SCALARS = {"int": ctypes.c_int32, "uint": ctypes.c_uint32, "int64_t": ctypes.c_int64, "float": ctypes.c_float}
PARAMETER_TYPES = SCALARS | {"CUtensorMap": TensorMap}
FENCES = ("fence.proxy.async", "fence.mbarrier_init", "fence.acq_rel.gpu")
NO_EFFECT = ("setmaxnreg.", *FENCES, "prefetch.tensormap", "cp.async.bulk.prefetch")
TENSOR_COPY = re.compile(r"cp\.async\.bulk\.tensor\.(\d)d\.shared::\w+\.global(\.tile)?\.mbarrier::complete_tx.*")
WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2")
# What is not one plain instruction is first made so, or replaced.
REWRITES = {
    r'asm volatile\("" :.*?\);': "",
    r'asm volatile\(\s+"[^:]*elect\.sync[\s\S]*?\)\);': "pred = elect_one();",
    r'asm volatile\(\s+"[^)]*mbarrier\.try_wait[\s\S]*?"memory"\);': "mbarrier_wait(barrier_addr_int, phase);",
    r'(asm volatile\(")\{ \.reg \.pred p; setp.*?; @p (.*); \}"': r'if (__pred) \1\2;"',
    r'\{ \.reg \.pred ps0; setp\.ne\.b32 ps0, (%\d+), 0; (.*)ps0(.*); \}"': r'\2\1\3;"',
    r"uint32_t (__a\d)(?=.*__b_desc)": r"uint32_t& \1",
    r"const __grid_constant__ ": "",
    r'asm volatile\("mov.u32 %0, %%cluster.*': "",  # TVM declares it, and nothing reads it
    r'\basm\("': 'asm volatile("',
}


def _library(sources: Sequence[str], flags: Sequence[str], *needs: Path) -> Path:
    """Cached by content. Linking is a step of its own, which keeps the sanitizer's runtime out."""
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    name = hashlib.sha256(repr((sources, headers, flags, needs)).encode()).hexdigest()[:24]
    library = Path(os.environ["ATTN_TUNE_CACHE"], "emulator", f"{name}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        code, linked = (library.with_suffix(f".{os.getpid()}{suffix}") for suffix in (".o", ".so"))
        _build("-std=c++17", "-w", "-fPIC", "-pipe", *flags, "-I", HERE, "-c", "-xc++", "-", "-o", code, source=sources)
        _build("-shared", code, *needs, *["-nostdlib"] * bool(needs), "-o", linked)  # what it needs brings those
        code.unlink()
        linked.replace(library)
    return library


def _build(*arguments: object, source: Sequence[str] = ()) -> None:
    done = subprocess.run([COMPILER, *map(str, arguments)], input="\n".join(source), text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{COMPILER} failed; does cuda_shim.h lack an instruction?\n{done.stderr[:3000]}")


@cache
def _machine_path() -> Path:
    return _library([(HERE / name).read_text() for name in ("ptx.cpp", "hopper.cpp", "machine.cpp")], MACHINE_FLAGS)


@cache
def machine() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_machine_path()))
    library.run_launch.restype = ctypes.c_char_p
    return library


def _as_call(assembly: re.Match) -> str:
    instruction, operands, constraints = assembly.groups("")
    values = re.findall(r'"[=+]?\w"\((\w+)\)', constraints)
    if product := WGMMA.fullmatch(instruction):
        operands = re.sub(r"\{.*?\}", lambda registers: registers[0].replace("%", "&%"), operands)
    a_in_registers = operands.count("{") == 2
    operands = re.sub(r"%(\d+)", lambda number: values[int(number[1])], re.sub(r"[\[\]{}]|^_, ", "", operands))
    if product:
        return f"wgmma({product[2] == 'bf16':d}, {product[1]}, {a_in_registers:d}, {operands});"
    if copy := TENSOR_COPY.fullmatch(instruction):
        return f"tensor_copy({copy[1]}, {'multicast' in instruction:d}, {operands});"
    if instruction.startswith(NO_EFFECT):
        return ";"
    if instruction.startswith("mbarrier."):
        instruction = re.sub(r"\.(release|cta|shared(::\w+)?|b64)", "", instruction)
    return f"ptx_{re.sub(r'[.:]+', '_', instruction)}({operands});"


class Kernel:
    """The one kernel in some CUDA source."""

    def __init__(self, source: str) -> None:
        source = source.rpartition("\n#endif\n")[2]
        for pattern, replacement in REWRITES.items():
            source = re.sub(pattern, replacement, source)
        head = re.search(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\((.*)\) \{", source)
        self.name, parameters = head[1], [parameter.rsplit(" ", 1) for parameter in head[2].split(", ")]
        fields = [(name, ctypes.c_void_p if "*" in kind else PARAMETER_TYPES[kind]) for kind, name in parameters]
        self._struct = type("Parameters", (ctypes.Structure,), {"_fields_": fields})
        code = ASSEMBLY.sub(_as_call, source).replace(self.name, "kernel")
        code = re.sub(r"extern __shared__ .* (\w+)\[\];", r"uchar* const \1 = shared_memory();", code)
        entry = f"""
            extern "C" {{ struct Parameters {{ {head[2].replace(",", ";")}; }} parameters; }}
            extern "C" __attribute__((no_sanitize_thread)) void entry() {{
                kernel({", ".join(f"parameters.{name}" for _, name in parameters)});
            }}"""
        sources = [
            '#include "cuda_shim.h"',
            "#define NULL nullptr",
            re.sub(r"alignas\(64\) (?=.*\[1\];)", "", code),
            entry,
        ]
        self._library = ctypes.CDLL(str(_library(sources, KERNEL_FLAGS, _machine_path())))
        self.parameter_count = len(parameters)

    def bound(self, arguments: Sequence[object]) -> object:
        """A function of no arguments, valid until the next call of this method."""
        arguments = [
            TensorMap.from_address(value.value) if kind is TensorMap else value
            for value, (_, kind) in zip(arguments, self._struct._fields_, strict=True)
        ]
        ctypes.pointer(self._struct.in_dll(self._library, "parameters"))[0] = self._struct(*arguments)
        return self._library.entry
