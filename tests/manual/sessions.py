"""Checks a `console` block, which shows commands after `$ ` and what each of them prints."""

import re

from tests.manual.pages import filled

# What differs from one reader to the next: ids, keys, times, and the seconds left to wait.
_VARYING = re.compile(
    r"[0-9a-f]{8}-[0-9a-f-]{27}"
    r"|(?<=krsk_)(…|\w{40})|(?<=tg_live_)(…|\w{40})"
    r"|\d{4}-\d\d-\d\dT[\d:.]+Z"
    r'|(?:(?<=retry-after: )|(?<=again in )|(?<="retryAfterSeconds":))\d+'
)


def steps(session):
    """Each command, with the output that is shown for it."""
    return [step.partition("\n")[::2] for step in re.split(r"^\$ ", session, flags=re.M)[1:]]


def looks_like(output, shown):
    """A line that is only `…` stands for any lines. The widths of columns don't matter."""
    pattern = "".join(r"(.*\n)*" if line == "…\n" else re.escape(line) for line in _lines(shown))
    return re.fullmatch(pattern, "".join(_lines(output))) is not None


def follow(terminal, session):
    for command, shown in steps(session):
        (output,) = terminal.type(command)
        assert looks_like(output, filled(shown, terminal.real)), f"$ {command}\n{output}"


def _lines(text):
    return [" ".join(_VARYING.sub("*", line).split()) + "\n" for line in text.splitlines()]
