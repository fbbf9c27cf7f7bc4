"""Sound markup and documents, with the text that a reader sees in each."""

import io
import zipfile

from tests.guards.documents import MAIN, W, archive, document, links, paragraph, parts, run

SCRIPTS = "Grüße, Привет, 你好, مرحبا, שלום, नमस्ते, 🙂"


def box(text):
    return f"<w:pict><w:txbxContent>{paragraph(text)}</w:txbxContent></w:pict>"


def branches(choice, fallback):
    return (
        f"<w:r><mc:AlternateContent><mc:Choice>{choice}</mc:Choice>"
        f"<mc:Fallback>{fallback}</mc:Fallback></mc:AlternateContent></w:r>"
    )


def field(instruction, result):
    begin, separate, end = (
        f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "separate", "end")
    )
    code = "<w:r><w:instrText>IF</w:instrText></w:r>"
    return begin + code + instruction + separate + result + end


def row(*cells, properties=""):
    content = "".join(f"<w:tc>{cell}</w:tc>" for cell in cells)
    return f"<w:tr><w:trPr>{properties}</w:trPr>{content}</w:tr>"


IN_A_PARAGRAPH = {
    "deletion": ("<w:del><w:r><w:delText>old</w:delText><w:tab/><w:br/></w:r></w:del>", "[]"),
    "insertion": (f"<w:ins>{run('new')}</w:ins>", "[new]"),
    "move": (f"<w:moveFrom>{run('x')}</w:moveFrom><w:moveTo>{run('y')}</w:moveTo>", "[y]"),
    "hidden": (run("x", "<w:vanish/>"), "[]"),
    "not hidden": (run("x", '<w:vanish w:val="0"/>'), "[x]"),
    "once hidden": (run("x", "<w:rPrChange><w:rPr><w:vanish/></w:rPr></w:rPrChange>"), "[x]"),
    "link": (f"<w:hyperlink>{run('here')}</w:hyperlink>", "[here]"),
    "control": (f"<w:sdt><w:sdtContent>{run('x')}</w:sdtContent></w:sdt>", "[x]"),
    "field": (field("", run("7")), "[7]"),
    "nested field": (field(field("", run("inner")), run("7")), "[7]"),
    "marks": ("<w:r><w:noBreakHyphen/><w:softHyphen/><w:cr/><w:ptab/></w:r>", "[-\n\t]"),
    "symbol": ('<w:r><w:sym w:char="2713"/><w:sym w:char="D800"/></w:r>', "[✓]"),
    "equation": ("<m:oMath><m:r><m:t>x=1</m:t></m:r></m:oMath>", "[x=1]"),
    "ruby": (
        f"<w:r><w:ruby><w:rt>{run('やま')}</w:rt><w:rubyBase>{run('山')}</w:rubyBase></w:ruby></w:r>",
        "[山]",
    ),
    "text box": (branches(box("note"), box("note")), "[]\nnote"),
    "two equal boxes": (branches(box("note"), box("note")) * 2, "[]\nnote\nnote"),
    "deleted box": (f"<w:del>{branches(box('note'), box('note'))}</w:del>", "[]"),
    "emoji": (branches("<symEx/>", "<w:t>🙂</w:t>"), "[🙂]"),
    "indentation": (f"\n  <w:r>\n  <w:t>x</w:t>\n  </w:r>{run(' ')}", "[x ]"),
}


A, B, C = map(paragraph, "abc")
BODIES = {
    "nothing": ("", ""),
    "blank line": (f"{A}<w:p/>{B}", "a\n\nb"),
    "deleted paragraph mark": (
        f"<w:p><w:pPr><w:rPr><w:del/></w:rPr></w:pPr>{run('a')}</w:p>{B}",
        "ab",
    ),
    "deleted row": (f"<w:tbl>{row(A, properties='<w:del/>')}{row(B, C)}</w:tbl>", "b\tc"),
    "late row": (
        f"<w:tbl>{row(A, B)}{row(C, properties='<w:gridBefore w:val=ONE/>')}</w:tbl>".replace(
            "ONE", '"1"'
        ),
        "a\tb\n\tc",
    ),
    "deleted cell": (f"<w:tbl>{row(A, '<w:tcPr><w:cellDel/></w:tcPr>' + B, C)}</w:tbl>", "a\tc"),
    "nested table": (f"<w:tbl>{row(f'<w:tbl>{row(A, B)}</w:tbl>', C)}</w:tbl>{A}", "a\tb\tc\na"),
    "unclosed field": (f'<w:p><w:r><w:fldChar w:fldCharType="begin"/></w:r></w:p>{A}', "\na"),
}


class Unseekable(io.BytesIO):
    def seek(self, *position):
        raise OSError


def streamed(entries):
    """As Google Docs writes: each entry's sizes follow its data."""
    file = Unseekable()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as written:
        for name, content in entries.items():
            with written.open(name, "w", force_zip64=name == MAIN) as entry:
                entry.write(content.encode())
    return file.getvalue()


BODY = paragraph(SCRIPTS)
STRICT = "http://purl.oclc.org/ooxml"
DIALECTS = {
    "Word Online": archive(
        parts(BODY, "word/document2.xml")
        | {"_rels/.rels": "\ufeff" + links(("officeDocument", "/word/document2.xml"))}
    ),
    "Strict": archive(
        parts()
        | {
            "_rels/.rels": links(
                ("officeDocument", MAIN), base=f"{STRICT}/officeDocument/relationships"
            ),
            MAIN: document(BODY, f"{STRICT}/wordprocessingml/main"),
        }
    ),
    "streamed": streamed(parts(BODY)),
    "stored": archive(parts(BODY), zipfile.ZIP_STORED),
    "UTF-16": archive(parts() | {MAIN: document(BODY).encode("utf-16")}),
    "no prefix": archive(
        parts()
        | {MAIN: f'<document xmlns="{W}"><body><p><r><t>{SCRIPTS}</t></r></p></body></document>'}
    ),
    "backslashes": archive({name.replace("/", "\\"): xml for name, xml in parts(BODY).items()}),
}
