"""Writes Office Math equations on one line, as in `x=(-b±√(b^2-4ac))/(2a)`."""

import re

from tidegate.guards._docx.markup import is_on

STRUCTURES = [
    *("oMathPara", "oMath", "f", "rad", "func", "nary", "d", "m", "eqArr"),
    *("sPre", "sSub", "sSubSup", "sSup", "limLow", "limUpp"),
    *("acc", "bar", "groupChr", "box", "borderBox", "phant"),
]
ARGUMENTS = ["e", "num", "den", "sub", "sup", "deg", "fName", "lim", "mr"]

# Marks where a space is needed if two terms meet, as in `1 1/2`. XML can't hold this character.
_GAP = "\0"
_GAP_BETWEEN_TERMS = re.compile(r"(?<=[\w)\]])\0+(?=[\w(\[√])")
_FRACTION_AS_DIVISOR = re.compile(r"([÷/] ?)\0+([^\0/]+/[^\0]+)(?=\0)")
_ONE_TERM = re.compile(r"\d+([.,]\d+)?|.[\u0300-\u036f\u20d0-\u20ff]*|\([^()]*\)|", re.DOTALL)


def close_gaps(text: str) -> str:
    """Puts spaces around the equations in a finished text, only where terms would run together."""
    if _GAP not in text:
        return text
    text = _FRACTION_AS_DIVISOR.sub(r"\1(\2)", text)
    return _GAP_BETWEEN_TERMS.sub(" ", text).replace(_GAP, "")


class MathElement:
    """Collects the properties and arguments of one of STRUCTURES or ARGUMENTS."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.properties: dict[str, str | None] = {}
        self.arguments: list[tuple[str, str]] = []

    def takes(self, child: "MathElement") -> bool:
        """Returns whether `child` is one of its arguments, rather than a piece of its text."""
        return child.name in ARGUMENTS or self.name == "oMathPara"

    def text(self, left_out: set[str]) -> str:
        """Returns its arguments in their notation, and adds to `left_out` what that can't show."""
        every = [text for _, text in self.arguments]
        if "del" in self.properties:  # Its tracked deletion leaves whatever was not deleted too.
            return "".join(every)
        base = self._argument("e")
        match self.name:
            case "f":
                top, bottom = (_term(self._argument(name)) for name in ("num", "den"))
                bar = "¦" if self.properties.get("type") == "noBar" else "/"
                return f"{_GAP}{close_gaps(top)}{bar}{close_gaps(bottom)}{_GAP}"
            case "sSub" | "sSup" | "sSubSup":
                return f"{base if base.isalpha() else _term(base)}{self._scripts()}{_GAP}"
            case "sPre":
                return f"{_GAP}({self._scripts()}){base}"
            case "limLow" | "limUpp":
                mark = "_" if self.name == "limLow" else "^"
                return f"{base}{mark}{_term(self._argument('lim'))}{_GAP}"
            case "nary":
                return f"{self._character('chr', '∫')}{self._scripts()} {base}"
            case "rad":
                degree = self._argument("deg")
                root = f"√({degree}&{base})" if degree else f"√{_term(base)}"
                return root + _GAP
            case "func":
                return f"{_GAP}{self._argument('fName')}{_GAP}{base}"
            case "d":
                inside = self._character("sepChr", "|").join(every)
                return self._character("begChr", "(") + inside + self._character("endChr", ")")
            case "acc":
                return _term(base) + self._character("chr", "\u0302")
            case "bar":
                return _term(base) + ("\u0305" if self.properties.get("pos") == "top" else "\u0332")
            case "groupChr":
                return f"{self._character('chr', '⏟')}({base})"
            case "m" | "eqArr":
                return "; ".join(every)
            case "mr":
                return ", ".join(every)
            case "oMathPara":
                return "\n".join(every)
            case "phant" if not is_on(self.properties.get("show")):
                return ""
            case "borderBox" if any(name.startswith("strike") for name in self._switched_on()):
                left_out.add("strikethrough")
        return "".join(every)

    def _argument(self, name: str) -> str:
        if f"{name}Hide" in self._switched_on():
            return ""
        return "".join(text for each, text in self.arguments if each == name).strip(_GAP)

    def _switched_on(self) -> list[str]:
        return [name for name, value in self.properties.items() if is_on(value)]

    def _character(self, name: str, default: str) -> str:
        return (self.properties[name] or "")[:1] if name in self.properties else default

    def _scripts(self) -> str:
        scripts = {"_": self._argument("sub"), "^": self._argument("sup")}
        return "".join(mark + _term(text) for mark, text in scripts.items() if text)


def _term(text: str) -> str:
    """Puts parentheses around anything but a number, one character or a group that has them."""
    return text if _ONE_TERM.fullmatch(text) else f"({text})"
