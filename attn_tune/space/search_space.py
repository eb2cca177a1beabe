"""Search spaces: the values that each knob of a family may take, read from TOML."""

import math
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from importlib import resources
from itertools import product
from operator import getitem
from pathlib import Path

import numpy as np

from attn_tune.errors import InputError
from attn_tune.problem.fields import one_of, record, whole
from attn_tune.problem.files import read_document
from attn_tune.space.config import MAY_BE_ZERO, doublings

MAX_SPACE_BYTES, MAX_POINTS, MAX_KNOB_VALUE = 2**16, 2_000_000, 2**20


@dataclass(frozen=True)
class SearchSpace:
    family: str
    knobs: Mapping[str, tuple[int, ...]]

    def points(self, names: Sequence[str], near: Mapping[str, int] | None = None) -> Iterator[dict[str, int]]:
        """Every combination of the named knobs' values; given `near`, the nearest to it first."""
        axes = [self.knobs[name] for name in names]
        combinations: Iterable[Iterable[int]] = product(*axes)
        if near and names:
            gaps = reduce(
                np.add.outer, [np.array([doublings(x, near[name]) for x in self.knobs[name]]) for name in names]
            )
            order = np.argsort(gaps.round(9), axis=None, kind="stable")
            combinations = (map(getitem, axes, np.unravel_index(number, gaps.shape)) for number in order)
        return (dict(zip(names, values, strict=True)) for values in combinations)


@cache
def shipped_space(family: str) -> SearchSpace:
    document = tomllib.loads((resources.files("attn_tune.search_spaces") / f"{family}.toml").read_text("utf-8"))
    return SearchSpace(family, {name: tuple(values) for name, values in document["knobs"].items()})


def read_spaces(path: Path, known: Mapping[str, SearchSpace]) -> dict[str, SearchSpace]:
    """A user's space, or a folder of them. A knob that a file leaves out keeps its values in `known`."""
    files = sorted(path.glob("[!.]*.toml")) if path.is_dir() else [path]  # editors and macOS leave hidden twins
    if not files:
        raise InputError(f"{path} holds no .toml file")
    spaces = [read_document(file, partial(_parse, known=known), MAX_SPACE_BYTES) for file in files]
    if len({space.family for space in spaces}) < len(spaces):
        raise InputError(f"{path} holds two spaces for one family")
    return {space.family: space for space in spaces}


def _parse(data: bytes, known: Mapping[str, SearchSpace]) -> SearchSpace:
    document = record("a search space", tomllib.loads(data.decode("utf-8-sig")), ("family",), ("knobs",))
    base = known[one_of("family", document["family"], known)]
    knobs = dict(base.knobs)
    for name, given in record(f"the knobs of {base.family}", document.get("knobs", {}), (), base.knobs).items():
        values = given if isinstance(given, list) else [given]
        if not values:
            raise InputError(f"{name} has no values")
        knobs[name] = tuple(
            sorted({whole(name, value, int(name not in MAY_BE_ZERO), MAX_KNOB_VALUE) for value in values})
        )
    if (points := math.prod(map(len, knobs.values()))) > MAX_POINTS:
        raise InputError(f"the space has {points:,} points; the limit is {MAX_POINTS:,}")
    return SearchSpace(base.family, knobs)
