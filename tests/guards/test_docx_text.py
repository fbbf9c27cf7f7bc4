import io
import zipfile

import docx as python_docx
import pytest

from tests.guards.documents import (
    archive,
    docx,
    links,
    paragraph,
    part,
    parts,
    run,
)
from tests.guards.samples import BODIES, DIALECTS, IN_A_PARAGRAPH, SCRIPTS
from tidegate.guards import check_docx


def test_a_document_from_python_docx():
    written = python_docx.Document()
    written.sections[0].header.paragraphs[0].text = "Header"
    written.sections[0].footer.paragraphs[0].text = "Footer"
    written.add_heading("Terms & <conditions>")
    written.add_paragraph("a\tb\nc").paragraph_format.tab_stops.add_tab_stop(100_000)
    table = written.add_table(2, 3)
    for number in (0, 1, 3, 5):
        table.cell(*divmod(number, 3)).text = f"c{number}"
    written.add_paragraph(SCRIPTS)
    file = io.BytesIO()
    written.save(file)
    assert check_docx(file) == {
        "text": f"Header\nTerms & <conditions>\na\tb\nc\nc0\tc1\t\nc3\t\tc5\n{SCRIPTS}\nFooter",
        "entries": len(zipfile.ZipFile(file).namelist()),
    }


@pytest.mark.parametrize(("markup", "text"), IN_A_PARAGRAPH.values(), ids=IN_A_PARAGRAPH)
def test_what_a_reader_sees_in_a_paragraph(markup, text):
    assert check_docx(docx(f"<w:p>{run('[')}{markup}{run(']')}</w:p>"))["text"] == text


@pytest.mark.parametrize(("body", "text"), BODIES.values(), ids=BODIES)
def test_what_a_reader_sees_in_a_body(body, text):
    assert check_docx(docx(body))["text"] == text


def test_headers_notes_and_footers_come_in_reading_order_and_once():
    rule = '<w:footnote w:type="separator"><w:p/></w:footnote>'
    entries = parts(paragraph("body")) | {
        "word/_rels/document.xml.rels": links(
            ("footer", "/word/Foot%20er.xml"),
            ("endnotes", "../word/e.xml"),
            ("footnotes", "f.xml"),
            ("header", "h1.xml"),
            ("header", "h2.xml"),
            ("comments", "c.xml"),
        ),
        "word/foot er.xml": part("ftr", paragraph("footer")),
        "word/e.xml": part("endnotes", f"<w:endnote>{paragraph('endnote')}</w:endnote>"),
        "word/f.xml": part("footnotes", f"{rule}<w:footnote>{paragraph('footnote')}</w:footnote>"),
        "word/h1.xml": part("hdr", paragraph("header")),
        "word/h2.xml": part("hdr", paragraph("header")),
        "word/c.xml": part("comments", paragraph("comment")),
    }
    assert check_docx(archive(entries))["text"] == "header\nbody\nfootnote\nendnote\nfooter"


@pytest.mark.parametrize("data", DIALECTS.values(), ids=DIALECTS)
def test_each_way_of_saving_gives_the_same_text(data):
    assert check_docx(data) == {"text": SCRIPTS, "entries": 3}
