from tests.compatibility.surface import ADDITIONS, SNAPSHOT, breaks, surface
from tidegate import Gate


def test_the_public_surface_only_grows():
    before, now = set(SNAPSHOT.read_text().splitlines()), surface()
    assert breaks(before, now) == [], "programs written for an earlier release would break"
    added = set(ADDITIONS.read_text().splitlines())
    assert now - before == added, "record the additions: python -m tests.compatibility.surface"


def test_a_renamed_or_newly_required_argument_is_a_break(monkeypatch):
    before = surface()
    monkeypatch.setattr(Gate, "check", lambda self, limits, *, key, tenant=None, units=1: None)
    assert breaks(before, surface()) == [
        "python tidegate.Gate.check defaults cost to 1",
        "python tidegate.Gate.check needs key",
        "python tidegate.Gate.check takes cost",
    ]
