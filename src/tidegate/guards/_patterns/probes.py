"""Hard inputs for one pattern.

A backtracking engine blows up on text that reaches a repeat, runs through it in many ways and
then fails. So a probe is a lead-in, a run of one unit, and an ending that spoils the match.
"""

from collections.abc import Iterator

import regex

from tidegate.guards._bounds import PROBE_LENGTH
from tidegate.guards._patterns.outline import Outline

_GENERIC_UNITS = (*"aA0 _-.,/@\né", "ab", "a0", "aA", "a ", "a.", "a-", "0.", "0,")
# The shorter ones get past a guard on length, such as (?=.{1,64}$).
_LENGTHS = (30, 60, 250, PROBE_LENGTH)


def probes(source: str, flags: int) -> Iterator[str]:
    outline = Outline(source, flags)
    spelled = [*source, *regex.findall(r"\w{2,}", source), outline.example]
    runs = dict.fromkeys([*outline.runs, *(("", unit) for unit in (*_GENERIC_UNITS, *spelled))])
    spoiler = outline.spoiler
    # The engine gives up at once unless the text that the pattern requires is somewhere in it.
    endings = ("", spoiler, spoiler + outline.example[-PROBE_LENGTH // 4 :] + spoiler)
    for length in _LENGTHS:
        for lead_in, unit in runs:
            for ending in endings:
                if unit and (count := (length - len(lead_in) - len(ending)) // len(unit)) > 0:
                    yield lead_in + unit * count + ending
