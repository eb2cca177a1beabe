"""The documented example of a family from another package."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from runtime.examples import RAGGED, python, workload_file

EXAMPLE = Path(__file__).parents[2] / "examples" / "family"
VERSION = "from attn_tune.targets.compiling import fingerprint; print(fingerprint('llvm'))"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Holds what pip would install, for new processes."""
    shutil.copytree(EXAMPLE / "rowwise", tmp_path / "rowwise")
    (about := tmp_path / "rowwise-0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: rowwise\nVersion: 0\n")
    ((group, entries),) = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (about / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    return tmp_path


def test_it_is_tuned_and_served(site):
    (space := site / "space.toml").write_text('family = "rowwise"\n[knobs]\nrows = [1, 4]')
    program = """
        import json, sys, attn_tune as at
        from attn_tune.problem.checker import Checker
        from attn_tune.store.database import Database, read
        from runtime.examples import RAGGED, inputs, plant, run
        at.search(sys.argv[1], "cpu", space=sys.argv[2])
        (history,) = read(None, Database.histories)
        plant(RAGGED, next(trial.config for trial in history.trials if trial.config.family == "rowwise"))
        Checker(inputs(RAGGED)).check(run(at, inputs(RAGGED)))
        print(json.dumps([at.lookup(RAGGED, "cpu").family, [[x.config.family, x.error] for x in history.trials]]))
    """
    served, trials = json.loads(python(program, workload_file(site, RAGGED), space))
    assert served == "rowwise" and trials == [["cpu", None], ["rowwise", None], ["rowwise", None]]


def test_editing_it_outdates_its_kernels(site):
    before = python(VERSION)
    with (site / "rowwise" / "generate.py").open("a") as file:
        file.write("# edited\n")
    assert python(VERSION) != before


def test_a_broken_one_is_named_and_the_others_serve(site):
    (site / "rowwise" / "rules.py").write_text("1 / 0")
    program = """
        import logging, sys
        logging.basicConfig(stream=sys.stdout)
        from attn_tune.kernels.families import FAMILIES
        assert "cpu" in FAMILIES and "rowwise" not in FAMILIES
    """
    assert "rowwise.rules:RowwiseTiling: division by zero" in python(program)
