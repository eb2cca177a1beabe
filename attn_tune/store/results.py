"""Winners as plain data: what a look-up needs of them, and their form in JSON, as shipped in db/ and as exported."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from importlib import resources
from typing import Any

from attn_tune.errors import InputError
from attn_tune.problem.fields import finite, whole
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.config import Config
from attn_tune.space.device import Device

FORMAT = 1
ARCH = re.compile(r"sm_\d+a?|(?!sm_)[\w.-]+", re.ASCII)  # it reaches a compiler's options


@dataclass(frozen=True)
class Result:
    name: str  # of the workload
    spec: Spec
    shape: Shape
    config: Config
    time_us: float | None  # None: a row of a table that was never measured
    fingerprint: str
    origin: str
    stands_in: bool = False  # for a winner whose kernel a portfolio has no room for
    default_us: float | None = None  # of the default config, beside which it was timed
    lender: str | None = None  # of such a row: the workload whose winner it has in place of a default

    def to_json(self) -> dict[str, Any]:
        problem = {"name": self.name, "spec": self.spec.to_json(), "shape": self.shape._asdict()}
        measured = {"time_us": self.time_us and round(self.time_us, 3), "fingerprint": self.fingerprint}
        measured |= {"default_us": round(self.default_us, 3)} if self.default_us else {}
        measured |= {"lender": self.lender} if self.lender else {}
        return problem | {"family": self.config.family, "knobs": self.config.knobs} | measured


def results_document(device: Device, results: Iterable[Result]) -> dict[str, Any]:
    return {"format": FORMAT, "device": asdict(device), "table": [result.to_json() for result in results]}


@contextmanager
def malformed_as_input_error() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"it lacks {error}") from None
    except (TypeError, AttributeError) as error:
        raise InputError(f"it is malformed: {error}") from None


def parse_results(document: Any, origin: str) -> tuple[Device, list[Result]]:
    with malformed_as_input_error():
        if whole("format", document["format"], 1) > FORMAT:
            raise InputError(
                f"it has format {document['format']}, from a newer attn-tune; this one reads up to {FORMAT}"
            )
        return device_from_json(document["device"]), [_result(entry, origin) for entry in document["table"]]


def device_from_json(entry: Any) -> Device:
    device = Device(**entry)
    if not (isinstance(device.target, str) and isinstance(device.name, str) and ARCH.fullmatch(device.arch)):
        raise InputError(f"{entry!r:.200} is not a device")
    whole("units", device.units, 1), whole("lanes", device.lanes, 1), whole("shared_bytes", device.shared_bytes, 0)
    return device


def config_from_json(family: Any, knobs: Any) -> Config:
    """Whether it is legal is for its family to say."""
    if not isinstance(family, str):
        raise InputError(f"family is {family!r:.60}; it must be text")
    return Config.of(family, {name: whole(name, value, 0) for name, value in knobs.items()})


def _result(entry: Any, origin: str) -> Result:
    shape = Shape(**{name: whole(name, size, 0, 2**63) for name, size in entry["shape"].items() if size is not None})
    config = config_from_json(entry["family"], entry["knobs"])
    times = {"time_us": entry["time_us"], "default_us": entry.get("default_us")}
    time_us, default_us = (None if x is None else finite(name, x, positive=True) for name, x in times.items())
    spec, version, lender = Spec(**entry["spec"]), entry["fingerprint"], entry.get("lender")
    return Result(entry["name"], spec, shape, config, time_us, version, origin, default_us=default_us, lender=lender)


@cache
def shipped_results(device: Device) -> list[Result]:
    files = sorted((file for file in resources.files("attn_tune.db").iterdir() if file.name.endswith(".json")), key=str)
    documents = (json.loads(file.read_bytes()) for file in files)
    own = (document for document in documents if document["device"] == asdict(device))
    return [result for document in own for result in parse_results(document, "the shipped results")[1]]
