"""The manual's links lead somewhere, and the messages that it quotes are the product's."""

import re

from manual import DOCS, PAGES, prose_of, source_of
from rig import ROOT

PARTS = ("client", "proto", "server", "tracer")


def links_of(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_and_anchor_resolves():
    broken = []
    for page in PAGES:
        for link in links_of(page):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken, "\n".join(broken)


def test_the_readme_links_every_page():
    readme, *pages = PAGES
    linked = {ROOT / link.partition("#")[0] for link in links_of(readme)}
    assert [page.name for page in pages if page not in linked] == []


def test_every_message_under_troubleshooting_is_in_the_source():
    source = source_of(*(f"{part}/**/*.{end}" for part in PARTS for end in ("cc", "h")))
    literals = "\n".join(re.findall(r'"(.*)"', source))
    messages = re.findall(r"^\| `([^`]+)` \|", (DOCS / "troubleshooting.md").read_text(), re.M)
    assert len(messages) > 20
    assert [message for message in messages if message not in literals] == []
