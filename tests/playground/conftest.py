"""A real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.playground.page import Playground

_PATIENCE_MS = 90_000  # The machine may be busy.


# The driver runs an event loop on this thread, so it must not outlive the module that uses it.
@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Chromium is missing; `make test` installs it"
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def visit(browser, server):
    """Opens the playground. A script error, a blocked load or a foreign request fails the test."""
    opened = []

    def visit(url=None, path="/", fields=None, **context_options):
        context = browser.new_context(
            permissions=["clipboard-read", "clipboard-write"], **context_options
        )
        context.set_default_timeout(_PATIENCE_MS)
        opened.append(Playground(context.new_page(), url or server.url, path, fields))
        return opened[-1]

    yield visit
    for playground in opened:
        playground.page.context.close()
    assert [fault for playground in opened for fault in playground.faults] == []
