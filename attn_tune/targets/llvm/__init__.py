"""The CPU that this process runs on."""

import hashlib
from importlib import resources

THREADS_SOURCE = resources.files(__name__) / "native" / "threads.ll"


def compiler_version() -> str:
    """LLVM is part of TVM's wheel, so what remains is the code that every kernel is linked with."""
    return hashlib.sha256(THREADS_SOURCE.read_bytes()).hexdigest()
