"""TVM Relax: a pass that puts attn-tune's kernels into a module. docs/relax.md describes it."""

import logging
import os
import platform
from pathlib import Path

import tvm
from tvm import relax
from tvm.target import Target

from attn_tune.errors import InputError
from attn_tune.integrations.relax.cache import creates_cache, with_our_kernels
from attn_tune.integrations.relax.library import Library
from attn_tune.integrations.relax.operators import as_kernel_call, is_attention
from attn_tune.integrations.relax.web import TunedElsewhere
from attn_tune.problem.fields import one_of
from attn_tune.problem.files import as_path
from attn_tune.runtime.sources import Tuned
from attn_tune.space.device import Device
from attn_tune.targets import open_target

__all__ = ["UseTunedAttention"]
log = logging.getLogger("attn_tune")


def UseTunedAttention(
    target: Target | str | None = None, db: str | os.PathLike[str] | None = None
) -> tvm.transform.ModulePass:
    """The pass that replaces attention operators and the kernels of paged KV caches. It goes before LegalizeOps.

    `target` is what the module will be compiled for, by default the current one. Kernels are built for this machine's
    device of that kind, or on webgpu for the target's limits, with the winners in the database `db`, by default the
    user's.
    """
    if (target := target or Target.current()) is None:
        raise InputError("UseTunedAttention needs a target: give it one, or make it inside `with target:`")
    source, device = _source_and_device(Target(target), None if db is None else as_path("db", db))
    source.table(device)  # a bad database or a missing compiler is an error, and no reason to leave calls to TVM
    return tvm.transform.module_pass(
        lambda module, _: rewrite(module, Library(source, device)), opt_level=0, name="UseTunedAttention"
    )


def _source_and_device(target: Target, db: Path | None) -> tuple[Tuned, Device]:
    if one_of("kind of target for Relax:", target.kind.name, ("cuda", "llvm", "webgpu")) == "webgpu":
        source = TunedElsewhere(db)
        return source, source.device_of(target)
    return Tuned(db), _device_of(target)


def _device_of(target: Target) -> Device:
    device = open_target(target.kind.name).device
    if device.target == "cuda":
        wanted, present = (str(arch).rstrip("af") for arch in (target.attrs.get("arch", device.arch), device.arch))
    else:
        machines = (str(target.attrs.get("mtriple", platform.machine())), platform.machine())
        wanted, present = (name.partition("-")[0].replace("arm64", "aarch64") for name in machines)
    if wanted != present:
        raise InputError(f"the target is {wanted}, but kernels are built for this machine's {device.name}, {present}")
    return device


def rewrite(module: tvm.IRModule, library: Library) -> tvm.IRModule:
    rewriter, result = _Rewriter(module, library), module.clone()
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            result[name] = rewriter.visit_expr(function)
    for name in _used(module) - _used(result):  # TVM's own kernels, which take long to compile
        del result[name]
    if not (linked := library.modules()):
        return result
    return result.with_attr("external_mods", [*(module.get_attr("external_mods") or ()), *linked])


def _used(module: tvm.IRModule) -> set[str]:
    functions = (function for function in module.functions.values() if isinstance(function, relax.Function))
    return {name.name_hint for function in functions for name in relax.analysis.all_global_vars(function)}


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, library: Library) -> None:
        super().__init__(module)
        self._module, self._library = module, library

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        try:
            if is_attention(call):
                return as_kernel_call(call, self._library)
            if creates_cache(call):
                return with_our_kernels(call, self._module, self._library)
        except InputError as error:
            log.warning("attn-tune leaves %s to TVM: %s", call.op.name if is_attention(call) else "a KV cache", error)
        return call
