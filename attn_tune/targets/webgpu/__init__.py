"""WebGPU outside a browser, through the wgpu package: on Vulkan, Metal or Direct3D."""

PLAIN_ARCH = "wgsl"  # with subgroups, "wgsl-subgroups" and their least size


def compiler_version() -> str:
    return ""  # WGSL comes from TVM, and the driver compiles it on each load
