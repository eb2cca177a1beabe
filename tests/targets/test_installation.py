"""What `pip install .` puts on a machine."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = {"attn_tune": "attn_tune", "db": "attn_tune/db", "search_spaces": "attn_tune/search_spaces"}


def test_the_wheel_has_every_file_and_the_launcher_finds_it(tmp_path):
    pytest.importorskip("setuptools", "77")
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "cli.py"):
        shutil.copy(ROOT / name, checkout)
    expected = {
        f"{package}/{file.relative_to(checkout / folder)}"
        for folder, package in FOLDERS.items()
        for file in (checkout / folder).rglob("*.*")
    }
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True, capture_output=True)
    with zipfile.ZipFile(next((checkout / "dist").iterdir())) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(site)

    # -S leaves out the hook of an editable install, so that only the wheel has the data folders.
    path = ":".join([str(site), *(entry for entry in sys.path if entry.endswith("-packages"))])
    (site / "torch.py").write_text("raise ImportError")  # tvm_ffi would spend seconds importing it
    command = [sys.executable, "-S", "cli.py", "show", "--db", str(tmp_path / "empty.db")]
    (tmp_path / "empty.db").touch()
    done = subprocess.run(command, cwd=checkout, env={"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0 and "no winners" in done.stderr, done.stderr

    done = subprocess.run(command, cwd=checkout, env={}, capture_output=True, text=True)
    assert done.returncode and "pip install" in done.stderr and "Traceback" not in done.stderr
