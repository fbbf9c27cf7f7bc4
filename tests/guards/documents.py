"""Builds .docx archives, sound and hostile."""

import io
import struct
import zipfile
import zlib

from tidegate._core.bounds import MB

W = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
WORD_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"
MAIN = "word/document.xml"
_OTHER_NAMESPACES = (
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006" '
    'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
)


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def part(root, content, namespace=W):
    return f'<w:{root} xmlns:w="{namespace}" {_OTHER_NAMESPACES}>{content}</w:{root}>'


def document(body, namespace=W):
    return part("document", f"<w:body>{body}</w:body>", namespace)


def links(*kinds_and_targets, base=RELATIONSHIPS):
    rows = "".join(
        f'<Relationship Id="r{number}" Type="{base}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(kinds_and_targets)
    )
    namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{rows}</Relationships>'


def parts(body="", main=MAIN, content_type=WORD_TYPE):
    return {
        "[Content_Types].xml": (
            '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">'
            f'<Override PartName="/{main}" ContentType="{content_type}"/></Types>'
        ),
        "_rels/.rels": links(("officeDocument", main)),
        main: document(body),
    }


def archive(entries, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as written:
        for name, content in entries.items():
            # A ZipInfo has a fixed date, so that the same entries give the same bytes.
            written.writestr(zipfile.ZipInfo(name), content, method)
    return data.getvalue()


def docx(body):
    return archive(parts(body))


def padded(size):
    """A main part of exactly `size` bytes."""
    return document(paragraph("x" * (size - len(document(paragraph(""))))))


def with_last_entry(data, **fields):
    """The archive, with other claims in its last directory record."""
    layout = {"flags": (8, "<H"), "method": (10, "<H"), "packed": (20, "<I"), "size": (24, "<I")}
    data = bytearray(data)
    record = data.rindex(b"PK\x01\x02")
    for name, value in fields.items():
        offset, shape = layout[name]
        struct.pack_into(shape, data, record + offset, value)
    return bytes(data)


def bomb(name=MAIN, declared=100, megabytes=1024, others=None):
    """A document whose entry `name` inflates to that many MB of empty paragraphs."""
    packer = zlib.compressobj(wbits=-15)
    # A full flush makes the block independent, so it can be repeated with no more compressing.
    block = packer.compress(b"<w:p  />" * (MB // 8)) + packer.flush(zlib.Z_FULL_FLUSH)
    entries = {other: content for other, content in parts().items() if other != name}
    entries |= others or {}
    stored = archive(entries | {name: block * megabytes + packer.flush()}, zipfile.ZIP_STORED)
    return with_last_entry(stored, method=zipfile.ZIP_DEFLATED, size=declared)


def with_entries(count):
    entries = parts(paragraph("Hello"))
    entries |= {f"m/{number}": b"" for number in range(count - len(entries))}
    return archive(entries, zipfile.ZIP_STORED)
