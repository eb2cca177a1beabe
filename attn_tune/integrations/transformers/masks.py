"""The mask function. Once in a forward pass, it turns padding, cache sizes and a mask's rule into options."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as masks
from transformers.utils.import_utils import is_tracing


class Visibility:
    """Stands in for a mask of [batch, 1, q_len, kv_len], and holds the options that say the same.

    A few models compute with the mask themselves. To them it behaves as the additive mask of eager attention.
    """

    ndim = 4

    def __init__(
        self, options: dict[str, Any], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.options, self.shape, self.dtype, self.device = options, shape, dtype, device

    def dense(self) -> Tensor:
        given, (_, _, q_len, kv_len) = self.options, self.shape
        start = given["kv_starts"].view(-1, 1, 1, 1) if "kv_starts" in given else 0
        end = given["kv_ends"].view(-1, 1, 1, 1) if "kv_ends" in given else kv_len
        keys = torch.arange(kv_len, device=self.device)
        ahead = keys - (torch.arange(q_len, device=self.device)[:, None] + end - q_len)
        visible = (keys >= start) & (keys < end) & given.get("mask", True)
        if given["causal"]:
            visible = visible & (ahead <= 0)
        if "window" in given:
            visible = visible & (ahead.abs() < given["window"])
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return torch.where(visible, zero, torch.finfo(self.dtype).min).expand(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_dense(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda mask, other: operation(mask.dense(), other)


for _name in ("getitem", "add", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Visibility, f"__{_name}__", _on_dense(getattr(operator, _name)))


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masks.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Visibility | Tensor | None:
    """`attention_mask` marks the tokens that are no padding. A static cache counts `q_offset` on the device."""
    if isinstance(attention_mask, Visibility):  # generate makes the masks of a static cache ahead of the model
        return attention_mask
    options = _rule_of(mask_function, **others)
    by_position = options is not None and (options["causal"] or "window" in options)
    end = q_offset + (q_length - kv_offset) if by_position else kv_length  # just past the last query's own key
    if options is None or not _can_end_at(end, kv_length, options["causal"]):
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        return masks.eager_mask(*sizes, mask_function, attention_mask, dtype, device=device, **others)
    if isinstance(end, Tensor):
        options["kv_ends"] = end.expand(batch_size)
    elif end < kv_length:
        options["kv_ends"] = torch.full((batch_size,), end, device=device)
    if attention_mask is not None:
        padded: Any = masks.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = padded[:, kv_offset : kv_offset + kv_length]
        lengths = None if is_tracing(real) else _as_lengths(real[:, : int(end)], may_end_early=not by_position)
        options.update({"mask": real[:, None, None, :]} if lengths is None else lengths)
    return Visibility(options, (batch_size, 1, q_length, kv_length), dtype, torch.device(device))


def _can_end_at(end: int | Tensor, kv_length: int, causal: bool) -> bool:
    """Only the causal rule hides the keys after the last query's."""
    if isinstance(end, Tensor):
        return causal
    return 0 <= end <= kv_length if causal else end == kv_length


def _rule_of(
    mask_function: Callable[..., Any],
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    config: Any = None,
    **_: Any,
) -> dict[str, Any] | None:
    """None for any other rule than these four, such as chunks, packed sequences or an image's block."""
    if mask_function is masks.causal_mask_function:
        return {"causal": True}
    if mask_function is masks.bidirectional_mask_function:
        return {"causal": False}
    if local_size is None:
        return None
    if torch.compiler.is_compiling():  # which cannot look into a closure; this flag is off if the rule has additions
        is_window = allow_is_causal_skip and getattr(config, "attention_chunk_size", None) is None
        return {"causal": True, "window": local_size} if is_window else None
    if _is_same_rule(mask_function, masks.sliding_window_causal_mask_function(local_size)):
        return {"causal": True, "window": local_size}
    if _is_same_rule(mask_function, masks.sliding_window_bidirectional_mask_function(local_size)):
        return {"causal": False, "window": local_size + 1}
    return None


def _is_same_rule(given: Any, known: Any) -> bool:
    """Rules are closures, made anew for each mask. Two are the same if their code and all that they hold are."""
    if isinstance(known, int):
        return isinstance(given, int) and given == known
    if isinstance(known, tuple):
        return isinstance(given, tuple) and len(given) == len(known) and all(map(_is_same_rule, given, known))
    if getattr(given, "__code__", None) is not known.__code__:
        return False
    held = [tuple(cell.cell_contents for cell in rule.__closure__ or ()) for rule in (given, known)]
    return _is_same_rule(*held)


def _as_lengths(real: Tensor, may_end_early: bool) -> dict[str, Tensor] | None:
    """The options for padding that is all on the left, or if allowed all on the right. Waits for the device."""
    if real.all():
        return {}
    if (real[:, 1:] >= real[:, :-1]).all():
        return {"kv_starts": real.shape[1] - real.sum(1)}
    if may_end_early and (real[:, 1:] <= real[:, :-1]).all():
        return {"kv_ends": real.sum(1)}
    return None
