"""Reads the manual and the source that it describes."""

import re

from rig import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def prose_of(page):
    return FENCED_BLOCK.sub("", page.read_text())


def source_of(*patterns):
    """The files' text, with C++ string literals that continue on the next line joined."""
    paths = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    assert paths, patterns
    return re.sub(r'"\s*\n\s*"', "", "\n".join(path.read_text() for path in paths))
