"""Each reader is given good files with a few parts changed. It must refuse them by name, or read something usable."""

import copy
import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from problem.test_models import CASES
from runtime.examples import CPU, DECODE, DENSE, PEAKS, default, plant, sql

from attn_tune.commands import main
from attn_tune.errors import InputError
from attn_tune.kernels.families import FAMILIES
from attn_tune.problem.grid import model_grid
from attn_tune.problem.models import read_model
from attn_tune.problem.workload import DEFAULTS, Workload, read_workloads
from attn_tune.runtime.bundle import Manifest
from attn_tune.space.search_space import read_spaces
from attn_tune.store.database import Database
from attn_tune.store.records import OK, Trial
from attn_tune.targets.compiling import fingerprint
from attn_tune.tuner.candidates import Candidates

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
WORDS = [
    "",
    "tree",
    "dense",
    "csr",
    "float32",
    "cpu",
    "sliding_attention",
    "base",
    "axes",
    "q_len",
    "'; --",
    "\0\ud800",
]
SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(-1, 130), st.integers(), st.floats(), st.sampled_from([2**31, 2**63, *WORDS])
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner), max_leaves=4
)


def places_in(value):
    """Each container with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@st.composite
def changed(draw, *documents):
    root = [copy.deepcopy(draw(st.sampled_from(documents)))]
    for _ in range(draw(st.integers(1, 2))):
        places = list(places_in(root))
        container, key = places[draw(st.integers(0, len(places) - 1))]
        if container is not root and draw(st.integers(0, 4)) == 4:
            del container[key]
        else:
            container[key] = draw(SCALARS | VALUES)
    return root[0]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing") / "file.json"


def outcome(read, file, text):
    """None if the file is refused."""
    file.write_text(text)
    try:
        return read(file)
    except InputError as error:
        assert str(file) in str(error) and len(str(error)) < 1000
    return None


WORKLOADS = [DEFAULTS | x.to_json() | {"rope": {"base": 500, "rotary_dim": 32}} for x in (DECODE, DENSE)]


@seeded
@given(changed(*([entry] for entry in WORKLOADS)))
def test_workload_files(file, document):
    for workload in outcome(read_workloads, file, json.dumps(document)) or ():
        assert Workload.from_json(json.loads(json.dumps(workload.to_json()))) == workload
        assert workload.name.isprintable() and workload.shape.batch == len(workload.kv_lens)


@seeded
@given(changed(*(case[0] for case in CASES.values())))
def test_model_configs(file, document):
    if model := outcome(lambda path: read_model(str(path)), file, json.dumps(document)):
        with suppress(InputError):  # its heads may be past the kernels' limits
            assert all(PEAKS.floor_us(workload) > 0 for workload in model_grid(model, is_host=True))


def toml(document):
    """Most JSON values are TOML too."""
    if isinstance(document, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(value)}" for key, value in document.items()) + "}"
    return json.dumps(document)


@seeded
@given(changed({"family": "cpu", "knobs": {name: [value] for name, value in default(DECODE).values}}))
def test_search_spaces(file, document):
    entries = document.items() if isinstance(document, dict) else [("family", document)]
    text = "\n".join(f"{json.dumps(key)} = {toml(value)}" for key, value in entries)
    if spaces := outcome(lambda path: read_spaces(path, {"cpu": FAMILIES["cpu"].space()}), file, text):
        assert all(FAMILIES["cpu"].is_legal(DECODE.spec, CPU, x) for x in Candidates(DECODE, CPU, spaces))


MANIFEST = json.loads(Path(__file__).with_name("runtime").joinpath("format_1.json").read_text())
MANIFEST["table"] = [row | {"knobs": default(DECODE).knobs} for row in MANIFEST["table"]]
MANIFEST["kernels"] = {"symbol": {"program": {}, "arguments": []}}


@seeded
@given(changed(MANIFEST))
def test_manifests(document):
    with suppress(InputError):
        table = Manifest.parse(json.dumps(document).encode()).table
        if choice := table.choose(DECODE.spec, DECODE.shape, compiled_only=True):
            assert table.is_legal(DECODE.spec, choice.config) and (choice.time_us is None or choice.time_us > 0)


@pytest.fixture(scope="module")
def database(file):
    with Database.writing(path := file.with_name("good.db")) as opened:
        subject = opened.subject(CPU, PEAKS, DECODE, fingerprint("llvm"))
        opened.add_trial(subject, Trial(default(DECODE), OK, 10.0, 0.1))
        opened.add_trial(subject, Trial(default(DECODE, partition_keys=7), "crash", error="gone"))
    plant(DECODE, default(DECODE), db=path)
    return path


def check_commands(path):
    """Serving reads as `explain` does."""
    before, merged = path.read_bytes(), path.with_name("merged.db")
    for command in (
        ["show", "--db", path],
        ["explain", "--target", "cpu", "--db", path],
        ["merge", path, "--db", merged],
    ):
        result = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
        assert result.exit_code == 0 or path.name in result.stderr
    merged.unlink(missing_ok=True)
    assert path.read_bytes() == before


@settings(seeded, max_examples=40)
@given(st.data())
def test_databases_with_an_edited_cell(database, data):
    (path := database.with_name("edited.db")).write_bytes(database.read_bytes())
    cells = "SELECT x.name, y.name FROM sqlite_master x, pragma_table_info(x.name) y WHERE x.type = 'table'"
    table, column = data.draw(st.sampled_from(sql(path, cells)))
    value = data.draw(st.none() | st.integers(-1, 2**63 - 1) | st.floats() | st.binary() | VALUES.map(json.dumps))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"UPDATE OR IGNORE {table} SET {column} = ? WHERE '{column}' != 'id'", [value])
    check_commands(path)


@settings(seeded, max_examples=40)
@given(st.data())
def test_databases_with_a_damaged_byte(database, data):
    content = bytearray(database.read_bytes())
    used = [at for at, byte in enumerate(content) if byte]
    content[used[data.draw(st.integers(0, len(used) - 1))]] ^= data.draw(st.integers(1, 255))
    (path := database.with_name("damaged.db")).write_bytes(content)
    check_commands(path)
