"""The GPU's code as C, with what native/cuda.c needs to launch it."""

import io
import struct
from collections.abc import Iterator, Sequence

from attn_tune.errors import AttnTuneError
from attn_tune.export.c_text import c_array, c_braces, c_bytes
from attn_tune.targets.binary import Binary

# A parameter's letter, by its DLPack type code and bits.
LETTERS = {(0, 32): "i", (1, 32): "i", (2, 32): "f", (0, 64): "w", (3, 64): "w"}
GRID = ["blockIdx.x", "threadIdx.x"]
FLAGS = ["clusterCtaIdx.x", "tirx.use_programtic_dependent_launch", "tirx.use_dyn_shared_memory"]


class _Reader(io.BytesIO):
    """TVM's serialization: text and lists follow their 64-bit length."""

    def count(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def sized(self) -> bytes:
        return self.read(self.count())

    def records(self, form: str) -> list[tuple[int, ...]]:
        return list(struct.iter_unpack(form, self.read(self.count() * struct.calcsize(form))))


def _kernels(module: _Reader, cubin: str) -> Iterator[str]:
    for _ in range(module.count()):
        _key, name, types = module.sized(), module.sized().decode(), module.records("<BBH")
        tags, is_map = [module.sized().decode() for _ in range(module.count())], module.records("<i")
        if [tag for tag in tags if tag not in FLAGS] != GRID:
            raise AttnTuneError(f"{name} is launched with {', '.join(tags)}, which a library cannot do")
        letters = "".join("m" if (1,) in is_map[i : i + 1] else LETTERS[x[0], x[1]] for i, x in enumerate(types))
        yield c_braces([f'"{name}"', "launch", cubin, f'"{letters}"', *(int(flag in tags) for flag in FLAGS)])


def compiled_kernels(binaries: Sequence[Binary]) -> str:
    cubins, kernels = [], list[str]()
    for binary in binaries:
        module = _Reader(binary.device_module)
        module.sized()  # its format
        kernels += _kernels(module, binary.symbol)
        cubins.append(f"static {c_bytes(binary.symbol, module.sized())}")
    return "".join([*cubins, c_array("Service KERNELS", kernels)])
