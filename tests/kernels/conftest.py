import pytest
from places import EACH_FAMILY, Place, named


def pytest_generate_tests(metafunc):
    """A test that takes `place` runs once for each family, unless it names its own places."""
    named_by_test = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "place" in metafunc.fixturenames and not any("place" in names for names in named_by_test):
        metafunc.parametrize("place", [named(name) for name in EACH_FAMILY], indirect=True)


@pytest.fixture
def place(request):
    return Place.open(request.param, request.node.name)
