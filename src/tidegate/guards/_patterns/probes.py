"""Generates inputs that are hard for one pattern.

A backtracking engine blows up on text that reaches a repeat, runs through it in many ways and then
fails. So a probe is a lead-in, a run of one unit, and an ending that spoils the match.
"""

import string
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, zip_longest

import regex

from tidegate.guards._bounds import PROBE_LENGTH

_GENERIC_UNITS = (*"aA0 _-.,/@\né", "ab", "a0", "aA", "a ", "a.", "a-", "0.", "0,")
# The shorter ones get past a guard on length, such as (?=.{1,64}$).
_LENGTHS = (30, 60, 250, PROBE_LENGTH)

_TOKEN = regex.compile(
    r"""
      (?P<ignored> \(\?\#[^)]*\) | \(\?[\w^-]*\) | \(\*[^)]*\) | \(\?(?:P[=>]|[&+])\w+\)
                 | [$^] | \\[AbBGKmMZz] | \\[1-9]\d? | \\g<\w+> )
    | (?P<look>    \(\?<?[=!] )
    | (?P<open>    \( (?: \?P?<\w+> | \?[\w^-]*: | \?[>|] | \?\(\w+\) | \? )? )
    | (?P<close>   \) )
    | (?P<bar>     \| )
    | (?P<repeat>  (?: [*+?] | \{ (?=[\d,]) (?P<least>\d*) ,?\d* \} ) [?+]? )
    | (?P<atom>    \[ \^? \]? (?: \[:\^?\w+:\] | \\. | [^\]] )* \]
                 | \\[pPN]\{[^}]*\} | \\[pP]\w | \\x\w{2} | \\u\w{4} | \\U\w{8} | \\0\d{0,2}
                 | \\. | . )
    """,
    regex.VERBOSE | regex.DOTALL,
)
_COMMENT_OR_SPACE = regex.compile(r"(\\.|\[(?:\\.|[^\]])*\])|\s+|#.*")
_ALPHABET = string.printable + "\0é"
_ATOM_FLAGS = regex.IGNORECASE | regex.DOTALL | regex.ASCII | regex.VERSION1
_MAX_EXAMPLES = 12
_MAX_EXAMPLE_LENGTH = PROBE_LENGTH // 2


def probes(source: str, flags: int) -> Iterator[str]:
    outline = _Outline(source, flags)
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


class _Outline:
    """Reads a valid pattern just well enough to write text that reaches each of its repeats.

    `example` is a text that it probably matches, and `spoiler` holds a character that each of its
    atoms rejects. `runs` are pairs of the text that leads to a repeat and a unit that it accepts.

    A misreading only makes a weaker probe, because the real engine judges every one.
    """

    def __init__(self, source: str, flags: int) -> None:
        if flags & regex.VERBOSE:
            source = _COMMENT_OR_SPACE.sub(r"\1", source)
        self._tokens = list(_TOKEN.finditer(source))[::-1]
        atoms = dict.fromkeys(token[0] for token in reversed(self._tokens) if token["atom"])
        self._members, alphabet = _members(list(atoms), source, flags & _ATOM_FLAGS)
        self._sharing = Counter(chain.from_iterable(self._members.values()))
        rejected = (
            next((char for char in "\n\0" + alphabet if char not in members), "")
            for members in self._members.values()
        )
        self.spoiler = "".join(dict.fromkeys(rejected)) or "\n"
        self.runs: list[tuple[str, str]] = []
        self.example = self._alternatives("")[0]

    # Each method below consumes one construct, and returns examples of what it matches.

    def _alternatives(self, lead_in: str) -> list[str]:
        branches = [self._sequence(lead_in)]
        while self._take("bar"):
            branches.append(self._sequence(lead_in))
        mixed = (text for row in zip_longest(*branches) for text in row if text is not None)
        return list(dict.fromkeys(mixed))

    def _sequence(self, lead_in: str) -> list[str]:
        texts = [""]
        while self._tokens and self._tokens[-1].lastgroup not in ("bar", "close"):
            part = self._repeated((lead_in + texts[0])[:_MAX_EXAMPLE_LENGTH])
            texts = [
                (texts[i % len(texts)] + part[i % len(part)])[:_MAX_EXAMPLE_LENGTH]
                for i in range(max(len(texts), len(part)))
            ]
        return texts

    def _repeated(self, lead_in: str) -> list[str]:
        texts = self._single(lead_in)
        while repeat := self._take("repeat"):
            units = [*texts, "".join(texts[:2]), "".join(texts)]
            self.runs += [(lead_in, unit) for unit in units]
            least = int(repeat["least"] or repeat[0].startswith("+"))
            times = min(max(least, 1), _MAX_EXAMPLE_LENGTH)
            texts = [(text * times)[:_MAX_EXAMPLE_LENGTH] for text in texts[:_MAX_EXAMPLES]]
            if least == 0:
                texts.append("")
        return texts

    def _single(self, lead_in: str) -> list[str]:
        token = self._tokens.pop()
        if token["atom"]:
            # The more atoms accept a character, the more ways there are to match a run of it.
            members = self._members[token[0]] or [""]
            shared = max(members, key=self._sharing.__getitem__)
            return list(dict.fromkeys([shared, members[0], members[-1]]))
        if token["open"] or token["look"]:
            texts = self._alternatives(lead_in)
            self._take("close")
            if token["open"]:
                return texts
        return [""]

    def _take(self, kind: str) -> "regex.Match[str] | None":
        return self._tokens.pop() if self._tokens and self._tokens[-1][kind] else None


def _members(atoms: list[str], source: str, flags: int) -> tuple[dict[str, list[str]], str]:
    """Returns the characters that each atom accepts, and an alphabet with some for every atom."""
    alphabet = "".join(dict.fromkeys(_ALPHABET + source))
    compiled = {}
    for atom in atoms:
        with suppress(regex.error):
            compiled[atom] = pattern = regex.compile(atom, flags)
            if not pattern.search(alphabet) and (found := pattern.search(_every_character())):
                alphabet += found[0]
    regex.purge()
    found_by_atom = {atom: pattern.findall(alphabet) for atom, pattern in compiled.items()}
    return {atom: found_by_atom.get(atom, []) for atom in atoms}, alphabet


@cache
def _every_character() -> str:
    """Returns the first two planes of Unicode, which hold the living scripts and the emoji."""
    return "".join(map(chr, range(0x20000)))
