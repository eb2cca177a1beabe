"""ATTN_TUNE_RECORD: counts a program's attention calls, and adds the counts to a workload file.

Like a look-up it sees only what the host sees. Calls whose sizes round up to the same powers of two count as one
workload, which has the sizes of the first.
"""

import atexit
import fcntl
import hashlib
import itertools
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from attn_tune.errors import InputError
from attn_tune.kernels.family import likely_rows, power_of_two
from attn_tune.problem.rope import Rope
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import MAX_WORKLOADS, Group, Shape, Workload, read_workloads
from attn_tune.store.atomic import write_atomically

RECORD_VARIABLE = "ATTN_TUNE_RECORD"
SAVE_SECONDS = 10.0  # a server usually ends by a signal, with no time to save

Count = Callable[[], object]


@dataclass
class _Tally:
    workload: Workload
    counter: "itertools.count[int]" = field(default_factory=itertools.count)  # threads share it without a lock
    read: int = 0

    def take(self) -> int:
        """The calls since the last time. Reading the counter advances it too."""
        now = next(self.counter)
        calls, self.read = now - self.read, now + 1
        return calls


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tallies: dict[tuple[object, ...], _Tally] = {}
        self._unsaved: dict[str, Workload] = {}
        try:
            with self._locked():
                self._read()
                if not os.access(path.parent, os.W_OK):
                    raise InputError(f"{path.parent} is read-only")
        except (OSError, InputError) as error:
            raise InputError(f"{RECORD_VARIABLE} cannot be added to: {error}") from None
        self._begin()
        atexit.register(self._end)
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        """A forked child leaves the calls so far to its parent."""
        self._saving, self._unsaved = threading.Lock(), {}
        for tally in self._tallies.values():
            tally.take()
        self._ended = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="attn-tune recorder", daemon=True)
        self._saver.start()

    def _keep_saving(self) -> None:
        while not self._ended.wait(SAVE_SECONDS):
            self.save()

    def _end(self) -> None:
        """When a forked child exits, TVM's pool may take a thread that still runs for its own, and wait for it."""
        self._ended.set()
        self._saver.join()
        self.save()

    def counter(self, spec: Spec, shape: Shape, key_slots: int, values: Mapping[str, int | float]) -> Count | None:
        """`key_slots` is the room in the whole cache, and `values` are the options' by their names in a Workload."""
        if not (shape.queries and shape.batch):
            return None
        if not values.get("shared_prefix"):  # a page table may be far wider than the cache could fill
            shape = shape._replace(kv_capacity=min(shape.kv_capacity, key_slots // shape.batch))
        longest = likely_rows(spec, shape) / spec.group
        sizes = tuple(map(power_of_two, (shape.batch, shape.queries, longest, shape.kv_capacity)))
        key = spec, sizes, *values.items()
        if key not in self._tallies:
            try:
                self._tallies.setdefault(key, _Tally(_workload(spec, shape, values, sizes)))
            except InputError:  # it is past a workload's limits, or the call is wrong and will say so
                return None
        return self._tallies[key].counter.__next__

    def save(self) -> None:
        """Other processes may add to the same file. A failure must not end the program, so the counts wait."""
        with self._saving:
            for tally in list(self._tallies.values()):
                if calls := tally.take():
                    _add(self._unsaved, replace(tally.workload, weight=calls))
            if not self._unsaved:
                return
            try:
                with self._locked():
                    self._write(self._read())
                self._unsaved = {}
            except (OSError, InputError) as error:
                _warn_once(f"attn-tune cannot record to {self._path}: {error}")

    def _read(self) -> list[Workload]:
        return read_workloads(self._path) if self._path.exists() and self._path.stat().st_size else []

    def _write(self, saved: list[Workload]) -> None:
        known: dict[str, Workload] = {}
        for workload in (*saved, *self._unsaved.values()):
            if len(known) < MAX_WORKLOADS or workload.name in known:
                _add(known, workload)
        lines = (json.dumps(x.to_json()) for x in sorted(known.values(), key=lambda x: -(x.weight or 0)))
        write_atomically(self._path, ("[\n" + ",\n".join(lines) + "\n]\n").encode())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The folder, since the file itself is replaced."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
            os.close(folder)


def _add(known: dict[str, Workload], workload: Workload) -> None:
    """A file's own entries may share a name that follows from their lengths, and are kept apart."""
    first = known.get(workload.name)
    if first and first.weight and workload.weight and first.spec == workload.spec:
        known[workload.name] = replace(first, weight=first.weight + workload.weight)
    elif first:
        _add(known, replace(workload, name=f"{workload.name}+"))
    else:
        known[workload.name] = workload


def _workload(spec: Spec, shape: Shape, values: Mapping[str, Any], sizes: tuple[int, ...]) -> Workload:
    batch = tuple(Group(count, q_len, max(shape.kv_capacity, q_len)) for count, q_len in _q_lens(shape) if count)
    mask = spec.mask and ("boolean" if spec.mask == "bool" else "additive")
    rope = Rope(rotary_dim=spec.rotary_dim, interleaved=spec.rope_interleaved) if spec.rotary_dim else None
    kind = hashlib.sha256(repr((spec.key, *values.items())).encode()).hexdigest()[:6]
    phase = "decode" if shape.queries == shape.batch else "mixed" if len(batch) > 1 else "prefill"
    longest = f"max{sizes[2]}" if phase == "mixed" else ""
    name = (
        f"{phase}/{spec.q_heads}:{spec.kv_heads}x{spec.head_dim}-{kind}/{sizes[0]}seq{sizes[1]}q{longest}on{sizes[3]}"
    )
    return Workload.from_json(Workload(name, spec, batch, mask=mask, rope=rope, **values).to_json())


def _q_lens(shape: Shape) -> list[tuple[int, int]]:
    """Counts and lengths. Queries that the batch does not divide are taken for the longest prefills among decodes."""
    each, rest = divmod(shape.queries, shape.batch)
    if not rest:
        return [(shape.batch, each)]
    if not each:
        return [(rest, 1), (shape.batch - rest, 0)]
    beyond_first = max(shape.max_q_len or shape.queries, each + 1) - 1
    full, left = divmod(shape.queries - shape.batch, beyond_first)
    return [(full, beyond_first + 1), (int(left > 0), left + 1), (shape.batch - full - (left > 0), 1)]


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("attn_tune").warning("%s", message)


_recorders: dict[str, Recorder] = {}
_opening = threading.Lock()


def recorder() -> Recorder | None:
    if not (path := os.environ.get(RECORD_VARIABLE)):
        return None
    if path not in _recorders:
        with _opening:
            _recorders[path] = _recorders.get(path) or Recorder(Path(path).expanduser().resolve())
    return _recorders[path]
