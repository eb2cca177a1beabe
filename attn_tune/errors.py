"""The errors that attn-tune raises on purpose."""

import difflib
from collections.abc import Iterable


class AttnTuneError(Exception):
    """Base of them all. On the command line: a failed job, exit status 1."""


class InputError(AttnTuneError, ValueError):
    """An argument or a file is wrong. On the command line: exit status 2."""


class TargetUnavailableError(InputError):
    """The machine lacks the device, driver or package that a target needs."""


class CompileError(AttnTuneError):
    """A kernel did not compile."""


class WrongResultError(AttnTuneError):
    """A result differs from the reference by more than rounding explains."""


def unknown(what: str, given: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the likeliest intended one."""
    names = {name.casefold(): name for name in known}
    likely = difflib.get_close_matches(f"{given!s:.200}".casefold(), names, n=1)
    hint = f"did you mean {names[likely[0]]!r}? " if likely else ""
    return InputError(f"unknown {what} {given!r:.200}; {hint}choose from: {', '.join(names.values())}")
