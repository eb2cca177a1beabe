"""Checks of single values, shared by calls, workload files and model configs."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from attn_tune.errors import InputError, unknown

INT32_MAX = 2**31 - 1


def whole(name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r:.60}; it must be a whole number from {least} to {most}")
    return int(value)


def finite(name: str, value: Any, positive: bool = False) -> float:
    try:
        number = float(value) if isinstance(value, (float, Real)) and not isinstance(value, bool) else math.nan
    except OverflowError:
        number = math.inf
    if not math.isfinite(number) or (positive and number <= 0):
        raise InputError(f"{name} is {value!r:.60}; it must be a {'positive' if positive else 'finite'} number")
    return number


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} is {value!r:.60}; it must be true or false")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise unknown(name, value, choices)
    return value


def record(what: str, value: Any, required: Collection[str], optional: Collection[str] = ()) -> Mapping[str, Any]:
    """An object with all the required keys and no unknown one."""
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be an object with {', '.join(required or optional)}, not {value!r:.60}")
    for key in value:
        if key not in required and key not in optional:
            raise unknown(f"key in {what}:", key, [*required, *optional])
    for key in required:
        if key not in value:
            raise InputError(f"{what} lacks {key!r}")
    return value
