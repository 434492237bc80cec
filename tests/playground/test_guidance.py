"""The playground blames the right field, and what it fills in or carries over works."""

import pytest
from playwright.sync_api import expect

LOOP = "def f(x, n):\n    for i in range(n):\n        x = x * 2\n    return x[:n]"


def marked(mill):
    return mill.page.locator("[aria-invalid]").evaluate_all("all => all.map(one => one.name)")


@pytest.mark.sweep
def test_only_the_devices_own_fault_marks_its_menu(visit):
    fields = {"op": "GatherV2", "indices.values": "99", "device": "cpu"}
    mill = visit(fields=fields)
    mill.press("Run")
    assert ("out of range" in mill.text("#error"), marked(mill)) == (True, [])
    mill.named("params.shape").fill("2048x1024")
    mill.press("Run")
    assert ("use the client" in mill.text("#error"), marked(mill)) == (True, [])
    mill.named("params.shape").fill("200x2")
    mill.choose("device", "gpu")
    mill.press("Run")
    if mill.text("#error"):  # There is no card.
        assert marked(mill) == ["device"]
        mill.faults.remove(next(fault for fault in mill.faults if "503" in fault))


@pytest.mark.sweep
def test_bad_values_are_blamed_for_the_shape_that_they_leave_unknown(visit):
    mill = visit(fields={"expr": "sum(x, axis=1)"})
    for values, words in {"[[1,2],[3]]": "one shape", "randm": "not a number"}.items():
        mill.fill("x.values", values)
        assert (words in mill.text("#error"), marked(mill)) == (True, ["x.values"])
    mill.fill("x.values", "1, 2")
    assert marked(mill) == ["expr"]


@pytest.mark.sweep
def test_a_list_fills_the_shape_on_show(visit):
    mill = visit(fields={"op": "MaxPool"})
    (name,) = mill.inputs()
    mill.fill(f"{name}.values", ", ".join(map(str, range(16))))
    assert "".join(mill.run()[0].split()) == "[[[[5],[7]],[[13],[15]]]]"
    mill.named(f"{name}.values").fill("1, 2, 3")
    mill.press("Run")
    assert "there are 3, and it needs 16" in mill.text("#error")

    mill.choose("op", "Sum")
    assert mill.run() == ["6"]
    mill.choose("op", "Conv2D")
    mill.fill("input.values", " ".join(["1"] * 16))
    mill.fill("filter.values", "[[[[3]]]]")
    assert mill.run()[0].count("3") == 16


@pytest.mark.sweep
def test_what_an_op_cannot_take_waits_for_one_that_can(visit):
    fields = {"op": "Sum", "shape": "2x1x3", "attr.axis": "2", "input.values": "1,2,3,4,5,6"}
    mill = visit(fields=fields)
    for op in ("GatherV2", "LogicalNot", "MaxPool", "MatMul"):
        mill.choose("op", op)
        assert mill.run()
    assert "shape" in mill.text("#aside")
    assert "aside" not in mill.page.url
    mill.page.reload()
    mill.settle()
    mill.choose("op", "Max")
    assert "".join(mill.run()[0].split()) == "[[3],[6]]"
    expect(mill.page.locator("#aside")).to_be_hidden()


@pytest.mark.sweep
def test_every_op_opens_and_runs_after_anothers_settings(visit):
    fields = {"op": "Sum", "shape": "2x1x3", "attr.axis": "2", "input.values": "1,2,3,4,5,6"}
    mill = visit(fields=fields | {"attr.shape": "7", "attr.padding": "x", "attr.strides": "1,2,3"})
    errors = {}
    for op in mill.page.locator("[name=op] option").all_text_contents():
        mill.choose("op", op)
        mill.press("Run")
        if mill.text("#error"):
            errors[op] = mill.text("#error")
    assert errors == {}


def test_a_value_that_decides_the_plan_is_compiled_in(visit):
    mill = visit(fields={"expr": LOOP, "x.values": "1, 2, 3, 4", "n.values": "3"})
    assert mill.run() == ["[8, 16, 24]"]
    assert "tensor<3xf32>" in mill.stage("hlo")
    mill.fill("shape", "4")  # One value is still a scalar, if the program needs that.
    mill.fill("n.values", "2")
    assert mill.run() == ["[4, 8]"]
    assert "tensor<2xf32>" in mill.stage("hlo")
    mill.fill("n.shape", "scalar")
    mill.fill("n.values", "")
    assert marked(mill) == ["n.values"]


def test_arrow_keys_in_the_examples_make_one_history_entry(visit):
    mill = visit(fields={"expr": "x * 21"})
    mill.field("Examples").focus()
    for _ in range(3):
        mill.page.keyboard.press("ArrowDown")
    expect(mill.field("Examples")).to_have_value("GELU")
    mill.page.go_back()
    assert mill.named("expr").input_value() == "x * 21"


@pytest.mark.parametrize(
    ("fields", "shapes"),
    [
        ({"op": "MatMul"}, ["N, 8", "8, 8"]),
        pytest.param(
            {"expr": "x * g + y", "shape": "4x4", "g.shape": "4"},
            ["N, 4", "4", "N, 4"],
            marks=pytest.mark.sweep,
        ),
        pytest.param({"op": "Reshape"}, ["4, 8"], marks=pytest.mark.sweep),
    ],
    ids=["product", "broadcast", "fixed"],
)
def test_an_export_names_only_sizes_that_can_vary(visit, fields, shapes):
    mill = visit(fields=fields)
    mill.press("Export C library")
    expect(mill.page.locator("#export-dialog")).to_be_visible()
    assert [one.input_value() for one in mill.page.locator("#export-shapes input").all()] == shapes


@pytest.mark.sweep
def test_closing_the_export_dialog_stops_the_download(visit):
    mill = visit(fields={"expr": "-x"})
    mill.page.route("**/v1/export", lambda route: None)  # It is never answered.
    for close in (lambda: mill.press("Cancel"), lambda: mill.page.keyboard.press("Escape")):
        mill.press("Export C library")
        expect(mill.page.locator("#export-dialog")).to_be_visible()
        assert mill.text("#export-message") == ""
        with mill.page.expect_request("**/v1/export"):
            mill.press("Download zip")
        with mill.page.expect_event("requestfailed"):
            close()
