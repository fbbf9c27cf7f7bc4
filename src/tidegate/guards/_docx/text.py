"""The text of one WordprocessingML part, as a reader sees it with all changes accepted."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from tidegate.guards._bounds import MAX_XML_DEPTH
from tidegate.guards._docx.markup import Attributes, new_parser, parse, too_deep
from tidegate.guards._docx.refusals import not_docx, shown

# Word's namespace, and that of its equations: Transitional, then Strict.
_MATH_BY_WORD = {
    "http://schemas.openxmlformats.org/wordprocessingml/2006/main": (
        "http://schemas.openxmlformats.org/officeDocument/2006/math"
    ),
    "http://purl.oclc.org/ooxml/wordprocessingml/main": (
        "http://purl.oclc.org/ooxml/officeDocument/math"
    ),
}
_COMPATIBILITY = "http://schemas.openxmlformats.org/markup-compatibility/2006"
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Tab stops, formatting as it was before a change, and the pronunciation above a word.
_NEVER_SHOWN = ("tabs", "pPrChange", "rPrChange", "trPrChange", "tcPrChange", "rt")
_OTHER_ROOTS = {"workbook": "it is a spreadsheet", "presentation": "it is a presentation"}
_OFF = ("0", "false", "off")


def part_text(part: str, chunks: Iterable[bytes], root: str) -> str:
    reader = _Reader(part, root)
    try:
        parse(reader.parser, part, chunks)
        return reader.story.text()
    finally:
        # The reader and its parser refer to each other, so they outlive this call.
        reader.story = _Story()


class _Story:
    """A flow of paragraphs: the part's own, or a text box's."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        # Boxes follow the paragraph that anchors them, so that they don't split its sentence.
        self.boxes: list[str] = []
        self.joins_next_paragraph = False
        # For each open field, whether its instruction (or that of one around it) is being read.
        self.fields: list[bool] = []

    def end_with(self, mark: str, instead_of: str) -> None:
        if self.pieces and self.pieces[-1] == instead_of:
            self.pieces.pop()
        self.pieces.append(mark)

    def size(self) -> int:
        return len(self.pieces) + len(self.boxes)

    def text(self) -> str:
        while self.pieces and self.pieces[-1] == "\n":
            self.pieces.pop()
        return "".join(self.pieces + self.boxes)


class _Reader:
    def __init__(self, part: str, root: str) -> None:
        self.parser = new_parser()
        self.parser.StartElementHandler = partial(self._start_root, part, root)
        self.parser.EndElementHandler = self._end
        self.story = _Story()
        self._outer_stories: list[_Story] = []
        self._path: list[str] = []
        self._skipped_depth = 0
        self._sizes_before_branches: list[int] = []

    def _start_root(self, part: str, root: str, name: str, _attributes: Attributes) -> None:
        word, _, local = name.rpartition(" ")
        if word not in _MATH_BY_WORD or local != root:
            raise not_docx(_OTHER_ROOTS.get(local, f"{shown(part)} is not Word's markup"))
        self._w = w = f"{word} "
        math_text = f"{_MATH_BY_WORD[word]} t"
        self._on_start: dict[str, Callable[[Attributes], None]] = {
            **{w + name: partial(self._add, mark) for name, mark in _CHARACTERS.items()},
            **{w + name: lambda _: self._skip() for name in _NEVER_SHOWN},
            w + "t": self._start_text,
            math_text: self._start_text,
            w + "sym": self._symbol,
            w + "del": self._deletion,
            w + "moveFrom": self._deletion,
            w + "cellDel": lambda _: self._skip_enclosing("tc", "tcPr"),
            w + "vanish": self._hidden,
            w + "fldChar": self._field_mark,
            w + "footnote": self._note,
            w + "endnote": self._note,
            w + "txbxContent": self._start_box,
            f"{_COMPATIBILITY} AlternateContent": self._start_branches,
            f"{_COMPATIBILITY} Choice": self._branch,
            f"{_COMPATIBILITY} Fallback": self._branch,
        }
        self._on_end: dict[str, Callable[[], object]] = {
            w + "t": self._end_text,
            math_text: self._end_text,
            w + "p": self._end_paragraph,
            w + "tc": lambda: self.story.end_with("\t", instead_of="\n"),
            w + "tr": lambda: self.story.end_with("\n", instead_of="\t"),
            w + "txbxContent": self._end_box,
            f"{_COMPATIBILITY} AlternateContent": self._sizes_before_branches.pop,
        }
        self._path.append(name)
        self.parser.StartElementHandler = self._start

    def _start(self, name: str, attributes: Attributes) -> None:
        path = self._path
        path.append(name)
        if len(path) > MAX_XML_DEPTH:
            raise too_deep()
        if name in self._on_start and not self._skipped_depth:
            self._on_start[name](attributes)

    def _end(self, name: str) -> None:
        self._path.pop()
        if self._skipped_depth:
            if len(self._path) < self._skipped_depth:
                self._skipped_depth = 0
        elif name in self._on_end:
            self._on_end[name]()

    def _skip(self, levels_up: int = 0) -> None:
        """Ignore the rest of the current element, or of one around it."""
        self._skipped_depth = len(self._path) - levels_up

    def _is_inside(self, *parents: str) -> bool:
        return self._path[-1 - len(parents) : -1] == [self._w + name for name in parents]

    def _skip_enclosing(self, element: str, properties: str) -> None:
        if self._is_inside(element, properties):
            self._skip(levels_up=2)

    def _start_text(self, _attributes: Attributes) -> None:
        story = self.story
        if not (story.fields and story.fields[-1]):
            self.parser.CharacterDataHandler = story.pieces.append

    def _end_text(self) -> None:
        self.parser.CharacterDataHandler = None

    def _add(self, character: str, _attributes: Attributes) -> None:
        self.story.pieces.append(character)

    def _symbol(self, attributes: Attributes) -> None:
        with suppress(ValueError):
            code = bytes.fromhex(attributes.get(self._w + "char", ""))
            self.story.pieces.append(code.decode("utf-16-be"))

    def _deletion(self, _attributes: Attributes) -> None:
        self._skip()
        self._skip_enclosing("tr", "trPr")
        if self._is_inside("pPr", "rPr"):
            self.story.joins_next_paragraph = True

    def _hidden(self, attributes: Attributes) -> None:
        if attributes.get(self._w + "val") not in _OFF:
            self._skip_enclosing("r", "rPr")

    def _field_mark(self, attributes: Attributes) -> None:
        fields = self.story.fields
        match attributes.get(self._w + "fldCharType"):
            case "begin":
                fields.append(True)
            case "separate" if fields:
                fields[-1] = len(fields) > 1 and fields[-2]
            case "end" if fields:
                fields.pop()

    def _note(self, attributes: Attributes) -> None:
        # The other types are the rules that separate notes from the page.
        if attributes.get(self._w + "type", "normal") != "normal":
            self._skip()

    def _end_paragraph(self) -> None:
        story = self.story
        # A field that is never closed must not hide the rest of the document.
        story.fields.clear()
        if story.joins_next_paragraph:
            story.joins_next_paragraph = False
            return
        story.pieces.append("\n")
        if story.boxes:
            story.pieces += story.boxes
            story.boxes.clear()

    def _start_box(self, _attributes: Attributes) -> None:
        self._outer_stories.append(self.story)
        self.story = _Story()

    def _end_box(self) -> None:
        text = self.story.text()
        self.story = self._outer_stories.pop()
        if text:
            self.story.boxes += (text, "\n")

    def _start_branches(self, _attributes: Attributes) -> None:
        self._sizes_before_branches.append(self.story.size())

    def _branch(self, _attributes: Attributes) -> None:
        """Keep the first branch with text: a box is in every branch, an emoji only in the last."""
        if self._sizes_before_branches and self.story.size() > self._sizes_before_branches[-1]:
            self._skip()
