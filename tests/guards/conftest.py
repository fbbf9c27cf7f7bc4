import pytest

from tidegate.guards._patterns import guard


@pytest.fixture(autouse=True)
def _no_remembered_trials():
    guard._trial.cache_clear()


@pytest.fixture
def patient(monkeypatch):
    """Lifts the wall-clock limit on a trial, so that only CPU time decides a test."""
    monkeypatch.setattr(guard, "TRIAL_SECONDS", 60)
