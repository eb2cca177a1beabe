"""Other libraries' attention kernels, adapted so that the benchmark can check and time them like its own."""

import importlib
import importlib.util
from collections.abc import Sequence
from types import ModuleType

from attn_tune.errors import InputError
from attn_tune.problem.fields import one_of

# Adapter modules, by the import name of the library that each wraps.
_ADAPTERS = {"torch": "pytorch", "flashinfer": "flashinfer", "tvm": "tvm_stock"}


def installed_peers(wanted: Sequence[str] | None = None) -> dict[str, ModuleType]:
    """The adapters of the installed libraries, or of the wanted ones. Each has `backends(workload, target, stream)`."""
    installed = [library for library in _ADAPTERS if importlib.util.find_spec(library) is not None]
    for library in wanted or ():
        if one_of("peer", library, _ADAPTERS) not in installed:
            raise InputError(f"the peer {library} is not installed; attn-tune's extra of that name brings it")
    return {x: importlib.import_module(f"{__name__}.{_ADAPTERS[x]}") for x in (installed if wanted is None else wanted)}
