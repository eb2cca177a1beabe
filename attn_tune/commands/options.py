"""Options that several commands take."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

from attn_tune.errors import InputError
from attn_tune.problem.presets import PRESETS
from attn_tune.targets import ALIASES, BACKENDS

if TYPE_CHECKING:
    from attn_tune.problem.workload import Workload

PATH = click.Path(path_type=Path, readable=False)


def _completing(names: Collection[str]) -> Callable[[click.Context, click.Parameter, str], list[CompletionItem]]:
    """For a shell. Where no name fits, it offers files."""

    def complete(_context: click.Context, _option: click.Parameter, start: str) -> list[CompletionItem]:
        return [CompletionItem(name) for name in names if name.startswith(start)] or [CompletionItem(start, "file")]

    return complete


target_with = partial(click.option, "--target", metavar="T", shell_complete=_completing([*BACKENDS, *ALIASES]))
target_option = target_with(help="See attn-tune targets. [default: cuda, else llvm (cpu)]")
db_option = click.option("--db", type=PATH, help="The database. [default: $ATTN_TUNE_DB, or the user's]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
only_option = click.option("--only", metavar="GLOB", multiple=True, help="Keep the workloads whose names match.")

_SELECTION_OPTIONS = [
    click.option(
        "--model",
        metavar="M",
        help="A preset, a config.json, its folder, or a Hugging Face id.",
        shell_complete=_completing(PRESETS),
    ),
    click.option("--workloads", "file", type=PATH, metavar="FILE", help="A JSON file of workloads."),
    only_option,
    click.option("--tensor-parallel", type=int, metavar="N", help="With --model: devices that share the heads."),
    click.option("--dtype", metavar="T", help="With --model: float16, bfloat16 or float32."),
    click.option("--kv-dtype", metavar="T", help="With --model: float8_e4m3fn for an FP8 cache."),
    click.option("--layout", metavar="L", help="With --model: paged (default), ragged or dense."),
    click.option("--kv-layout", metavar="L", help="With --model: NHD (default) or HND."),
    click.option("--page-size", type=int, metavar="N", help="With --model: tokens in a page. [default: 16]"),
    click.option("--max-context", type=int, metavar="N", help="With --model: the longest sequence."),
]


def skip_pytorch() -> None:
    """For commands that take no tensors: tvm_ffi would spend seconds importing PyTorch and preparing for it."""
    if not sys.modules.keys() & {"tvm_ffi", "torch"}:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tvm_ffi  # noqa: F401
        finally:
            del sys.modules["torch"]


def matching[Named](items: list[Named], name: Callable[[Named], str], globs: tuple[str, ...]) -> list[Named]:
    kept = [item for item in items if not globs or any(name(item) == x or fnmatchcase(name(item), x) for x in globs)]
    if items and not kept:
        some = ", ".join(map(name, items[:5]))
        raise InputError(f"--only {' '.join(globs)} matches none of the {len(items)} workloads, such as {some}")
    return kept


@dataclass(frozen=True)
class Selection:
    """Which workloads a command is about."""

    model: str | None
    file: Path | None
    only: tuple[str, ...]
    tensor_parallel: int | None
    dtype: str | None
    kv_dtype: str | None
    layout: str | None
    kv_layout: str | None
    page_size: int | None
    max_context: int | None

    def __post_init__(self) -> None:
        for name in self._grid if self.model is None else ():
            raise InputError(f"--{name.replace('_', '-')} shapes the grid of --model, which was not given")

    @property
    def _grid(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self)[3:] if (value := getattr(self, field.name)) is not None}

    @property
    def given(self) -> bool:
        return self.model is not None or self.file is not None

    def workloads(self, is_host: bool) -> list["Workload"]:
        """Those of the file and the model, or with neither, the default set."""
        from attn_tune.problem.grid import default_workloads, model_grid
        from attn_tune.problem.models import read_model
        from attn_tune.problem.workload import read_workloads

        found = [] if self.file is None else read_workloads(self.file)
        found += [] if self.model is None else model_grid(read_model(self.model), is_host=is_host, **self._grid)
        return matching(found if self.given else default_workloads(is_host), lambda workload: workload.name, self.only)


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes the command one `selection` in place of all the options that make it."""

    @wraps(command)
    def gathering(**arguments: Any) -> None:
        command(selection=Selection(*(arguments.pop(field.name) for field in fields(Selection))), **arguments)

    for option in reversed(_SELECTION_OPTIONS):
        gathering = option(gathering)
    return gathering
