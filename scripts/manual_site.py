"""Holds the MkDocs hooks that lay the site out as the repository is, so one link works in both.

The README is the home page, and the table under its heading "Manual" is the navigation.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

_LINK = re.compile(r"\[([^\]]*)\]\((?!\w+:)([^)#]+)[^)]*\)")


def on_config(config):
    index = (_root(config) / "README.md").read_text().partition("\n## Manual\n")[2]
    rows = re.findall(r"^\| *([^|]+?) *\|(.*)", index.partition("\n## ")[0], re.MULTILINE)
    parts = [(part, _LINK.findall(cell)) for part, cell in rows]
    config.nav = [
        {"Home": "README.md"},
        *({part: [{title: path} for title, path in links]} for part, links in parts if links),
    ]


def on_files(files, config):
    """Publishes the README and docs/ under their own paths, with the files that they link to."""
    root = _root(config)
    for file in [each for each in files if each.src_dir == config.docs_dir]:
        files.remove(file)
    waiting = [root / "README.md", *(root / "docs").rglob("*.md")]
    while waiting:
        path = waiting.pop().resolve()
        if not (path.is_file() and path.is_relative_to(root)):
            continue  # MkDocs reports the link.
        name = path.relative_to(root).as_posix()
        if name not in files.src_uris:
            files.append(File(name, str(root), config.site_dir, config.use_directory_urls))
            if path.suffix == ".md":
                waiting += [path.parent / target for _, target in _LINK.findall(path.read_text())]


def _root(config):
    return Path(config.config_file_path).resolve().parent
