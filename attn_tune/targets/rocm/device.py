"""One AMD GPU."""

import tvm_ffi

from attn_tune.errors import TargetUnavailableError
from attn_tune.space.device import Device
from attn_tune.targets.target import Target
from attn_tune.targets.tvm_runtime import Attribute, TvmRuntimeTarget, attributes_of


def open_device(index: int) -> Target:
    found = attributes_of("rocm", index)
    name, arch = found[Attribute.NAME], found[Attribute.ARCHITECTURE].partition(":")[0]  # features follow the colon
    if not arch.startswith("gfx9"):  # later ones count outstanding accesses in other fields than RocmDialect waits for
        raise TargetUnavailableError(f"{name} is {arch}; the rocm target needs gfx9, such as gfx90a or gfx942")
    device = Device("rocm", name, arch, *(found[x] for x in (Attribute.UNITS, Attribute.LANES, Attribute.SHARED_BYTES)))
    return TvmRuntimeTarget(device, "hip", tvm_ffi.device("rocm", index))
