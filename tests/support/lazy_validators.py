"""Halves the cost of building the application, which the suite does hundreds of times.

FastAPI builds a validator for every field of every route, and a test calls only a few routes.
Servers that run as processes still build them all as they start.
"""

from contextlib import contextmanager
from functools import cached_property
from unittest.mock import patch

from fastapi._compat import ModelField


class _LazyField(ModelField):
    def __post_init__(self):
        pass

    @cached_property
    def _type_adapter(self):
        super().__post_init__()  # This sets the attribute.
        return vars(self)["_type_adapter"]


@contextmanager
def validators_on_demand():
    """Each field that is declared in the block builds its validator when it is first used."""
    with patch("fastapi._compat.v2.ModelField", _LazyField):
        yield
