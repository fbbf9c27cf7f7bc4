"""Markup that changes how text reads is either read, or named in `leftOut`."""

import io
import re
from pathlib import Path

import docx as python_docx
import pytest

from tests.guards.documents import archive, bomb, docx, links, paragraph, part, parts, run
from tests.guards.refusals import refusal
from tests.guards.samples import row
from tidegate._core.bounds import MB
from tidegate.guards import check_docx
from tidegate.guards._docx import vocabulary

DRAWING = 'xmlns="http://schemas.openxmlformats.org/drawingml/2006/main"'
VML = 'xmlns="urn:schemas-microsoft-com:vml"'
UP, DOWN = (f'<w:vertAlign w:val="{where}script"/>' for where in ("super", "sub"))


def read(body, styles=None):
    entries = parts(body)
    if styles is not None:
        entries["word/_rels/document.xml.rels"] = links(("styles", "styles.xml"))
        entries["word/styles.xml"] = part("styles", styles)
    result = check_docx(archive(entries))
    return result["text"], result.get("leftOut", [])


def symbol(font, code, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def font(name):
    return f'<w:rFonts w:ascii="{name}" w:hAnsi="{name}"/>'


def field(instruction, form="", result=None):
    begin = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{form}</w:ffData></w:fldChar></w:r>'
    middle = "" if result is None else f'<w:r><w:fldChar w:fldCharType="separate"/></w:r>{result}'
    end = '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
    return f"{begin}<w:r><w:instrText> {instruction} </w:instrText></w:r>{middle}{end}"


def check_box(settings):
    return field("FORMCHECKBOX", f"<w:checkBox><w:sizeAuto/>{settings}</w:checkBox>", "")


def drop_down(settings):
    choices = "".join(f'<w:listEntry w:val="{each}"/>' for each in ("net 30", "net 60", "cash"))
    return field("FORMDROPDOWN", f"<w:ddList>{settings}{choices}</w:ddList>")


def graphic(kind, content=""):
    data = f'<graphicData {DRAWING} uri="http://schemas.test/{kind}">{content}</graphicData>'
    return f"<w:r><w:drawing>{data}</w:drawing></w:r>"


def term(text):
    return text if text.startswith("<") else f"<m:r><m:t>{text}</m:t></m:r>"


def math(name, settings=None, **arguments):
    """An argument that is a list is repeated."""
    values = "".join(f'<m:{key} m:val="{value}"/>' for key, value in (settings or {}).items())
    inside = "".join(
        f"<m:{key}>{term(each)}</m:{key}>"
        for key, given in arguments.items()
        for each in (given if isinstance(given, list) else [given])
    )
    return f"<m:{name}><m:{name}Pr>{values}<m:ctrlPr/></m:{name}Pr>{inside}</m:{name}>"


HALF = math("f", num="1", den="2")
READ = {
    "inserted symbol": (run("5 ") + symbol("Symbol", "F06D") + run("g"), "5 μg"),
    "inserted symbol with a low code": (symbol("Symbol", "006D"), "μ"),
    "typed in Symbol": (run("W \uf0a3 p £ ·", font("Symbol")), "Ω ≤ π ≤ •"),
    "a theme's font wins": (
        run("m", '<w:rFonts w:ascii="Symbol" w:asciiTheme="minorHAnsi"/>'),
        "m",
    ),
    "not a symbol font": (run("m", font("Segoe UI Symbol")), "m"),
    "Wingdings": (symbol("Wingdings", "F0FE") + run("¨J", font("Wingdings")), "☑☐☺"),
    "Wingdings 2": (symbol("Wingdings 2", "0052") + symbol("Wingdings 2", "00A3"), "☑☐"),
    "emoji": (
        f'<w:r><e:symEx xmlns:e="{vocabulary.EMOJI}" e:char="1F642"/></w:r>',
        "🙂",
    ),
    "superscript": (run("10") + symbol("Symbol", "F02D", UP) + run("6", UP), "10⁻⁶"),
    "subscript": (run("H") + run("2", DOWN) + run("O"), "H₂O"),
    "ordinal": (run("1") + run("st", UP), "1st"),
    "capitals": (run("maß 5 µg", "<w:caps/>"), "MAß 5 µG"),
    "Turkish capitals": (run("iyi", '<w:caps/><w:lang w:val="tr-TR"/>'), "İYİ"),
    "ticked": (check_box('<w:default w:val="0"/><w:checked/>'), "☒"),
    "ticked by default": (check_box('<w:default w:val="1"/>'), "☒"),
    "unticked": (check_box('<w:default w:val="1"/><w:checked w:val="0"/>'), "☐"),
    "never ticked": (check_box(""), "☐"),
    "chosen": (drop_down('<w:result w:val="2"/><w:default w:val="1"/>'), "cash"),
    "default choice": (drop_down('<w:default w:val="1"/>'), "net 60"),
    "first choice": (drop_down(""), "net 30"),
    "text field": (
        field("FORMTEXT", '<w:textInput><w:default w:val="a"/></w:textInput>', run("b")),
        "b",
    ),
    "SYMBOL field": (field(r'SYMBOL 109 \f "Symbol" \s 12') + field("symbol 0xA9"), "μ©"),
    "simple SYMBOL field": (r'<w:fldSimple w:instr="SYMBOL 252 \f Wingdings"/>', "✓"),
    "button": (field("MACROBUTTON NoMacro Type your name"), "Type your name"),
    "index entry": (field('XE "term"'), ""),
    "instruction outside a field": ("<w:r><w:instrText>shown</w:instrText></w:r>", "shown"),
    "watermark": (f'<w:r><w:pict><textpath {VML} string="DRAFT"/></w:pict></w:r>', "\nDRAFT"),
    "text in a shape": (
        run("a")
        + graphic("lockedCanvas", "<txBody><p><r><t>b</t></r></p><p><t>c</t></p></txBody>"),
        "a\nb\nc",
    ),
    "a number before a fraction": (f"{run('1')}<m:oMath>{HALF}</m:oMath>{run('.')}", "1 1/2."),
    "a fraction as a divisor": (f"<m:oMath>{term('6÷')}{HALF}</m:oMath>", "6÷(1/2)"),
    "two equations": (math("oMathPara", oMath=["a=1", "b=2"]), "a=1\nb=2"),
}
EQUATIONS = [
    (HALF, "1/2"),
    (math("f", num="a+b", den="2c"), "(a+b)/(2c)"),
    (math("f", num=HALF, den="3.5"), "(1/2)/3.5"),
    (HALF + term("3"), "1/2 3"),
    (math("d", e=math("f", {"type": "noBar"}, num="n", den="k")), "(n¦k)"),
    (math("sSup", e="10", sup="2") + term("5"), "10^2 5"),
    (math("sSup", e=math("d", e="a+b"), sup="n+1"), "(a+b)^(n+1)"),
    (math("sSubSup", e="x", sub="i", sup="2") + term("+1"), "x_i^2+1"),
    (math("sPre", sub="6", sup="14", e="C"), "(_6^14)C"),
    (math("rad", {"degHide": "1"}, deg="3", e="x+1"), "√(x+1)"),
    (math("rad", deg="3", e="x"), "√(3&x)"),
    (math("nary", {"chr": "∑"}, sub="i=1", sup="n", e="i"), "∑_(i=1)^n i"),
    (math("nary", sub="", sup="", e="x"), "∫ x"),
    (math("func", fName=math("limLow", e="lim", lim="n→∞"), e="a"), "lim_(n→∞) a"),
    (math("d", {"begChr": "[", "sepChr": ",", "endChr": ""}, e=["0", "1"]), "[0,1"),
    (math("acc", e="x") + math("bar", {"pos": "top"}, e="y"), "x\u0302y\u0305"),
    (math("m", mr=[f"<m:e>{term('1')}</m:e><m:e>{term('2')}</m:e>"] * 2), "1, 2; 1, 2"),
    (math("eqArr", e=["x=1", "y=2"]), "x=1; y=2"),
    (math("phant", {"show": "0"}, e="x") + math("box", e="y"), "y"),
    (math("f", num="", den="").replace("<m:ctrlPr/>", "<m:ctrlPr><w:del/></m:ctrlPr>"), ""),
]
NAMED = [
    (
        '<m:r><m:rPr><m:scr m:val="double-struck"/></m:rPr><m:t>R</m:t></m:r>',
        "R",
        "special alphabets in equations",
    ),
    (run("void", "<w:strike/>"), "void", "strikethrough"),
    (run("2") + run("n", UP), "2n", "superscript on letters"),
    (run("2", '<w:position w:val="6"/>'), "2", "raised or lowered text"),
    (run("x", "<w:vanish/>"), "", "hidden text"),
    (f"<w:del>{run('x')}</w:del>", "", "tracked deletions"),
    (f'<w:bdo w:val="rtl">{run("x")}</w:bdo>', "x", "overrides of text direction"),
    (run("a", font("Wingdings 3")), "\uf061", "symbols outside Unicode"),
    (symbol("Symbol", "no code"), "", "symbols outside Unicode"),
    (field(r"EQ \f(1,2)"), "", "fields with no stored result"),
    (field("PAGE", result=""), "", "fields with no stored result"),
    (drop_down('<w:result w:val="3"/>'), "", "fields with no stored result"),
    (
        '<w:r><w:fldChar w:fldCharType="begin"/></w:r>' + run("x"),
        "",
        "fields with no stored result",
    ),
    ('<w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr>', "", "list numbers and bullets"),
    ("<w:pPr><w:sectPr><w:lnNumType/></w:sectPr></w:pPr>", "", "line numbers"),
    ('<w:r><w:footnoteReference w:id="2"/></w:r>', "", "note numbers"),
    ("<w:r><w:commentReference/></w:r>", "", "comments"),
    ("<w:r><w:object/></w:r>", "", "embedded objects"),
    (graphic("chart", "<chart/>"), "", "charts"),
    (graphic("diagram", "<relIds/>"), "", "SmartArt"),
    (graphic("model3d"), "", "unknown element 'model3d'"),
    (f"<w:future>lost{run('kept')}</w:future>", "kept", "unknown element 'future'"),
    (f"<m:oMath><m:future>{term('x')}</m:future></m:oMath>", "x", "unknown element 'future'"),
]


@pytest.mark.parametrize(("markup", "text"), READ.values(), ids=READ)
def test_what_is_read_is_not_reported_as_left_out(markup, text):
    assert read(f"<w:p>{markup}</w:p>") == (text, [])


@pytest.mark.parametrize(("markup", "text"), EQUATIONS, ids=[text for _, text in EQUATIONS])
def test_an_equation_keeps_its_structure(markup, text):
    assert read(f"<w:p><m:oMath>{markup}</m:oMath></w:p>") == (text, [])


@pytest.mark.parametrize(("markup", "text", "name"), NAMED, ids=[name for *_, name in NAMED])
def test_what_is_not_read_is_named(markup, text, name):
    assert read(f"<w:p>{markup}</w:p>") == (text, [name])


def test_the_manual_explains_every_name():
    manual = (Path(__file__).parents[2] / "docs/topics/guards.md").read_text()
    names = {*vocabulary.NOT_READ.values(), *vocabulary.NOT_READ_IN_DRAWINGS.values()}
    names |= {name for *_, name in NAMED if not name.startswith("unknown")}
    assert names <= set(re.findall("`([^`\n]+)`", manual))


def test_only_so_many_unknown_elements_are_named():
    _, left_out = read("".join(f"<w:new{number:02}/>" for number in range(50)))
    assert left_out == [
        "more unknown elements",
        *(f"unknown element 'new{n:02}'" for n in range(20)),
    ]


@pytest.mark.parametrize(
    "settings", ['<w:framePr w:dropCap="drop"/>', "<w:rPr><w:vanish/><w:specVanish/></w:rPr>"]
)
def test_a_drop_cap_or_a_hidden_mark_does_not_split_a_word(settings):
    first = f"<w:p><w:pPr>{settings}</w:pPr>{run('O')}</w:p>"
    assert read(first + paragraph("nce")) == ("Once", [])
    assert read(f"{first}<w:tbl>{row(paragraph('a'))}</w:tbl>") == ("O\na", [])


def style(name, properties, more=""):
    return f'<w:style w:styleId="{name}">{more}<w:rPr>{properties}</w:rPr></w:style>'


def styled(name, *runs):
    return f'<w:p><w:pPr><w:pStyle w:val="{name}"/></w:pPr>{"".join(runs)}</w:p>'


STYLES = (
    style("Greek", font("Symbol"))
    + style("Formula", "", '<w:basedOn w:val="Greek"/>')
    + style("Loud", "<w:caps/>", '<w:basedOn w:val="Loud"/>')
    + style("Secret", "<w:vanish/>")
    + style("Clause", "", '<w:pPr><w:numPr><w:numId w:val="3"/></w:numPr></w:pPr>')
)
NOT_NUMBERED = '<w:pStyle w:val="Clause"/><w:numPr><w:numId w:val="0"/></w:numPr>'
LOUD_TABLE = '<w:tblPr><w:tblStyle w:val="Loud"/></w:tblPr>'


@pytest.mark.parametrize(
    ("body", "text", "left_out"),
    [
        (f"""<w:p>{run("m", '<w:rStyle w:val="Formula"/>')}{run("g")}</w:p>""", "μg", []),
        (styled("Formula", run("m"), run("g", font("Arial"))) + paragraph("m"), "μg\nm", []),
        (styled("Loud", run("a"), run("b", '<w:rStyle w:val="Loud"/>')), "Ab", []),
        (styled("Secret", run("a"), run("b", '<w:vanish w:val="0"/>')), "b", ["hidden text"]),
        (styled("Clause", run("a")), "a", ["list numbers and bullets"]),
        (f"<w:p><w:pPr>{NOT_NUMBERED}</w:pPr>{run('a')}</w:p>", "a", []),
        (
            f"<w:tbl>{LOUD_TABLE}{row(paragraph('a'))}</w:tbl>",
            "a",
            ["formatting from table styles"],
        ),
    ],
    ids=["character", "paragraph", "toggled", "hidden", "numbered", "not numbered", "table"],
)
def test_styles_count_as_direct_formatting_does(body, text, left_out):
    assert read(body, STYLES) == (text, left_out)


def test_the_default_style_and_the_document_s_defaults_apply():
    defaults = f"<w:docDefaults><w:rPrDefault><w:rPr>{UP}</w:rPr></w:rPrDefault></w:docDefaults>"
    normal = style("Normal", "<w:strike/>").replace("w:styleId", 'w:default="1" w:styleId')
    assert read(paragraph("2"), defaults + normal) == ("²", ["strikethrough"])


@pytest.mark.parametrize("styles", ["<unclosed>", " " * 5 * MB], ids=["damaged", "large"])
def test_styles_that_cannot_be_read_are_named(styles):
    assert read(paragraph("a"), styles) == ("a", ["formatting from styles"])


def test_styles_are_held_to_the_bound_on_all_entries():
    related = {"word/_rels/document.xml.rels": links(("styles", "styles.xml"))}
    error = refusal(check_docx, bomb("word/styles.xml", others=related))
    assert error.details == {"maxBytes": 100 * MB}


def test_a_document_from_python_docx_names_only_what_it_has():
    written = python_docx.Document()
    written.add_paragraph("Area: 5 m").add_run("2").font.superscript = True
    written.add_paragraph("First", "List Number")
    written.add_comment(written.paragraphs[0].runs, "Is it?")
    file = io.BytesIO()
    written.save(file)
    result = check_docx(file)
    assert result["text"] == "Area: 5 m²\nFirst"
    assert result["leftOut"] == ["comments", "list numbers and bullets"]
    assert "leftOut" not in check_docx(docx(paragraph("Plain")))
