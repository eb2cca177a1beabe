"""One Apple GPU."""

import subprocess

import tvm_ffi

from attn_tune.space.device import Device
from attn_tune.targets.target import Target
from attn_tune.targets.tvm_runtime import Attribute, TvmRuntimeTarget, attributes_of

# TVM's runtime passes on neither these nor a name. Every Mac's GPU has this much threadgroup memory.
UNITS, SHARED_BYTES = 16, 2**15


def open_device(index: int) -> Target:
    lanes = attributes_of("metal", index)[Attribute.LANES]
    chip = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    device = Device("metal", f"GPU {index} of {chip}", f"metal-lanes{lanes}", UNITS, lanes, SHARED_BYTES)
    return TvmRuntimeTarget(device, "metal", tvm_ffi.device("metal", index))
