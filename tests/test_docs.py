"""The manual's examples run, its links lead somewhere, and it names all that there is."""

import re
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from runtime.examples import cli

import attn_tune as at
from attn_tune.commands import main
from attn_tune.problem.workload import DEFAULTS, read_workloads
from attn_tune.runtime.options import Options
from attn_tune.store.connection import migrations

ROOT = Path(__file__).parents[1]
on_each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
# A block after "`name`:" is the content of that file.
BLOCK = re.compile(r"(?:`(?P<file>[\w.]+)`:\n\n)?^```(?P<language>\w+)\n(?P<code>.*?)^```", re.DOTALL | re.MULTILINE)


def empty_database():
    connection = sqlite3.connect(":memory:")
    connection.executescript("".join(migrations()))
    return closing(connection)


def try_command(line):
    """An export of a file on the page is run, since examples use it. The others take minutes, and are only parsed."""
    name, *options = shlex.split(line, comments=True)[1:]
    if name == "export" and "workloads.json" in options:
        if not shutil.which("cc"):
            pytest.skip("linking needs a C compiler")
        cli(name, *options)
    else:
        main.commands[name].make_context(name, options)


@on_each_page
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dispatcher, names = at.Dispatcher(), {}
    for name in set(dir(at)) & set(dir(dispatcher)):  # the package's own may have read another test's database
        monkeypatch.setattr(at, name, getattr(dispatcher, name))
    for file, language, code in BLOCK.findall(page.read_text()):
        if file and language in ("json", "toml"):
            Path(file).write_text(code)
            if file == "workloads.json":
                assert read_workloads(file)
        elif language == "python":
            for package in re.findall(r"^(?:import|from) (torch|transformers)\b", code, re.MULTILINE):
                pytest.importorskip(package)
            exec(compile(code, page.name, "exec"), names)
        elif language == "sql":
            with empty_database() as connection:
                connection.execute(code)
        elif language == "sh":
            for line in re.findall(r"^attn-tune [^|>\n]*", code.replace("\\\n", ""), re.MULTILINE):
                try_command(line)


@on_each_page
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def absent_from(page, names):
    text = (ROOT / page).read_text()
    return [name for name in names if not re.search(rf"[`(]{re.escape(name)}\b", text)]


def test_everything_is_named():
    source = "".join(file.read_text() for file in ROOT.glob("attn_tune/**/*.py"))
    variables = set(re.findall(r"ATTN_TUNE_[A-Z]+", source))
    assert absent_from("docs/calls.md", [*at.__all__, *Options.__annotations__, *variables]) == []

    flags = {x.opts[-1] for command in main.commands.values() for x in command.params if x.opts[-1].startswith("-")}
    elsewhere = absent_from("docs/models.md", absent_from("docs/export.md", flags))
    assert absent_from("docs/tuning.md", [*DEFAULTS, *elsewhere, *(f"attn-tune {x}" for x in main.commands)]) == []

    with empty_database() as connection:
        columns = connection.execute(
            "SELECT info.name FROM sqlite_master, pragma_table_info(sqlite_master.name) AS info"
        )
        assert absent_from("docs/database.md", [name for (name,) in columns]) == []
    assert absent_from("README.md", [f"docs/{page.name}" for page in ROOT.glob("docs/*.md")]) == []
