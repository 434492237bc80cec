"""The playground and /docs, in headless Chromium."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.servers import environment


def shell(command, **settings):
    env = environment(**settings) | {"no_proxy": "127.0.0.1"}
    return json.loads(subprocess.check_output(["sh"], input=command, env=env, text=True))


def test_compile_read_the_stages_and_run(visit):
    mill = visit()
    mill.fill("expr", "t = x * x\nt - 7.25")
    assert "tf.Mul" in mill.stage("tf")
    assert "stablehlo.subtract" in mill.stage("hlo")
    assert all(mill.stage(name) for name in ("lhlo", "scalar", "llvm"))
    assert re.search(r"compiled.*assemble [\d.]+ ms", mill.text("#facts"))
    mill.press("Compile")
    assert "cached" in mill.text("#facts")
    mill.choose("target", "sm_90")
    assert ".target sm_90" in mill.stage("ptx")
    assert mill.inputs() == ["x"]

    mill.fill("x.values", "-2, .5, +3, 1e1, inf")
    assert mill.run() == ["[-3.25, -7, 1.75, 92.75, inf]"]
    assert "CPU" in mill.text("#run-facts") or "GPU" in mill.text("#run-facts")


def test_a_function_of_one_input_is_plotted(visit):
    mill = visit(fields={"expr": "sqrt(x * k)", "x.values": "-4..4", "k.values": "1"})
    assert mill.run() == ["[nan, nan, nan, …, 1.9899749, 1.9949937, 2]"]
    path = mill.page.locator("#plot .curve").get_attribute("d")
    heights = [float(y) for y in re.findall(r"[ML][\d.]+ ([\d.]+)", path)]
    assert len(heights) == 201  # The NaNs are left out.
    assert heights == sorted(heights, reverse=True)
    mill.fill("k.values", "random")
    mill.run()
    expect(mill.page.locator("#plot")).to_be_hidden()


def test_an_op_with_attributes_and_exact_integers(visit):
    mill = visit()
    mill.page.get_by_role("radio", name="Op").check()
    mill.choose("op", "Sum")
    mill.choose("dtype", "uint64")
    mill.fill("shape", "2x2")
    mill.fill("attr.axis", "1")
    mill.fill("input.values", "[[18446744073709551614, 1], [9007199254740993, 0]]")
    assert mill.run() == ["[18446744073709551615, 9007199254740993]"]


def test_an_error_is_marked_where_it_is(visit):
    mill = visit()
    mill.fill("expr", "\U0001d465 = é * 2\n\U0001d465 + sigmod(é)")
    assert "line 2, column 5: unknown op 'sigmod'" in mill.text("#error")
    assert mill.text("#backdrop mark") == "sigmod"
    mill.press("Go to the error")
    mill.page.keyboard.type("sigmoid")
    mill.settle()
    expect(mill.page.locator("#error")).to_be_hidden()
    assert "tf.Sigmoid" in mill.stage("tf")

    mill.fill("shape", "8 by 8")
    assert "not a shape" in mill.text("#error")
    mill.fill("shape", "4096x4096")
    mill.press("Run")
    assert "use the client" in mill.text("#error")


@pytest.mark.sweep
def test_a_loop_that_data_ends_is_shown_and_run(visit):
    mill = visit()
    mill.choose("example", "Newton's iteration")
    mill.fill("shape", "5000")
    assert "stablehlo.while" in mill.stage("hlo") and "while scratch" in mill.stage("lhlo")
    assert "while" in [step["kind"] for step in json.loads(mill.stage("plan"))["steps"]]
    roots, steps = mill.run()
    assert float(roots.strip("[]").split()[-1]) == pytest.approx(3, abs=1e-4) and int(steps) > 3

    mill.choose("example", "Collatz steps")
    assert "serial @" in mill.stage("lhlo")
    assert mill.run()[0].startswith("[0, 1, 7, ")


def test_a_fault_in_a_loop_is_marked_at_its_line(visit):
    text = "s = x[0]\nk = 0\nwhile s < 1e9:\n    s += x[k]\n    k += 1\ns"
    mill = visit(fields={"expr": text, "shape": "4"})
    mill.press("Run")
    assert "line 4, column 10: an index is out of range" in mill.text("#error")
    assert mill.text("#backdrop mark") == "x"


def test_markup_stays_text(visit):
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script>"
    mill = visit(fields={"expr": f"x + 1  # {markup}", "x.values": markup})
    assert markup in mill.text("#backdrop")
    mill.press("Run")
    assert "<img" in mill.text("#error")
    mill.fill("expr", f"cast(x, to='{markup}')")
    assert markup in mill.text("#error")
    assert mill.page.locator("main :is(img, script)").count() == 0

    mill = visit(fields={"op": markup, "dtype": markup})
    assert markup in mill.text("#error")
    assert mill.page.locator("main :is(img, script)").count() == 0


def test_the_link_the_commands_and_the_cubin(visit, http):
    expr = "cast(x, to='int8') # it's $(exit 1) `exit 1` \\"
    mill = visit(fields={"expr": expr, "shape": "3", "x.values": "1.5, -2, 300"})
    mill.field("llvm").uncheck()
    assert mill.run() == ["[1, -2, 127]"]

    plan = shell(mill.copied_by("Copy curl"))
    assert plan["id"] == mill.page.locator("#facts code").get_attribute("title")
    assert shell(mill.copied_by("Copy curl for this run"))["outputs"][0]["data"] == [1, -2, 127]
    download = mill.downloaded_by("Download cubin")
    assert download.suggested_filename == f"{plan['id']}.cubin"
    assert download.path().read_bytes() == http.get(plan["artifacts"]["cubin"]).content

    friend = visit(path="/#" + mill.copied_by("Copy link").partition("#")[2])
    friend.settle()
    assert friend.page.locator("textarea[name=expr]").input_value() == expr
    expect(friend.field("llvm stage")).to_be_hidden()
    assert friend.run() == ["[1, -2, 127]"]


def test_the_keyboard_reaches_everything(visit):
    mill = visit(fields={"expr": "-x", "x.values": "1, 0"})
    reached = []
    for _ in range(33):
        mill.page.keyboard.press("Tab")
        reached.append(
            mill.page.evaluate("(e => e.name || e.id || e.ariaLabel)(document.activeElement)")
        )
    wanted = ["key", "kind", "expr", "dtype", "x.values", "run", "download", "share", "ptx stage"]
    assert [name for name in dict.fromkeys(reached) if name in wanted] == wanted
    mill.page.keyboard.press("Control+Enter")
    expect(mill.page.locator("#values pre")).to_have_text("[-1, -0]")


def test_an_api_key_is_asked_for_and_never_shared(visit, start_server):
    mill = visit(start_server(api_keys="open-sesame").url, fields={"expr": "", "x.values": "2"})
    mill.named("expr").click()
    for text in ("-", "x"):
        mill.page.keyboard.type(text)
        mill.settle()
        assert "needs an API key" in mill.text("#error")
        expect(mill.named("expr")).to_be_focused()
    for key in ("wrong", "open-sesame"):
        mill.press("Enter the key")
        mill.page.keyboard.press("ControlOrMeta+a")
        mill.page.keyboard.type(key)
        mill.page.keyboard.press("Enter")
        mill.settle()
    assert mill.run() == ["[-2]"]
    command = mill.copied_by("Copy curl")
    assert "sesame" not in command + mill.copied_by("Copy link")
    assert shell(command, api_key="open-sesame")["cached"]


@pytest.mark.sampled
@pytest.mark.parametrize("width", [320, 390, 900, 1440])
def test_nothing_overflows_sideways(visit, width):
    mill = visit(viewport={"width": width, "height": 800}, color_scheme="dark")
    mill.run()
    overflow = "e => e.scrollWidth - e.clientWidth"
    assert [mill.page.locator(one).evaluate(overflow) for one in ("html", "#form")] == [0, 0]


@pytest.mark.sweep
@pytest.mark.parametrize("menu", ["example", "op"])
def test_every_choice_compiles_and_runs(visit, menu):
    mill = visit(fields={"op": "Exp"})
    choices = mill.page.locator(f"select:is(#{menu}, [name={menu}]) option:enabled")
    assert choices.count() > 5
    errors = {}
    for choice in choices.all_text_contents():
        mill.choose(menu, choice)
        mill.press("Run")
        if mill.text("#error") or not mill.page.locator("#values pre").count():
            errors[choice] = mill.text("#error")
    assert errors == {}


@pytest.mark.sweep
def test_the_api_reference_works_offline(visit):
    page = visit(path="/docs").page
    page.get_by_text("/v1/execute", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute", exact=True).last.click()
    expect(page.locator(".live-responses-table")).to_contain_text('"outputs"')


@pytest.mark.sweep
def test_the_api_reference_lists_every_operation_and_opens_them_with_no_error(visit, http):
    page = visit(path="/docs").page
    operations = page.locator(".opblock")
    expect(operations).to_have_count(
        sum(map(len, http.get("/openapi.json").json()["paths"].values()))
    )
    # An operation's references are followed when it is opened.
    closed = page.locator(".opblock-post[id$=export], .opblock-post[id$=infer]")
    closed.locator(".opblock-summary-control").evaluate_all("all => all.forEach(x => x.click())")
    expect(page.locator(".responses-table")).to_have_count(2)
    assert page.locator(".errors-wrapper").all_inner_texts() == []


def test_pages_have_a_strict_policy_and_only_listed_assets_are_served(http):
    for path in ("/", "/docs"):
        policy = http.get(path).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
    for path in ("/assets/index.html", "/assets/..%2Fsettings.py", "/assets/missing.js"):
        assert http.get(path).status_code == 404


def test_a_precision_goes_into_each_request_and_the_link(visit):
    mill = visit(fields={"expr": "x @ x", "shape": "4x4"})
    with mill.page.expect_request(lambda sent: '"precision":"medium"' in (sent.post_data or "")):
        mill.choose("precision", "medium")
    with mill.page.expect_request("**/v1/execute") as sent:
        mill.run()
    assert sent.value.post_data_json["precision"] == "medium"
    assert "precision=medium" in mill.page.url
