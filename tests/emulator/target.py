"""The emulated GPU as a target."""

import ctypes
import itertools
import random
from collections.abc import Callable

import tvm_ffi

from attn_tune.kernels.dialects.cuda import CudaDialect
from attn_tune.kernels.programs import Program
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary, load_object
from attn_tune.targets.cuda.compiler import generate_module
from attn_tune.targets.llvm.device import CpuTarget
from attn_tune.targets.lowering import object_code
from emulator.build import Kernel, machine
from emulator.tensor_maps import with_emulated_encoder

SHARED_BYTES = {"sm_80": 163 * 1024, "sm_90a": 227 * 1024}
RESIDENT_BLOCKS = (1, 2, 5, 16)
MOST_THREADS = 1024
UNOPTIMIZED_HOST = {"kind": "llvm", "opt-level": 0}  # optimizing would take longer than the tests run it
_serial_numbers = itertools.count()


class KernelFault(AssertionError):
    """The kernel did something that a GPU would not forgive."""


class _HostMemoryDialect(CudaDialect):
    dlpack_device = 1


def _byte_range(tensor: tvm_ffi.Tensor) -> tuple[int, int]:
    size, start = tensor.dtype.itemsize, tensor.data_ptr()
    if not tensor.numel():
        return start, start
    reaches = [(extent - 1) * stride * size for extent, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return start + sum(min(reach, 0) for reach in reaches), start + sum(max(reach, 0) for reach in reaches) + size


class EmulatedGpu(CpuTarget):
    """Each launch draws its order of warps and blocks, and how many blocks are resident, from `random`."""

    is_host = False

    def __init__(self, arch: str = "sm_90a", units: int = 8) -> None:
        super().__init__()
        self.device = Device("cuda", "emulator", arch, units, 32, SHARED_BYTES[arch])
        self.random = random.Random(0)
        self._loaded: dict[str, tvm_ffi.Function] = {}

    def load_program(self, program: Program) -> tvm_ffi.Function:
        if program.key not in self._loaded:
            self._loaded[program.key] = self._build(program)
        return self._loaded[program.key]

    def host_and_source(self, program: Program) -> tuple[tvm_ffi.Function, str]:
        symbol = f"emulated_{next(_serial_numbers)}"
        module = generate_module(program, _HostMemoryDialect(self.device), symbol, UNOPTIMIZED_HOST)
        host = load_object(Binary(symbol, with_emulated_encoder(object_code(module)), b"", ""))[symbol]
        return host, module.imports[0].inspect_source("cuda")

    def _build(self, program: Program) -> tvm_ffi.Function:
        host, source = self.host_and_source(program)
        kernel = Kernel(source)
        ranges: list[int] = []
        # Host code that finds no kernel among its module's imports looks for a global function.
        tvm_ffi.register_global_func(kernel.name, self.launcher(kernel, ranges))

        def call(*arguments: object) -> None:
            ranges[:] = [edge for x in arguments if isinstance(x, tvm_ffi.Tensor) for edge in _byte_range(x)]
            host(*arguments)

        return tvm_ffi.convert(call)

    def launcher(self, kernel: Kernel, ranges: list[int]) -> Callable[..., None]:
        """Takes the kernel's arguments, then blocks, any cluster size, threads and shared bytes.

        `ranges` are the edges of its arrays.
        """

        def launch(*arguments: object) -> None:
            sizes = list(arguments[kernel.parameter_count :])
            cluster = sizes.pop(1) if len(sizes) == 4 else 1
            blocks, threads, shared_bytes = (*sizes, 0)[:3]
            if blocks < 1 or blocks % cluster or threads > MOST_THREADS or shared_bytes > self.device.shared_bytes:
                raise KernelFault(f"a launch of {blocks} blocks of {threads} threads and {shared_bytes} shared bytes")
            fault = machine().run_launch(
                kernel.bound(arguments[: kernel.parameter_count]),
                blocks,
                cluster,
                threads,
                shared_bytes,
                (ctypes.c_uint64 * len(ranges))(*ranges),
                len(ranges) // 2,
                self.random.choice(RESIDENT_BLOCKS),
                self.random.getrandbits(31),
            )
            if fault:
                raise KernelFault(fault.decode())

        return launch
