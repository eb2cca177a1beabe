"""Plans merge_states."""

from dataclasses import replace

from attn_tune.errors import InputError
from attn_tune.kernels.programs import MergeStates
from attn_tune.problem.dtypes import FLOATS
from attn_tune.problem.fields import one_of
from attn_tune.runtime.checks import Tensors, check_are_tensors, checked_width, shape_of
from attn_tune.runtime.libraries import Tensor, dtype_name
from attn_tune.runtime.options import Settings
from attn_tune.runtime.plan import Plan, Recipe, Step
from attn_tune.runtime.sources import Source

MAX_LISTED = 32
FORMS = ("heads, dim", "tokens, heads, dim", "batch, tokens, heads, dim")


def named_parts(outs: Tensor, lses: Tensor) -> Tensors:
    counts = [len(parts) if isinstance(parts, list | tuple) else None for parts in (outs, lses)]
    if counts == [None, None]:
        return {"outs": outs, "lses": lses}
    if counts[0] != counts[1] or not 0 < len(outs) <= MAX_LISTED:
        raise InputError(
            f"outs and lses must be two lists of one length from 1 to {MAX_LISTED}, or two stacked tensors"
        )
    return {f"{name}[{i}]": part for name, parts in (("outs", outs), ("lses", lses)) for i, part in enumerate(parts)}


def plan_merge(source: Source, tensors: Tensors, settings: Settings) -> Plan:
    check_are_tensors(tensors | settings, {})
    (name, first), *_ = tensors.items()
    stacked = name == "outs"
    *rows, dim = shape_of(name, first, *(f"parts, {form}" if stacked else form for form in FORMS))[stacked:]
    checked_width(name, dim)
    dtype, parts = one_of(f"dtype of {name}:", dtype_name(first), FLOATS), sum(x.startswith("outs[") for x in tensors)
    program = MergeStates(dtype, dim, len(rows), parts)
    results = {"out": ((*rows, dim), dtype), "lse": (tuple(rows), "float32")}
    recipe = Recipe(program.arguments, lambda aligned: [Step(replace(program, aligned=aligned), {})], results)
    return Plan(source, source.target_for(first), recipe, tensors)
