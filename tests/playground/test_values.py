"""The values that go into a run in the playground, and how those that come out are shown."""

import numpy as np
from playwright.sync_api import expect

PHONE = {"width": 390, "height": 600}


def refusal(mill, name, values):
    mill.named(f"{name}.values").fill(values)
    mill.press("Run")
    assert mill.named(f"{name}.values").get_attribute("aria-invalid") == "true"
    return mill.text(f'tr:has([name="{name}.values"]) + tr #error')


def test_a_bad_value_is_explained_at_its_field(visit):
    fields = {"expr": "a + b + c + gain" + "\n" * 20, "dtype": "uint8", "shape": "3"}
    mill = visit(fields=fields, viewport=PHONE)
    assert refusal(mill, "gain", "1, two, 3") == "Values of gain: “two” is not a number"
    expect(mill.page.locator("#error")).to_be_in_viewport(ratio=1)
    expect(mill.named("gain.values")).to_be_in_viewport(ratio=1)
    assert "gain: value 2 is 300, which uint8 cannot hold" in refusal(mill, "gain", "1, 300, 3")
    assert "missing before a comma" in refusal(mill, "gain", "1,, 2, 3")
    assert "not a range" in refusal(mill, "gain", "1..x")
    mill.fill("gain.values", "1")
    assert mill.run()
    assert mill.page.locator("[aria-invalid]").count() == 0


def test_nested_values_must_have_the_shape(visit):
    mill = visit(fields={"expr": "sum(x, axis=0)", "x.shape": "2x3"})
    for values in ("[[1,2],[3,4],[5,6]]", "1 2; 3 4; 5 6"):
        assert "the shape 3x2, but x is 2x3" in refusal(mill, "x", values)
    assert "row 1 has 4 values and row 2 has 2" in refusal(mill, "x", "[[1,2,3,4],[5,6]]")
    assert "brackets do not match" in refusal(mill, "x", "[[1,2,3],[4,5,6]")
    for values in ("np.array([[1., 2., 3.], [4., 5., 6.]])", "[[1 2 3] [4 5 6]]", "1,2,3,4,5,6"):
        mill.named("x.values").fill(values)
        assert mill.run() == ["[5, 7, 9]"]
    mill.named("x.shape").fill("")
    mill.named("x.values").fill("[[1,2],[3,4],[5,6]]")
    assert mill.run() == ["[9, 12]"]


def test_a_scalar_beside_a_list_leaves_the_kernel_unranked(visit):
    mill = visit(fields={"expr": "x * k", "x.values": "1, 2", "k.shape": "scalar", "k.values": "3"})
    assert mill.run() == ["[3, 6]"]
    assert "Unranked" in mill.stage("tf")


def test_numbers_are_exact(visit):
    inputs = {
        "a": ("bfloat16", "65536, -0, 0.5", "[65536, -0, 0.5]"),
        "b": ("float32", "2147483648, 0.1, 1e20", "[2147483648, 0.1, 1e+20]"),
        "c": ("int64", f"{2**53 + 1}..{2**53 + 5}", str([2**53 + 1, 2**53 + 3, 2**53 + 5])),
        "d": ("uint64", f"{2**64 - 1}..1", str([2**64 - 1, 2**63, 1])),
        "f": ("float64", f"{2**60}..{2**60 + 512}", str([2**60, 2**60 + 256, 2**60 + 512])),
    }
    fields = {"expr": ", ".join(inputs), "shape": "3"}
    for name, (dtype, values, _) in inputs.items():
        fields |= {f"{name}.dtype": dtype, f"{name}.values": values}
    assert visit(fields=fields).run() == [shown for _, _, shown in inputs.values()]


def test_a_slow_run_shows_progress_and_can_be_stopped(visit):
    mill = visit(fields={"expr": "-x"})
    mill.page.route("**/v1/execute", lambda route: None)  # It is never answered.
    mill.page.keyboard.press("Control+Enter")
    expect(mill.page.get_by_role("progressbar", name="Running")).to_be_visible()
    with mill.page.expect_event("requestfailed"):
        mill.press("Stop")
    expect(mill.page.locator("#progress")).to_be_hidden()


def test_several_outputs_have_a_legend_and_all_their_values(visit):
    mill = visit(fields={"expr": "x, -x", "x.values": "0..400"})
    assert mill.run()[0] == "[0, 1, 2, …, 398, 399, 400]"
    assert mill.page.locator(".legend li").all_text_contents() == ["Output 0", "Output 1"]
    strokes = "all => all.map(one => getComputedStyle(one).stroke)"
    curves = mill.page.locator(".curve").evaluate_all(strokes)
    assert curves == mill.page.locator(".swatch").evaluate_all(strokes)
    assert len(set(curves)) == 2
    mill.page.get_by_role("button", name="Show all").first.click()
    assert mill.page.locator("#values pre").first.text_content() == str(list(range(401)))


def test_a_matrix_is_a_heat_map_and_a_csv(visit):
    mill = visit(fields={"expr": "-x", "x.values": "[[1, 20, nan], [0.1, 5, 6]]"})
    assert mill.run()[0].splitlines() == ["[[  -1,  -20,  nan],", " [-0.1,   -5,   -6]]"]
    expect(mill.page.locator("#plot")).to_be_hidden()
    canvas = mill.page.get_by_role("img", name="Heat map of Output")
    pixels = canvas.evaluate("c => [...c.getContext('2d').getImageData(0, 0, 3, 2).data]")
    brightness = np.delete(np.reshape(pixels, (6, 4)).sum(axis=1), 2)
    assert list(np.argsort(brightness)) == list(np.argsort([-1, -20, -0.1, -5, -6]))
    canvas.hover(position={"x": 5, "y": canvas.bounding_box()["height"] - 5})
    assert mill.text(".readout") == "[1, 0] = -0.1"
    saved = np.loadtxt(mill.downloaded_by("Download Output as CSV").path(), delimiter=",")
    np.testing.assert_array_equal(saved, -np.float32([[1, 20, np.nan], [0.1, 5, 6]]))
