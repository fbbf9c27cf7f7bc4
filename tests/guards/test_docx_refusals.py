import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.guards.documents import (
    MAIN,
    archive,
    bomb,
    document,
    docx,
    links,
    padded,
    paragraph,
    part,
    parts,
    with_entries,
    with_last_entry,
)
from tests.guards.refusals import refusal
from tests.guards.samples import BODIES, DIALECTS, IN_A_PARAGRAPH
from tidegate import TidegateError
from tidegate._core.bounds import MB
from tidegate.guards import check_docx
from tidegate.guards._children.pool import Pool
from tidegate.guards._docx import guard

TOO_LARGE = "DOCUMENT_UNCOMPRESSED_TOO_LARGE"
SOUND = docx(paragraph("Hello"))
OFFICE = "application/vnd.openxmlformats-officedocument"


def with_main(xml):
    return archive(parts() | {MAIN: xml})


def nested(depth):
    """The document and its body are two levels already."""
    return docx("<w:sdt>" * (depth - 2) + "</w:sdt>" * (depth - 2))


NOT_DOCX = [
    ("empty", b""),
    ("not a zip", b"Dear Sir"),
    ("old .doc", bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504)),
    ("a PDF", b"%PDF-1.7"),
    ("RTF", rb"{\rtf1 Hello}"),
    ("cut short", SOUND[:-30]),
    ("password-protected", with_last_entry(SOUND, flags=1)),
    ("overlap", with_last_entry(SOUND, packed=len(SOUND))),
    ("damaged", DIALECTS["stored"].replace(b"w:body", b"w:bodY")),
    ("no Word document", archive({"notes.txt": "Hello"})),
    ("OpenDocument", archive({"mimetype": "", "content.xml": ""})),
    ("spreadsheet", archive(parts("", "xl/w.xml", f"{OFFICE}.spreadsheetml.sheet.main+xml"))),
    ("spreadsheet", with_main("<workbook/>")),
    ("presentation", archive(parts("", "p.xml", f"{OFFICE}.presentationml.presentation.main+xml"))),
    ("macro-enabled", archive(parts("", MAIN, "application/vnd.ms-word.document.macroEnabled"))),
    ("template", archive(parts("", MAIN, f"{OFFICE}.wordprocessingml.template.main+xml"))),
    ("is missing", archive({"_rels/.rels": links(("officeDocument", MAIN))})),
    ("same name", archive(parts() | {MAIN.upper(): document("")})),
    ("compressed in a way", archive(parts(), zipfile.ZIP_BZIP2)),
    ("not Word's markup", with_main("<document/>")),
    ("not valid XML", with_main(document("<w:p>"))),
    ("not valid XML", with_main('<?xml version="1.0" encoding="nope"?><a/>')),
    ("DOCTYPE", with_main('<!DOCTYPE d [<!ENTITY e "x">]>' + document(paragraph("&e;")))),
    ("DOCTYPE", archive(parts() | {"_rels/.rels": "<!DOCTYPE d><d/>"})),
    ("nested more than 256", nested(257)),
    ("nested more than 256", archive(parts() | {"_rels/.rels": "<a>" * 257})),
    ("namespace is longer", docx(f'<a xmlns="{"x" * 257}"/>')),
]


@pytest.mark.parametrize(("cause", "data"), NOT_DOCX, ids=[cause for cause, _ in NOT_DOCX])
def test_anything_else_is_refused_with_its_cause(cause, data):
    error = refusal(check_docx, data)
    assert (error.status, error.code) == (400, "DOCUMENT_NOT_DOCX")
    assert cause in error.message


def test_the_deepest_nesting_passes():
    assert check_docx(nested(256))["text"] == ""


def test_the_text_may_expand_to_20_mb_over_all_its_parts():
    header = part("hdr", "")
    entries = parts() | {"word/_rels/document.xml.rels": links(("header", "h")), "word/h": header}
    largest = entries | {MAIN: padded(20 * MB - len(header))}
    assert len(check_docx(archive(largest))["text"]) > 20 * MB - 1_000
    error = refusal(check_docx, archive(largest | {"word/h": header + " "}))
    assert (error.status, error.code, error.details) == (413, TOO_LARGE, {"maxBytes": 20 * MB})


@pytest.mark.parametrize("declared", [100, 1024 * MB])
@pytest.mark.parametrize(("name", "most"), [(MAIN, 20), ("_rels/.rels", 5), ("word/a.png", 100)])
def test_a_bomb_is_refused_wherever_it_is_and_whatever_it_declares(name, most, declared):
    error = refusal(check_docx, bomb(name, declared))
    assert (error.code, error.details) == (TOO_LARGE, {"maxBytes": most * MB})


def test_a_small_entry_that_declares_a_gigabyte_passes():
    assert check_docx(with_last_entry(SOUND, size=1024 * MB))["text"] == "Hello"


def test_pictures_and_embedded_archives_are_not_text_or_entries():
    entries = parts(paragraph("Hello")) | {"a.bmp": bytes(25 * MB), "b.xlsx": with_entries(2_500)}
    assert check_docx(archive(entries, zipfile.ZIP_STORED)) == {"text": "Hello", "entries": 5}


def test_the_archive_may_hold_2000_entries_whatever_it_declares():
    assert check_docx(with_entries(2_000))["entries"] == 2_000
    crowded = with_entries(2_001)
    claims_three = crowded[:-14] + b"\3\0\3\0" + crowded[-10:]
    for data in (crowded, claims_three):
        error = refusal(check_docx, data)
        assert (error.code, error.details) == (TOO_LARGE, {"maxEntries": 2_000})


def test_an_upload_may_be_32_mb():
    assert refusal(check_docx, bytes(32 * MB)).code == "DOCUMENT_NOT_DOCX"
    assert refusal(check_docx, bytes(32 * MB + 1)).code == "REQUEST_BODY_TOO_LARGE"


def test_xml_that_uses_up_the_memory_is_refused_and_the_next_file_passes(monkeypatch):
    monkeypatch.setattr(guard, "_pool", Pool("tidegate.guards._docx.package", 48 * MB))
    attributes = " ".join(f'w:a{number}=""' for number in range(300_000))
    error = refusal(check_docx, docx(f"<w:p {attributes}/>"))
    assert (error.code, "memory" in error.message) == (TOO_LARGE, True)
    assert check_docx(SOUND)["text"] == "Hello"


@st.composite
def mutated(draw, samples):
    data = bytearray(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        match draw(st.sampled_from(["overwrite"] * 6 + ["remove", "repeat", "cut"])):
            case "overwrite":
                new = draw(st.binary(min_size=1, max_size=4) | st.just(b"\xff" * 4))
                data[start : start + len(new)] = new
            case "remove":
                del data[start : start + draw(st.integers(1, 60))]
            case "repeat":
                data[start:start] = data[start : start + draw(st.integers(1, 60))]
            case "cut":
                del data[start:]
    return bytes(data)


def assert_text_or_refusal(data):
    try:
        result = check_docx(data)
    except TidegateError as error:
        assert error.code in ("DOCUMENT_NOT_DOCX", TOO_LARGE)
        assert error.message.encode()
    else:
        assert result["text"].encode().decode() == result["text"]


@settings(max_examples=600)
@given(mutated(list(DIALECTS.values())))
def test_a_mutated_archive_gives_text_or_a_refusal(data):
    assert_text_or_refusal(data)


SAMPLE = parts("".join(markup for markup, _ in (BODIES | IN_A_PARAGRAPH).values()))


@settings(max_examples=200)
@given(st.sampled_from(list(SAMPLE)), st.data())
def test_a_mutated_part_gives_text_or_a_refusal(name, data):
    assert_text_or_refusal(archive(SAMPLE | {name: data.draw(mutated([SAMPLE[name].encode()]))}))


ELEMENTS = (
    "w:p w:r w:t w:pPr w:rPr w:del w:vanish w:tr w:trPr w:tc w:tcPr w:cellDel w:txbxContent w:sym "
    "w:fldChar w:footnote mc:AlternateContent mc:Choice mc:Fallback w:fldSimple w:instrText "
    "w:drawing w:tbl w:checked m:oMath m:oMathPara m:box m:boxPr m:e"
)


def element(children):
    return st.builds(
        lambda name, kind, inside: f'<{name} w:fldCharType="{kind}">{"".join(inside)}</{name}>',
        st.sampled_from(ELEMENTS.split()),
        st.sampled_from(["begin", "separate", "end"]),
        st.lists(children, max_size=4),
    )


@settings(max_examples=200)
@given(st.recursive(st.just("x"), element, max_leaves=20))
def test_elements_in_any_arrangement_give_text(body):
    assert set(check_docx(docx(body))["text"]) <= set("x\t\n")
