"""Checks a call's tensors against a kernel's table of arguments, and says what is wrong in the caller's words."""

from collections.abc import Iterable, Mapping

import tvm_ffi

from attn_tune.errors import InputError
from attn_tune.kernels.arguments import Arguments, TensorArgument
from attn_tune.runtime.libraries import Tensor, dtype_name, library_of

Tensors = dict[str, Tensor]

PLAIN_NEEDS = {
    "causal": "true or false",
    "return_lse": "true or false",
    "kv_layout": "'NHD' or 'HND'",
    "rope": "an attn_tune.Rope",
    "window": "one whole number",
}


def _described(value: object) -> str:
    return repr(value) if isinstance(value, int | float | str | None) else f"of type {type(value).__name__}"


def check_are_plain(tensors: Tensors, plain_names: Iterable[str]) -> None:
    """`tensors` holds every argument that is no number, text or Rope."""
    for name in tensors.keys() & plain_names:
        raise InputError(
            f"{name} is {_described(tensors[name])}; it must be {PLAIN_NEEDS.get(name, 'a Python number')}"
        )


def is_tensor(value: object) -> bool:
    return all(hasattr(value, attribute) for attribute in ("__dlpack__", "shape", "dtype"))


def check_are_tensors(tensors: Tensors, public_names: Mapping[str, str]) -> None:
    for name, tensor in tensors.items():
        if not is_tensor(tensor):
            name = public_names.get(name, name)
            raise InputError(f"{name} is {_described(tensor)}; it must be a tensor that speaks DLPack")


def check_is_writable(name: str, tensor: Tensor) -> None:
    if not library_of(type(tensor)).is_writable(tensor):
        raise InputError(f"{name} is read-only; the call writes to it")


def lend(name: str, tensor: Tensor) -> tvm_ffi.Tensor:
    try:
        return library_of(type(tensor)).lend(tensor)
    except (RuntimeError, BufferError) as error:
        cause = str(error).partition("\n")[0]  # PyTorch adds its C++ stack
        raise InputError(f"{name} cannot be shared through DLPack: {cause}") from None


def shape_of(name: str, tensor: Tensor, *forms: str) -> tuple[int, ...]:
    """`forms` name the axes, as in "tokens, heads, dim". The tensor must have as many as one of them."""
    if all(len(tensor.shape) != form.count(",") + 1 for form in forms):
        raise InputError(f"{name} has shape {list(tensor.shape)}; it must be {' or '.join(f'[{f}]' for f in forms)}")
    return tuple(tensor.shape)


def checked_width(name: str, width: int) -> int:
    if width % 8 or not width:
        raise InputError(f"{name} is {width} wide; the width must be a multiple of 8")
    return width


def check_arguments(arguments: Arguments, tensors: Tensors, public_names: Mapping[str, str]) -> None:
    """Types and shapes. Tensors that are absent here are supplied by the runtime."""
    sizes: dict[str, int] = {}
    for argument in arguments.tensors:
        name, tensor = public_names.get(argument.name, argument.name), tensors.get(argument.name)
        if tensor is None:
            if argument.if_absent and len({sizes[size] for size in argument.if_absent}) > 1:
                found = " and ".join(f"{size} is {sizes[size]}" for size in argument.if_absent)
                raise InputError(f"{name} is needed unless each sequence has one query, but {found}")
            continue
        known = [
            f"{size} = {sizes[size]}" for size in (getattr(x, "name", "") for x in argument.shape) if size in sizes
        ]
        if dtype_name(tensor) not in argument.dtypes or not _fits(argument, tuple(tensor.shape), sizes):
            raise InputError(
                f"{name} is {dtype_name(tensor)} of shape {list(tensor.shape)}; it must be {argument.needs}"
                + (f", where {' and '.join(known)}" if known else "")
            )


def _fits(argument: TensorArgument, shape: tuple[int, ...], sizes: dict[str, int]) -> bool:
    if len(shape) > len(argument.shape) or (len(shape) < len(argument.shape) and not argument.broadcasts):
        return False
    for wanted, extent in zip(reversed(argument.shape), reversed(shape), strict=False):
        if not isinstance(wanted, int):
            wanted = sizes.setdefault(wanted.name, max(extent - wanted.plus, 0)) + wanted.plus
        if extent != wanted and not (argument.broadcasts and extent == 1):
            return False
    return True
