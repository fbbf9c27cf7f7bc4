"""Reads the text of one WordprocessingML part, as a reader sees it with all changes accepted.

Whatever Word would show and the text doesn't is named in a set, `left_out`.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from tidegate.guards._bounds import MAX_UNKNOWN_ELEMENTS, MAX_XML_DEPTH
from tidegate.guards._docx import equations, vocabulary
from tidegate.guards._docx.equations import MathElement, close_gaps
from tidegate.guards._docx.fields import FORM_SETTINGS, Field
from tidegate.guards._docx.formatting import (
    PLAIN,
    RUN_PROPERTIES,
    Format,
    Properties,
    Styles,
    set_property,
)
from tidegate.guards._docx.markup import Attributes, is_on, new_parser, parse, too_deep
from tidegate.guards._docx.refusals import not_docx, shown
from tidegate.guards._docx.story import Story
from tidegate.guards._docx.symbols import PRIVATE_USE, inserted_symbol

_OTHER_ROOTS = {"workbook": "it is a spreadsheet", "presentation": "it is a presentation"}
_MORE_UNKNOWN = "more unknown elements"

_OnEnd = Callable[[], object] | None
_Handler = Callable[[Attributes], _OnEnd]
"""Handles the start of an element, and returns what is to be done at its end."""


def part_text(
    part: str, chunks: Iterable[bytes], root: str, styles: Styles, left_out: set[str]
) -> str:
    """Returns a part's text, and adds to `left_out`. `root` is the element that it must have."""
    reader = _Reader(part, root, styles, left_out)
    try:
        parse(reader.parser, part, chunks)
        text = close_gaps(reader.story.finish())
    finally:
        # The reader and its parser refer to each other, so they outlive this call.
        reader.story = Story(left_out)
    if not text.isascii() and PRIVATE_USE.search(text):
        left_out.add("symbols outside Unicode")
    return text


_MOST_COLUMNS = 63  # As in Word.


class _Scope:
    """Holds the handlers that apply inside one kind of element, by the name of a child."""

    def __init__(
        self,
        handlers: dict[str, _Handler],
        other: Callable[[str, Attributes], _OnEnd] | None = None,
    ) -> None:
        self.handlers = handlers
        self.other = other


class _Reader:
    """Follows a part's elements as they stream, and writes their text to a story."""

    def __init__(self, part: str, root: str, styles: Styles, left_out: set[str]) -> None:
        self.parser = new_parser()
        self.parser.StartElementHandler = partial(self._start_root, part, root)
        self.parser.EndElementHandler = self._end
        self.story = Story(left_out)
        self._styles = styles
        self._left_out = left_out
        self._default_style = styles.paragraph_style(None)
        self._default_format = styles.format(self._default_style, ())
        self._is_numbered_by_default = self._is_numbered(self._default_style)
        # For each open element, what to do at its end, and the scope to go back to.
        self._open: list[tuple[_OnEnd, _Scope]] = []
        self._run_properties: Properties = {}
        self._math: list[MathElement] = []
        self._sizes_before_branches: list[int] = []

    def _start_root(self, part: str, root: str, name: str, _attributes: Attributes) -> None:
        word, _, local = name.rpartition(" ")
        if word not in vocabulary.MATH_BY_WORD or local != root:
            raise not_docx(_OTHER_ROOTS.get(local, f"{shown(part)} is not Word's markup"))
        self._w, self._m = f"{word} ", f"{vocabulary.MATH_BY_WORD[word]} "
        self._build_scopes(self._w, self._m)
        self._scope = self._content
        self._open.append((None, self._content))
        self.parser.StartElementHandler = self._start

    def _start(self, name: str, attributes: Attributes) -> None:
        scope = self._scope
        if len(self._open) == MAX_XML_DEPTH:
            raise too_deep()
        if handler := scope.handlers.get(name):
            self._open.append((handler(attributes), scope))
        else:
            self._open.append((scope.other and scope.other(name, attributes), scope))

    def _end(self, _name: str) -> None:
        on_end, self._scope = self._open.pop()
        if on_end:
            on_end()

    def _build_scopes(self, w: str, m: str) -> None:
        def enter(scope: _Scope, name: str | None = None) -> _Handler:
            return partial(self._enter, scope, name)

        self._skipped = _Scope({})
        skip = enter(self._skipped)
        skipped = {w + name: skip for name in vocabulary.SKIPPED}
        branches: dict[str, _Handler] = {
            f"{vocabulary.COMPATIBILITY} AlternateContent": self._alternatives,
            f"{vocabulary.COMPATIBILITY} Choice": self._branch,
            f"{vocabulary.COMPATIBILITY} Fallback": self._branch,
        }
        self._run_format = _Scope(
            skipped | {w + name: partial(self._run_property, name) for name in RUN_PROPERTIES}
        )
        self._hidden_run = _Scope(
            {w + "rPr": self._start_run_format},
            lambda _name, _attributes: self._enter(self._skipped, "hidden text", {}),
        )
        self._form = _Scope({w + name: partial(self._form_setting, name) for name in FORM_SETTINGS})
        paragraph_mark = _Scope(
            skipped | {w + name: self._unseen_mark for name in ("del", "moveFrom", "vanish")}
        )
        settings = _Scope(
            {
                **skipped,
                w + "pStyle": self._paragraph_style,
                w + "numId": self._numbering,
                w + "framePr": self._frame,
                w + "rPr": enter(paragraph_mark),
                w + "tblStyle": self._table_style,
                w + "lnNumType": enter(self._skipped, "line numbers"),
                w + "gridBefore": self._skipped_columns,
                w + "del": self._deleted_row_or_cell,
                w + "cellDel": self._deleted_row_or_cell,
            }
        )
        drawing = _Scope(branches | {w + "txbxContent": self._word_box}, self._drawing_element)
        math_settings = _Scope({}, self._math_setting)
        handlers: dict[str, _Handler] = {
            **skipped,
            **branches,
            **{w + name: lambda _: None for name in vocabulary.TRANSPARENT},
            **{w + name: enter(self._skipped, told) for name, told in vocabulary.NOT_READ.items()},
            **{w + name: partial(self._add, mark) for name, mark in vocabulary.CHARACTERS.items()},
            **{w + name: enter(settings) for name in ("pPr", "sectPr", "tblPr", "trPr", "tcPr")},
            w + "p": self._paragraph,
            w + "r": self._run,
            w + "rPr": self._start_run_format,
            w + "t": self._text,
            w + "sym": partial(self._symbol, w),
            f"{vocabulary.EMOJI} symEx": partial(self._symbol, f"{vocabulary.EMOJI} "),
            w + "del": enter(self._skipped, "tracked deletions"),
            w + "moveFrom": skip,
            w + "bdo": lambda _: self._left_out.add("overrides of text direction"),
            w + "tbl": lambda _: self.story.start_table(),
            w + "tr": lambda _: partial(self.story.end_with, "\n", instead_of="\t"),
            w + "tc": lambda _: partial(self.story.end_with, "\t", instead_of="\n"),
            w + "footnote": self._note,
            w + "endnote": self._note,
            w + "fldChar": self._field_mark,
            w + "fldSimple": self._simple_field,
            w + "instrText": self._instruction,
            w + "drawing": enter(drawing),
            w + "pict": enter(drawing),
            w + "object": enter(drawing, "embedded objects"),
            w + "txbxContent": self._word_box,
            m + "r": self._run,
            m + "t": self._text,
            m + "rPr": enter(_Scope({m + "scr": self._math_alphabet})),
            **{m + name: skip for name in ("argPr", "ctrlPr")},
            **{f"{m}{name}Pr": enter(math_settings) for name in equations.STRUCTURES},
            **{
                m + name: partial(self._math_element, name)
                for name in (*equations.STRUCTURES, *equations.ARGUMENTS)
            },
        }
        self._content = _Scope(handlers, self._unknown)

    def _enter(self, scope: _Scope, left_out: str | None, _attributes: Attributes) -> None:
        """Applies a scope until the current element ends, and names what that leaves out."""
        self._scope = scope
        if left_out:
            self._left_out.add(left_out)

    def _unknown(self, name: str, _attributes: Attributes) -> None:
        """Names an element. Any text that Word's own elements hold inside it is still read."""
        told = f"unknown element {shown(name.rpartition(' ')[2])}"
        if told not in self._left_out and _MORE_UNKNOWN not in self._left_out:
            named = sum(each.startswith("unknown") for each in self._left_out)
            self._left_out.add(told if named < MAX_UNKNOWN_ELEMENTS else _MORE_UNKNOWN)

    def _value(self, attributes: Attributes) -> str | None:
        return attributes.get(self._w + "val")

    # Paragraphs, tables and notes

    def _paragraph(self, _attributes: Attributes) -> _OnEnd:
        story = self.story
        story.style, story.paragraph_format = self._default_style, self._default_format
        story.is_numbered = self._is_numbered_by_default
        return story.end_paragraph

    def _paragraph_style(self, attributes: Attributes) -> None:
        story = self.story
        story.style = self._styles.paragraph_style(self._value(attributes))
        story.paragraph_format = self._styles.format(story.style, ())
        story.is_numbered = self._is_numbered(story.style)

    def _is_numbered(self, style: str) -> bool:
        return self._styles.properties(style).get("numId", "0") != "0"

    def _numbering(self, attributes: Attributes) -> None:
        self.story.is_numbered = self._value(attributes) != "0"

    def _frame(self, attributes: Attributes) -> None:
        """Joins a drop cap, which is a paragraph of its own, to the rest of its word."""
        if attributes.get(self._w + "dropCap", "none") != "none":
            self.story.joins_next_paragraph = True

    def _unseen_mark(self, attributes: Attributes) -> None:
        if is_on(self._value(attributes)):
            self.story.joins_next_paragraph = True

    def _table_style(self, attributes: Attributes) -> None:
        if Format.of(self._styles.properties(self._value(attributes) or "")) != PLAIN:
            self._left_out.add("formatting from table styles")

    def _deleted_row_or_cell(self, _attributes: Attributes) -> None:
        """Skips the rest of the row or cell, and drops the newline or tab that would end it."""
        self._left_out.add("tracked deletions")
        (_, outer_scope), (on_end, _) = self._open[-2:]
        self._open[-2:] = (None, outer_scope), (on_end, self._skipped)

    def _skipped_columns(self, attributes: Attributes) -> None:
        count = attributes.get(f"{self._w}val", "")[:3]
        self._add("\t" * min(int(count), _MOST_COLUMNS) if count.isdecimal() else "", attributes)

    def _note(self, attributes: Attributes) -> None:
        # The other types are the rules that separate notes from the page.
        if attributes.get(self._w + "type", "normal") != "normal":
            self._scope = self._skipped

    # Runs

    def _run(self, _attributes: Attributes) -> None:
        story = self.story
        story.format = story.paragraph_format
        if story.format.is_hidden:
            self._scope = self._hidden_run

    def _start_run_format(self, _attributes: Attributes) -> _OnEnd:
        self._scope = self._run_format
        return self._end_run_format

    def _run_property(self, name: str, attributes: Attributes) -> None:
        set_property(self._run_properties, name, attributes, self._w)

    def _end_run_format(self) -> None:
        if properties := self._run_properties:
            story = self.story
            story.format = self._styles.format(story.style, tuple(properties.items()))
            self._scope = self._hidden_run if story.format.is_hidden else self._content
            properties.clear()

    def _text(self, _attributes: Attributes) -> _OnEnd:
        story = self.story
        is_plain = story.format is PLAIN and not story.is_in_instruction
        self.parser.CharacterDataHandler = story.pieces.append if is_plain else story.add_formatted
        return self._end_text

    def _end_text(self) -> None:
        self.parser.CharacterDataHandler = None

    def _add(self, character: str, _attributes: Attributes) -> None:
        self.story.add(character)

    def _symbol(self, prefix: str, attributes: Attributes) -> None:
        character, font = "", attributes.get(prefix + "font", self.story.format.ascii_font)
        with suppress(ValueError):
            character = inserted_symbol(int(attributes.get(prefix + "char", ""), 16), font)
        if character:
            # The symbol has its own font, and capitals don't apply to it.
            rest = self.story.format._replace(ascii_font="", other_font="", is_capitals=False)
            self.story.add(rest.apply(character, self._left_out))
        else:
            self._left_out.add("symbols outside Unicode")

    # Fields

    def _field_mark(self, attributes: Attributes) -> None:
        self._scope = self._form
        match attributes.get(self._w + "fldCharType"):
            case "begin":
                self.story.begin_field(Field(self.story.format.ascii_font))
            case "separate":
                self.story.begin_result()
            case "end":
                self.story.end_field()

    def _simple_field(self, attributes: Attributes) -> _OnEnd:
        field = Field("")
        field.instruction.append(attributes.get(self._w + "instr", ""))
        self.story.begin_field(field)
        self.story.begin_result()
        return self.story.end_field

    def _instruction(self, attributes: Attributes) -> _OnEnd:
        if (field := self.story.instructed_field) is None:  # Outside a field, it is ordinary text.
            return self._text(attributes)
        self.parser.CharacterDataHandler = field.instruction.append
        return self._end_text

    def _form_setting(self, name: str, attributes: Attributes) -> None:
        if field := self.story.instructed_field:
            field.set(name, self._value(attributes))

    # Equations

    def _math_element(self, name: str, _attributes: Attributes) -> _OnEnd:
        story, element = self.story, MathElement(name)
        outer_pieces, story.pieces = story.pieces, []
        self._math.append(element)

        def end() -> None:
            self._math.pop()
            text = element.text(self._left_out) + "".join(story.pieces)
            story.pieces = outer_pieces
            if self._math and self._math[-1].takes(element):
                self._math[-1].arguments.append((name, text))
            elif text:
                story.add(text)

        return end

    def _math_alphabet(self, attributes: Attributes) -> None:
        if attributes.get(self._m + "val", "roman") != "roman":
            self._left_out.add("special alphabets in equations")

    def _math_setting(self, name: str, attributes: Attributes) -> None:
        namespace, _, local = name.rpartition(" ")
        if self._math and (f"{namespace} " == self._m or local == "del"):
            self._math[-1].properties[local] = attributes.get(self._m + "val")

    # Drawings and text boxes

    def _drawing_element(self, name: str, attributes: Attributes) -> _OnEnd:
        match local := name.rpartition(" ")[2]:
            case "txBody":
                return self._start_box()
            case "p":
                return self.story.end_paragraph
            case "t":
                return self._text(attributes)
            case "br":
                self.story.add("\n")
            case "textpath":  # WordArt, as in a watermark.
                self.story.add_box(attributes.get("string", ""))
            case "imagedata" if any(not each.endswith("title") for each in attributes):
                self._left_out.add("pictures")
            case "graphicData":
                kind = attributes.get("uri", "").rpartition("/")[2]
                if kind not in vocabulary.KNOWN_GRAPHICS:
                    self._unknown(kind or local, attributes)
            case _ if local in vocabulary.NOT_READ_IN_DRAWINGS:
                self._left_out.add(vocabulary.NOT_READ_IN_DRAWINGS[local])
        return None

    def _word_box(self, _attributes: Attributes) -> _OnEnd:
        self._scope = self._content
        return self._start_box()

    def _start_box(self) -> _OnEnd:
        outer, self.story = self.story, Story(self._left_out)

        def end() -> None:
            outer.add_box(self.story.finish())
            self.story = outer

        return end

    def _alternatives(self, _attributes: Attributes) -> _OnEnd:
        self._sizes_before_branches.append(self.story.size())
        return self._sizes_before_branches.pop

    def _branch(self, _attributes: Attributes) -> None:
        """Keeps the first branch that has text, since a text box is repeated in every branch."""
        if self._sizes_before_branches and self.story.size() > self._sizes_before_branches[-1]:
            self._scope = self._skipped
