import pytest

from tests.middleware.frameworks import FRAMEWORKS, Builder, later


@pytest.fixture(params=FRAMEWORKS)
def build(request):
    with Builder(request.param) as builder:
        yield builder


@pytest.fixture(params=["sync", "async"])
def given(request):
    """Passes a function through, or makes it async."""
    return later if request.param == "async" else lambda function: function
