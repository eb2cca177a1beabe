"""The device code of a binary for WebGPU, OpenCL, ROCm or Metal."""

import json
from typing import NamedTuple

BUFFER, WRITTEN_BUFFER = "buffer", "written buffer"


class Kernel(NamedTuple):
    name: str
    parameters: list[str]  # buffers, then the dtypes of numbers. A launch also passes its blocks and threads
    source: str = ""  # in WGSL, where each kernel has bindings of its own


class DeviceCode(NamedTuple):
    kernels: list[Kernel]
    module: bytes = b""  # all the kernels: OpenCL C, or a module as TVM serializes it
    script: str = ""  # the host code in JavaScript

    def to_bytes(self) -> bytes:
        return json.dumps([self.kernels, self.script]).encode() + b"\n" + self.module

    @classmethod
    def from_bytes(cls, data: bytes) -> "DeviceCode":
        head, _, module = data.partition(b"\n")
        kernels, script = json.loads(head)
        return cls([Kernel(*fields) for fields in kernels], module, script)
