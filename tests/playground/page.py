"""The playground, as a user handles it."""

from urllib.parse import urlencode


class Playground:
    def __init__(self, page, url, path, fields):
        self.page = page
        self.faults = []
        self._url = url
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("dialog", lambda dialog: self.faults.append(f"dialog: {dialog.message}"))
        page.on("console", self._check_message)
        page.on("request", self._check_request)
        page.goto(url + path + (f"#{urlencode(fields)}" if fields else ""))
        if path.endswith("/"):
            self.settle()

    def settle(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def stop_the_clock(self):
        """The pause after typing then never ends. A timer that is already set still fires."""
        self.page.clock.install()
        self.page.clock.pause_at("2100-01-01")

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def named(self, name):
        return self.page.locator(f'[name="{name}"]:not([type=radio])')

    def fill(self, name, text):
        """Enter ends the pause that follows typing, in every field but the expression."""
        self.named(name).fill(text)
        if name != "expr":
            self.page.keyboard.press("Enter")
        self.settle()

    def switch_to(self, kind):
        self.page.get_by_role("radio", name=kind).check()
        self.settle()

    def inputs(self):
        return self.page.locator("#operands th").all_text_contents()

    def downloaded_by(self, button):
        with self.page.expect_download() as download:
            self.page.get_by_role("button", name=button, exact=True).click()
        return download.value

    def choose(self, name, value):
        self.page.locator(f'select:is([name="{name}"], [id="{name}"])').select_option(value)
        self.settle()

    def press(self, button):
        self.page.get_by_role("button", name=button, exact=True).click()
        self.settle()

    def copied_by(self, button):
        self.page.evaluate("document.getElementById('toast').replaceChildren()")
        self.press(button)
        self.page.wait_for_selector("#toast:not(:empty)")
        return self.page.evaluate("navigator.clipboard.readText()")

    def text(self, selector):
        return self.page.locator(selector).text_content()

    def stage(self, name):
        return self.field(f"{name} stage").text_content()

    def run(self):
        """Each output's values, as shown."""
        self.press("Run")
        assert self.text("#error") == "", self.text("#error")
        return self.page.locator("#values pre").all_text_contents()

    def _check_message(self, message):
        # The browser logs each 4xx, which some tests ask for.
        if message.type == "error" and "responded with a status of 4" not in message.text:
            self.faults.append(message.text)

    def _check_request(self, request):
        if not request.url.removeprefix("blob:").startswith((f"{self._url}/", "data:")):
            self.faults.append(f"request to {request.url}")
