import pytest
from places import Place


@pytest.fixture
def place(request):
    return Place.open(request.param, request.node.name)
