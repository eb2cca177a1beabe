import pytest
from integrations.relax.browser import Browser
from places import Place


@pytest.fixture
def place(request, tmp_path):
    if request.param == "browser":
        with Browser.open(tmp_path) as browser:
            yield browser
    else:
        yield Place.open(request.param, request.node.name)
