"""AMD's GPUs with wavefronts of 64. Kernels are compiled to code objects, but have never been run."""

import shutil

from attn_tune.errors import TargetUnavailableError

LINKERS = ("ld.lld-22", "ld.lld", "/opt/rocm/llvm/bin/ld.lld")  # where TVM looks


def compiler_version() -> str:
    """LLVM is part of TVM's wheel, but for its linker."""
    if not any(map(shutil.which, LINKERS)):
        raise TargetUnavailableError("the rocm target needs LLVM's linker, ld.lld; install ROCm, or Debian's lld-22")
    return ""
