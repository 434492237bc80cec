"""The playground keeps the user's work, and its editor suits indented code."""

import http.client
import http.server
import threading

import pytest
from playwright.sync_api import expect

from kernelmill import TensorType


@pytest.mark.sweep
def test_settings_survive_edits_other_ops_and_the_other_kind(visit):
    mill = visit(fields={"expr": "x", "dtype": "int8", "x.shape": "2", "x.values": "-3, 4"})
    mill.fill("expr", "abs(x")
    assert mill.inputs() == ["x"]
    mill.fill("expr", "y")
    assert (mill.inputs(), "x.values" in mill.page.url) == (["y"], False)
    mill.fill("expr", "abs(x)")
    assert mill.run() == ["[3, 4]"]
    mill.switch_to("Op")  # Exp, which takes no int8.
    mill.choose("op", "Sum")  # Its operand is called `input`.
    assert mill.run() == ["1"]
    assert "int8" in mill.text("#values h3")
    mill.page.reload()
    mill.switch_to("Expression")
    assert mill.run() == ["[3, 4]"]


@pytest.mark.sweep
def test_back_and_reload_restore_what_was_just_typed(visit):
    mill = visit(fields={"expr": "x", "x.values": "2"})
    mill.named("expr").fill("x * 21")
    mill.choose("example", "Swish")
    mill.page.go_back()
    expect(mill.named("expr")).to_have_value("x * 21")
    assert mill.run() == ["[42]"]
    mill.page.go_forward()
    expect(mill.named("expr")).to_have_value("x * sigmoid(x)")

    mill.stop_the_clock()
    mill.named("expr").fill("x + 1  # unsaved")
    mill.page.reload()
    expect(mill.named("expr")).to_have_value("x + 1  # unsaved")


def test_a_download_is_of_what_the_form_shows(visit, http):
    mill = visit(fields={"expr": "-x"})
    mill.page.route("**/v1/explain", lambda route: None)  # The panes never catch up.
    mill.named("target").select_option("sm_90")
    mill.named("expr").fill("x + y")
    plan = http.post("/v1/compile", json={"expr": "x + y", "dtype": "float32", "target": "sm_90"})
    download = mill.downloaded_by("Download cubin")
    assert download.path().read_bytes() == http.get(plan.json()["artifacts"]["cubin"]).content


def test_an_export_is_the_zip_that_the_client_gets(visit, client):
    mill = visit(fields={"expr": "softmax(x * g)", "shape": "8x16", "g.shape": "16"})
    mill.page.get_by_role("button", name="Export C library").click()
    expect(mill.page.get_by_label("Shape of x", exact=True)).to_have_value("N, 16")
    mill.page.get_by_label("Library name").fill("not a name")
    mill.page.get_by_role("button", name="Download zip").click()
    expect(mill.page.locator("#export-message")).to_contain_text("must be a C name")
    mill.page.get_by_label("Library name").fill("rows")
    inputs = {"x": TensorType("float32", ("N", 16)), "g": TensorType("float32", (16,))}
    archive = client.export("softmax(x * g)", inputs, name="rows")
    assert mill.downloaded_by("Download zip").path().read_bytes() == archive


@pytest.mark.sweep
def test_the_service_says_which_names_are_inputs(visit, http):
    mill = visit(fields={"expr": "t = cast(x, to=int32)\nsum(t, keepdims=true) * k  # not_this"})
    assert mill.inputs() == ["x", "k"]
    mill.fill("x.values", "1.5, 2")
    mill.fill("k.values", "2")
    mill.choose("k.dtype", "int32")
    assert mill.run() == ["[6]"]
    assert mill.named("x.shape").get_attribute("placeholder") == "2"

    assert http.post("/v1/inputs", json={"op": "Sub"}).json() == {"inputs": ["x", "y"]}
    refusal = http.post("/v1/inputs", json={"expr": "x +\\\n("})
    assert (refusal.status_code, refusal.json()["line"]) == (422, 2)


@pytest.mark.sweep
def test_enter_and_tab_indent_and_never_trap(visit):
    mill = visit(fields={"expr": ""})
    # Nothing is compiled: an error's mark would split the colours, and its button take the focus.
    mill.stop_the_clock()
    editor, keys = mill.named("expr"), mill.page.keyboard
    editor.click()
    keys.type("def f(x):\nfor i in range(2):  # twice\nx = np.exp(x[1:]).sum()\n")
    keys.press("Backspace")
    keys.type("return x\n")
    lines = ["def f(x):", "    for i in range(2):  # twice", "        x = np.exp(x[1:]).sum()"]
    text = "\n".join([*lines, "    return x", ""])
    assert editor.input_value() == text

    def coloured(kind):
        return mill.page.locator(f"#backdrop .{kind}").all_text_contents()

    keys.press("Tab")
    assert editor.input_value() == text + "    "
    keys.press("Shift+Tab")
    assert coloured("keyword") == ["def", "for", "in", "return"]
    assert coloured("call") == ["f", "range", "exp", "sum"]
    assert (coloured("module"), coloured("comment")) == (["np."], ["# twice"])

    keys.press("ControlOrMeta+a")
    keys.press("Tab")
    assert editor.input_value().splitlines() == [f"    {line}" for line in text.splitlines()]
    keys.press("ControlOrMeta+z")
    assert editor.input_value() == text

    keys.press("Escape")
    keys.press("Tab")
    expect(mill.named("dtype")).to_be_focused()
    keys.press("Shift+Tab")  # Passing through indents nothing.
    keys.press("Tab")
    expect(mill.named("dtype")).to_be_focused()
    assert editor.input_value() == text

    # The caret must stay over the coloured copy on a line that is wider than the editor.
    editor.fill("def f(x):\n    return " + "x + " * 40)
    keys.type("x")
    assert editor.evaluate("e => [e.scrollLeft, e.parentElement.scrollLeft > 0]") == [0, True]


@pytest.fixture
def proxy_url(server):
    """A proxy that serves the service under /tools/mill, and nothing elsewhere."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith("/tools/mill/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream = http.client.HTTPConnection(server.url.removeprefix("http://"))
            upstream.request(self.command, self.path[11:], body, dict(self.headers))
            answer = upstream.getresponse()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.read())
            upstream.close()

        do_GET = do_POST = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{proxy.server_port}/tools/mill"
        proxy.shutdown()


@pytest.mark.sweep
def test_it_works_under_a_path_prefix(proxy_url, visit):
    mill = visit(proxy_url, fields={"expr": "-x", "x.values": "2"})
    assert mill.run() == ["[-2]"]
    assert mill.downloaded_by("Download cubin").path().read_bytes().startswith(b"\x7fELF")
    assert f"'{proxy_url}/v1/compile'" in mill.copied_by("Copy curl")
    mill.page.get_by_role("link", name="API reference").click()
    mill.page.get_by_text("/v1/targets", exact=True).click()
    mill.page.get_by_role("button", name="Try it out").click()
    mill.page.get_by_role("button", name="Execute", exact=True).last.click()
    expect(mill.page.locator(".live-responses-table")).to_contain_text('"sm_90"')
