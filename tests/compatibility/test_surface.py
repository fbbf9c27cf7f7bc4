from tests.compatibility.surface import (
    ADDED,
    RELEASED,
    TYPESCRIPT,
    breaks,
    recorded,
    surface,
    typescript_surface,
)
from tidegate import Gate


def test_the_public_surface_only_grows():
    before, now = recorded(RELEASED), surface()
    assert breaks(before, now) == [], "programs written for an earlier release would break"
    assert now - before == recorded(ADDED), "run python -m tests.compatibility.surface"


def test_the_typescript_surface_only_grows():
    before, now = recorded(TYPESCRIPT), typescript_surface()
    assert breaks(before, now) == [], "programs written for an earlier release would break"
    assert now == before, "run python -m tests.compatibility.surface --typescript"


def test_a_bound_may_only_be_widened():
    before = {"body.n: type=integer minimum=1 maximum=8"}
    assert breaks(before, {"body.n: type=integer minimum=1 maximum=32"}) == []
    for narrowed in ("type=integer minimum=1 maximum=7", "type=integer minimum=2 maximum=9"):
        assert breaks(before, {f"body.n: {narrowed}"}) == [*before]


def test_a_renamed_or_newly_required_argument_is_a_break(monkeypatch):
    before = surface()
    monkeypatch.setattr(Gate, "check", lambda self, limits, *, key, tenant=None, units=1: None)
    assert breaks(before, surface()) == [
        "python tidegate.Gate.check defaults cost to 1",
        "python tidegate.Gate.check needs key",
        "python tidegate.Gate.check takes amounts",
        "python tidegate.Gate.check takes cost",
    ]
