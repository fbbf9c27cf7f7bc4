"""Finds the word that a typing slip was meant to be, for the hint in an error."""

from collections.abc import Iterable
from difflib import SequenceMatcher

_LEAST_LIKENESS = 0.66


def intended_word(given: str, valid: Iterable[str]) -> str | None:
    """Returns the one valid word that `given` is a slip of, or None if none or several are.

    A word that is merely similar is never offered, since taking it would change the meaning, as
    `second` would for `microsecond`, or `tier1` for `tier2`.
    """
    near = [word for word in valid if _is_slip(given, word)]
    return near[0] if len(near) == 1 else None


def _is_slip(given: str, word: str) -> bool:
    if abs(len(given) - len(word)) > 1 or given[:1] != word[:1]:
        return False
    if [each for each in given if each.isdigit()] != [each for each in word if each.isdigit()]:
        return False
    likeness = SequenceMatcher(None, given, word)
    matched = sum(block.size for block in likeness.get_matching_blocks())
    return max(len(given), len(word)) - matched <= 1 and likeness.ratio() >= _LEAST_LIKENESS
