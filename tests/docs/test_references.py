"""What the manual names in passing exists: links, make targets, commands and modules."""

import importlib.util
import re
from urllib.parse import unquote

import pytest
import typer

from service.cli import COMMANDS
from tests.docs.pages import PAGES, anchors, inline_code, links, page_name
from tests.servers import ROOT

pytestmark = pytest.mark.parametrize("page", PAGES, ids=page_name)


def options_by_command():
    app = typer.Typer()
    for command in COMMANDS:
        app.command()(command)
    return {
        name: {"--help", *(spelling for option in command.params for spelling in option.opts)}
        for name, command in typer.main.get_command(app).commands.items()
    }


def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_commands_in_the_text_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    options = options_by_command()
    for code in inline_code(page):
        match code.split():
            case ["make", target, *_] if target.islower():
                assert target in targets, code
            case ["kernelmill", command, *arguments] if command.isalpha() and command.islower():
                assert command in options, code
                assert {word for word in arguments if word[:2] == "--"} <= options[command], code
            case ["python", "-m", module, *_]:
                assert importlib.util.find_spec(module), code
