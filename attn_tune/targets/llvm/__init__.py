"""The CPU that this process runs on."""


def compiler_version() -> str:
    return ""  # LLVM is part of TVM's wheel
