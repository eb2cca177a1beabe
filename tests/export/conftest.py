import shutil

import pytest
from runtime.examples import DECODE, cli, default, plant, workload


@pytest.fixture(scope="session")
def exported(session_folders, tmp_path_factory):
    """The CPU bundle of a database with two winners for causal attention on pages."""
    if not shutil.which("cc"):
        pytest.skip("linking needs a C compiler")
    folder, prefill = tmp_path_factory.mktemp("export"), workload((64, 64), name="prefill", causal=True)
    for case, mark in ((DECODE, 11), (prefill, 22)):
        plant(case, default(case, partition_keys=mark), db=folder / "results.db")
    cli("export", "--db", folder / "results.db", "-o", folder / "bundle")
    return folder / "bundle"


@pytest.fixture
def bundle(exported, tmp_path):
    """A copy, elsewhere."""
    return shutil.copytree(exported, tmp_path / "bundle")
