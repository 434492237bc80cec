"""The manual's pages, as the parts that can be checked."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("examples/*.md")]


class Block(NamedTuple):
    place: str
    language: str
    words: list[str]  # What follows the language on the fence.
    text: str

    @property
    def needs_hardware(self):
        return bool(re.match(r"(#|//) Needs (a GPU|Docker)", self.text))

    @property
    def needs_pytorch(self):
        return self.text.startswith("# Needs PyTorch")

    @property
    def excerpt_of(self):
        return next((word[5:] for word in self.words if word.startswith("file=")), None)

    @property
    def installs(self):
        return self.language == "sh" and "pip install" in self.text


def page_name(page):
    return str(page.relative_to(ROOT))


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page):
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            language, *words = token.info.split() or [""]
            yield Block(f"{page_name(page)}:{token.map[0] + 1}", language, words, token.content)


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def inline_code(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def install_commands():
    """Each that the manual gives, in a block or within a sentence."""
    shown = [x.text for page in PAGES for x in blocks(page) if x.installs and not x.needs_hardware]
    named = [
        code for page in PAGES for code in inline_code(page) if code.startswith("pip install ")
    ]
    return sorted({*shown, *named})


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in _inline(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    titles = (tokens[i + 1].content for i, one in enumerate(tokens) if one.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
