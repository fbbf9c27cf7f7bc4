import hashlib
from urllib.parse import quote

import pytest

from tidegate._core.subjects import escape


def test_every_character_is_spelled_as_in_a_url():
    for character in map(chr, range(0x800)):
        for subject in (character, f"a{character}", f"{character}-1"):
            assert escape(subject) == quote(subject, safe="@")


@pytest.mark.parametrize(
    ("subject", "spelled"),
    [("", ""), ("._~@-", "._~@-"), ("a" * 48, "a" * 48), ("\ud800", "%ED%A0%80")],
)
def test_the_edges_of_a_plain_subject(subject, spelled):
    assert escape(subject) == spelled


def test_a_subject_too_long_to_spell_is_a_digest():
    assert escape("a" * 49) == "#" + hashlib.sha256(b"a" * 49).hexdigest()[:40]
