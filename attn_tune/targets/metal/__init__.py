"""Apple's GPUs. Kernels are generated as source, but have never been compiled by Metal, or run."""


def compiler_version() -> str:
    return ""  # the source comes from TVM, and Metal compiles it on each load
