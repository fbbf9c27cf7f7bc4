"""Puts text together from the pieces that the reader finds."""

from typing import NamedTuple

from tidegate.guards._docx.fields import NO_RESULT, Field
from tidegate.guards._docx.formatting import PLAIN


class _OpenField(NamedTuple):
    """Holds a field, and the state of the story to go back to when its instruction ends."""

    field: Field
    outer_instructed_field: Field | None
    was_in_instruction: bool


class Story:
    """Collects a flow of paragraphs, which is a part's own or a text box's."""

    def __init__(self, left_out: set[str]) -> None:
        self.pieces: list[str] = []
        # These describe the current paragraph and run.
        self.style = ""
        self.paragraph_format = self.format = PLAIN
        self.is_numbered = False
        self.joins_next_paragraph = False
        self.instructed_field: Field | None = None
        """The field whose instruction is being read."""
        self.is_in_instruction = False
        """Whether ordinary text is part of that instruction, as a nested field's result is."""
        self._left_out = left_out
        # Boxes follow the paragraph that anchors them, so that they don't split its sentence.
        self._boxes: list[str] = []
        self._fields: list[_OpenField] = []

    def add(self, text: str) -> None:
        if self.is_in_instruction and self.instructed_field:
            self.instructed_field.instruction.append(text)
        else:
            self.pieces.append(text)

    def add_formatted(self, text: str) -> None:
        self.add(self.format.apply(text, self._left_out))

    def add_box(self, text: str) -> None:
        if text:
            self._boxes += (text, "\n")

    def size(self) -> int:
        """Returns a number that grows whenever text is added."""
        return len(self.pieces) + len(self._boxes)

    def end_paragraph(self) -> None:
        # A field that is never closed must not hide the rest of the document.
        self.is_in_instruction = False
        if self.is_numbered:
            self._left_out.add("list numbers and bullets")
        if self.joins_next_paragraph:
            self.joins_next_paragraph = False
            return
        self.pieces.append("\n")
        if self._boxes:
            self.pieces += self._boxes
            self._boxes.clear()

    def start_table(self) -> None:
        """Ends a paragraph whose mark was hidden or deleted, since it can't join a table."""
        if self.pieces and self.pieces[-1] not in ("\n", "\t"):
            self.pieces.append("\n")

    def end_with(self, mark: str, instead_of: str) -> None:
        if self.pieces and self.pieces[-1] == instead_of:
            self.pieces.pop()
        self.pieces.append(mark)

    def begin_field(self, field: Field) -> None:
        self._fields.append(_OpenField(field, self.instructed_field, self.is_in_instruction))
        self.instructed_field, self.is_in_instruction = field, True

    def begin_result(self) -> None:
        if self._fields:
            field, self.instructed_field, self.is_in_instruction = self._fields[-1]
            field.result_start = self.size()

    def end_field(self) -> None:
        """Closes the innermost field, and adds what Word shows for it if it has stored nothing."""
        if not self._fields:
            return
        field, self.instructed_field, self.is_in_instruction = self._fields.pop()
        has_result = field.result_start not in (None, self.size())
        if has_result or (self.instructed_field and field.result_start is not None):
            return
        if (text := field.text()) is None:
            self._left_out.add(NO_RESULT)
        elif text:
            self.add(text)

    def finish(self) -> str:
        """Returns the text, without its last newlines."""
        if any(each.field.result_start is None for each in self._fields):
            self._left_out.add(NO_RESULT)
        if self._boxes:
            self.end_with("\n", instead_of="\n")
            self.pieces += self._boxes
        while self.pieces and self.pieces[-1] == "\n":
            self.pieces.pop()
        return "".join(self.pieces)
