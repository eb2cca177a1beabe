"""OpenCL 1.2 and later, through pyopencl."""


def compiler_version() -> str:
    return ""  # the source comes from TVM, and the driver compiles it on each load
