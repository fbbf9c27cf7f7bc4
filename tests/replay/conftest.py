import pytest

from tests.replay.logs import Replayer


@pytest.fixture
def replay(tmp_path):
    return Replayer(tmp_path)
