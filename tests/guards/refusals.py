import pytest

from tidegate import TidegateError


def refusal(guard, *arguments, **options):
    """The error that the call must raise."""
    with pytest.raises(TidegateError) as raised:
        guard(*arguments, **options)
    return raised.value
