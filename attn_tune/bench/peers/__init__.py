"""Other libraries' attention kernels, adapted so that the benchmark can check and time them like its own."""

import importlib
import importlib.util
from types import ModuleType

# Adapter modules, by the import name of the library that each wraps.
_ADAPTERS = {"torch": "pytorch", "flashinfer": "flashinfer", "tvm": "tvm_stock"}


def installed_peers() -> dict[str, ModuleType]:
    """The adapters of the installed libraries. Each has `backends(workload, target, stream)`."""
    return {
        library: importlib.import_module(f"{__name__}.{adapter}")
        for library, adapter in _ADAPTERS.items()
        if importlib.util.find_spec(library) is not None
    }
