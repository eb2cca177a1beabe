"""NVIDIA GPUs. The `cuda` extra brings all that is needed besides the driver."""

from types import ModuleType

from attn_tune.errors import TargetUnavailableError

INSTALL = 'install the cuda extra: pip install ".[cuda]" in a checkout of attn-tune'


def import_nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise TargetUnavailableError(f"the cuda target needs NVRTC ({error}); {INSTALL}") from None
    return nvrtc


def compiler_version() -> str:
    return "nvrtc {1}.{2}".format(*import_nvrtc().nvrtcVersion())
