"""Every block in the manual is run, or checked against what it shows.

| Block                            | Check                                                      |
|----------------------------------|------------------------------------------------------------|
| sh, python                       | runs, in page order; a server must start, and is stopped   |
| first line "# Needs a GPU"       | none; likewise "# Needs Docker"                            |
| first line "# Needs PyTorch"     | tests/pytorch runs its page                                |
| `make TARGET`                    | a dry run; tests/install runs `make run` for real          |
| has `pip install`                | tests/install runs it, in a new environment                |
| fence says "output"              | lines of the last output, in order; "..." is any text      |
| fence says "file=PATH"           | it is an excerpt of that file                              |
| json; text                       | parses; is not code                                        |
"""

import functools
import json
import re
import textwrap

import pytest

from tests.docs.pages import PAGES, blocks, page_name
from tests.docs.reader import Reader
from tests.servers import ROOT


def first_missing_line(shown, printed):
    remaining = iter(printed.splitlines())
    for line in filter(None, map(str.strip, shown.splitlines())):
        pattern = ".*".join(re.escape(part) for part in " ".join(line.split()).split("..."))
        if line != "..." and not any(re.fullmatch(pattern, " ".join(x.split())) for x in remaining):
            return line
    return None


def check(block, reader, printed):
    """Returns the latest output."""
    if block.needs_hardware or block.installs:
        return printed
    if "output" in block.words:
        missing = first_missing_line(block.text, printed)
        assert missing is None, f"{block.place} shows {missing!r}, but the output is:\n{printed}"
    elif block.excerpt_of:
        source = (ROOT / block.excerpt_of).read_text()
        indented = (textwrap.indent(block.text, " " * width) for width in (0, 4, 8))
        assert any(text in source for text in indented), f"{block.place} is not in that file"
    elif block.language in ("sh", "python"):
        return reader.run(block)
    elif block.language == "json":
        json.loads(block.text)
    else:
        assert block.language == "text", f"{block.place}: nothing checks this kind of block"
    return printed


def _runs_here(page):
    return any(blocks(page)) and not any(block.needs_pytorch for block in blocks(page))


@pytest.mark.parametrize("page", list(filter(_runs_here, PAGES)), ids=page_name)
def test_a_page_works_as_written(page, tmp_path, request):
    reader = Reader(
        tmp_path,
        service_url=functools.cache(lambda: request.getfixturevalue("server").url),
        redis_url=functools.cache(lambda: request.getfixturevalue("redis_server").url),
    )
    printed = ""
    for block in blocks(page):
        printed = check(block, reader, printed)


def test_shown_output_must_be_printed_and_in_order():
    assert first_missing_line("a  1\n...\nc ... d", "a 1\nb\nc x d") is None
    assert first_missing_line("a 2", "a 1") == "a 2"
    assert first_missing_line("b\na", "a\nb") == "a"
