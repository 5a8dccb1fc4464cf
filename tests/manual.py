"""Reads the manual's pages: their fenced blocks, links and headings.

CONTRIBUTING.md says how a page marks its examples.
"""

import collections
import functools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "SECURITY.md", "CONTRIBUTING.md")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))

_CHANGES_THE_HOST = re.compile(r"\bsudo |\b(?:pip|pipx|tool) install ")


class Block(NamedTuple):
    line: int
    language: str
    text: str
    output: str | None  # That of the `output` block after it.

    @property
    def file(self):
        """The name that a first line such as `# ci.toml` gives it."""
        return (match := re.match(r"# (\S+\.\w+)\n", self.text)) and match[1]

    @property
    def runs(self):
        if self.language not in ("sh", "python") or self.file or self.text.startswith("# Needs "):
            return False
        return not (self.language == "sh" and _CHANGES_THE_HOST.search(self.text))


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    found = []
    for token in _tokens(page):
        if token.type == "fence" and token.info == "output":
            assert found[-1].runs and found[-1].output is None, f"{page}:{token.map[0] + 1}"
            found[-1] = found[-1]._replace(output=token.content)
        elif token.type == "fence":
            found.append(Block(token.map[0] + 1, token.info, token.content, None))
    return found


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in _inline(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    tokens, seen, found = _tokens(page), collections.Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found
