"""What the proofs of parsers share. PROOF_EXAMPLES makes them search longer."""

import os

from hypothesis import settings
from hypothesis import strategies as st

many = settings(max_examples=40 * int(os.environ.get("PROOF_EXAMPLES", "4")))
ANY_TEXT = st.text(st.characters(exclude_categories=()), max_size=8)


def soup(*words):
    """Text made of a grammar's own words, which gets deeper than random text does."""
    return st.lists(st.sampled_from(words) | ANY_TEXT, max_size=8).map("".join)


@st.composite
def damaged(draw, originals, *words):
    """Bytes with up to three short stretches replaced, by random bytes or by one of `words`."""
    data = draw(originals)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=3) | st.sampled_from(words).map(str.encode))
        data = data[:start] + patch + data[start + draw(st.integers(0, 12)) :]
    return data
