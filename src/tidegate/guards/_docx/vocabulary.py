"""Lists the elements that the reader knows, but has no code of its own for.

Anything that is neither here nor in `text.py` is reported as unknown.
"""

# Word's namespace, and that of its equations: Transitional, then Strict.
MATH_BY_WORD = {
    "http://schemas.openxmlformats.org/wordprocessingml/2006/main": (
        "http://schemas.openxmlformats.org/officeDocument/2006/math"
    ),
    "http://purl.oclc.org/ooxml/wordprocessingml/main": (
        "http://purl.oclc.org/ooxml/officeDocument/math"
    ),
}
COMPATIBILITY = "http://schemas.openxmlformats.org/markup-compatibility/2006"
EMOJI = "http://schemas.microsoft.com/office/word/2015/wordml/symex"

CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}

_RANGES = [
    *("comment", "moveFrom", "moveTo"),
    *("customXmlIns", "customXmlDel", "customXmlMoveFrom", "customXmlMoveTo"),
]
# These only hold other elements, or mark a place.
TRANSPARENT = [
    *("body", "hyperlink", "ins", "moveTo", "sdt", "sdtContent", "smartTag", "customXml", "dir"),
    *("ruby", "rubyBase", "softHyphen", "separator", "continuationSeparator", "annotationRef"),
    *("bookmarkStart", "bookmarkEnd", "permStart", "permEnd", "proofErr", "lastRenderedPageBreak"),
    *(f"{kind}Range{edge}" for kind in _RANGES for edge in ("Start", "End")),
]
# These hold settings that don't change the text, or formatting as it was before a tracked change.
SKIPPED = [
    *("background", "tblGrid", "tblPrEx", "fldData"),
    *("sdtPr", "sdtEndPr", "smartTagPr", "customXmlPr", "rubyPr"),
    *("pPrChange", "rPrChange", "sectPrChange", "tblPrChange", "trPrChange", "tcPrChange"),
]

# Word shows something for each of these that is not read. The values are the names in `leftOut`.
NOT_READ = {
    "altChunk": "imported documents",
    "subDoc": "subdocuments",
    "commentReference": "comments",
    "contentPart": "ink",
    "delText": "tracked deletions",
    "delInstrText": "tracked deletions",
    "rt": "pronunciation guides",
    "pgNum": "page numbers",
    **dict.fromkeys(
        ["footnoteReference", "endnoteReference", "footnoteRef", "endnoteRef"], "note numbers"
    ),
    **dict.fromkeys(
        ["dayShort", "dayLong", "monthShort", "monthLong", "yearShort", "yearLong"],
        "automatic dates",
    ),
}
# The same inside a drawing, whose many namespaces are not told apart.
NOT_READ_IN_DRAWINGS = {
    "blip": "pictures",
    "chart": "charts",
    "relIds": "SmartArt",
    "contentPart": "ink",
    "ink": "ink",
    "OLEObject": "embedded objects",
    "control": "embedded objects",
    "movie": "embedded objects",
    "signatureline": "signature lines",
    "buAutoNum": "list numbers and bullets",
}
# The last words of the kinds of graphic whose text is read, or is named above.
KNOWN_GRAPHICS = [
    "picture",
    "chart",
    "chartex",
    "diagram",
    "lockedCanvas",
    "wordprocessingShape",
    "wordprocessingGroup",
    "wordprocessingCanvas",
    "wordprocessingInk",
]
