from tidegate._core.credentials import key_digest, new_key


def test_any_one_mistyped_character_fails_the_checksum():
    key = new_key("krsk_")
    assert key_digest(key, "krsk_") is not None
    for at, character in enumerate(key):
        typo = key[:at] + ("0" if character != "0" else "1") + key[at + 1 :]
        assert key_digest(typo, "krsk_") is None


def test_a_key_of_another_kind_has_no_digest():
    assert key_digest(new_key("tg_live_"), "krsk_") is None
    assert key_digest("krsk_" + "\N{SNOWMAN}" * 40, "krsk_") is None
