"""A bundle's C calls, through ctypes and with NumPy arrays."""

import ctypes
import json
import re

import numpy as np
import tvm_ffi  # noqa: F401 (it loads the library that a bundle needs)

TYPES = {"DLTensor": ctypes.c_void_p, "void": ctypes.c_void_p, "float": ctypes.c_float}
TYPES |= {"int32_t": ctypes.c_int32, "bool": ctypes.c_bool}
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Device(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int32), ("index", ctypes.c_int32))


def lend(array, gpu=None):
    """A DLPack capsule. With `gpu`, it claims to be on that one."""
    capsule = (array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array).__dlpack__()
    if gpu is not None:
        device = Device.from_address(_address(capsule, b"dltensor") + 8)
        device.kind, device.index = 2, gpu
    return capsule


def fields_of(header):
    """Of AttnTuneCall, each with its C type."""
    body = re.sub(r"/\*.*?\*/|const ", "", header, flags=re.DOTALL).split("typedef struct {")[1].partition("}")[0]
    return {
        name: kind for kind, *names in (re.findall(r"\w+", line) for line in body.split(";")[:-1]) for name in names
    }


class CLibrary:
    def __init__(self, bundle, gpu=None):
        self._gpu, file = gpu, json.loads((bundle / "manifest.json").read_text())["library"]["file"]
        self._library = ctypes.CDLL(bundle / file)
        self._library.attn_tune_error.restype = ctypes.c_char_p
        fields = [(name, TYPES[kind]) for name, kind in fields_of((bundle / "attn_tune.h").read_text()).items()]
        self._call = type("Call", (ctypes.Structure,), {"_fields_": fields})
        device, size = Device(1, 0) if gpu is None else Device(2, gpu), ctypes.c_size_t()
        self._checked("scratch_bytes", device, ctypes.byref(size))
        self.scratch = np.full(size.value, 7, np.uint8)
        self._checked("prepare_scratch", device, ctypes.c_void_p(self.scratch.ctypes.data), None)
        self.floats = int((self.scratch == 0xFF).sum()) // 4

    def _checked(self, name, *arguments):
        if getattr(self._library, f"attn_tune_{name}")(*arguments):
            raise ValueError(self._library.attn_tune_error().decode())

    def _with_call(self, name, given, *more):
        capsules = {name: lend(x, self._gpu) for name, x in given.items() if isinstance(x, np.ndarray)}
        values = (
            {"scratch": self.scratch.ctypes.data} | given | {n: _address(x, b"dltensor") for n, x in capsules.items()}
        )
        assert values.keys() <= dict(self._call._fields_).keys()
        self._checked(name, ctypes.byref(self._call(**values)), *more)

    def attention(self, **given):
        self._with_call("attention", given)

    def append_kv(self, **given):
        self._with_call("append_kv", given)

    def lookup(self, **given):
        self._with_call("lookup", given, ctypes.byref(config := ctypes.c_char_p()))
        return config.value.decode()
