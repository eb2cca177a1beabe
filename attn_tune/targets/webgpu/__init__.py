"""WebGPU outside a browser, through the wgpu package: on Vulkan, Metal or Direct3D."""

PLAIN_ARCH = "wgsl"
LEAST_SHARED_BYTES = 2**14  # what every device has
TVM_WEB = "-tvmjs"  # ends the arch of a device that TVM's web runtime drives


def arch_of(lanes: int) -> str:
    """`lanes` is the least size of a subgroup, or 1 if there are none."""
    return PLAIN_ARCH if lanes == 1 else f"{PLAIN_ARCH}-subgroups{lanes}"


def compiler_version() -> str:
    return ""  # WGSL comes from TVM, and the driver compiles it on each load
