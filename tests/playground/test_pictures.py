"""Plots and heat maps leave out no output and no extreme."""

import re

import numpy as np
import pytest

pytestmark = pytest.mark.sweep

PHONE = {"width": 390, "height": 800}


def curves(mill):
    """The points of each curve, as rows of x and y on the screen."""
    paths = mill.page.locator("#plot .curve").evaluate_all("x => x.map(e => e.getAttribute('d'))")
    return [np.array(re.findall(r"[ML]([\d.]+) ([\d.]+)", path), float) for path in paths]


def screen_pixels(element):
    """Its screenshot as rows of RGB, which the browser decodes."""
    decode = """async (_, png) => {
        const image = await createImageBitmap(new Blob([new Uint8Array(png)]));
        const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
        context.drawImage(image, 0, 0);
        return [image.width, context.getImageData(0, 0, image.width, image.height).data.join(" ")];
    }"""
    width, channels = element.evaluate(decode, list(element.screenshot()))
    return np.array(channels.split(), int).reshape(-1, width, 4)[..., :3]


def test_a_long_plot_keeps_each_spike_and_gap(visit):
    text = "y = x * 0\ny[1234] = 100\ny[3001] = -50\ny[4001] = np.nan\ny"
    mill = visit(fields={"expr": text, "shape": "5000", "x.values": "0..4999"})
    mill.run()
    (points,) = curves(mill)
    top, zero, bottom = np.unique(points[:, 1])
    assert round((zero - top) / (bottom - zero), 1) == 2
    assert len(points) < 2500
    assert mill.page.locator("#plot .curve").get_attribute("d").count("M") == 2
    spike = points[points[:, 1].argmin()]
    mill.page.get_by_role("img", name="The output against x").hover(
        position=dict(zip("xy", spike, strict=True))
    )
    assert mill.text("#plot figcaption") == "x = 1234 → 100"


def test_outputs_of_different_lengths_are_all_plotted(visit):
    mill = visit(fields={"expr": "x * x, x[1:] - x[:-1], -x, x[:3]", "shape": "50"})
    mill.run()
    assert sorted(map(len, curves(mill))) == [3, 49, 50, 50]
    names = mill.page.locator(".legend li").all_text_contents()
    assert sorted(names) == [f"Output {number}" for number in range(4)]


def test_a_large_heat_map_shows_each_odd_cell_on_the_screen(visit):
    """The browser also drops cells, if it has to shrink the picture."""
    text = "y = x * 0\ny[0, 0] = 100\ny[333, 601] = 100\ny[502, 12] = -100\ny[77, 300] = np.nan\ny"
    mill = visit(fields={"expr": text, "shape": "700x700", "x.values": "0"})
    mill.run()
    canvas = mill.page.get_by_role("img", name="Heat map of Output")
    for viewport in (mill.page.viewport_size, PHONE):
        mill.page.set_viewport_size(viewport)
        pixels = screen_pixels(canvas)
        for colour, cells in {(254, 236, 170): 2, (28, 25, 68): 1, (150, 150, 150): 1}.items():
            places = np.argwhere((pixels == colour).all(axis=-1))
            assert len({tuple(place) for place in places // 50}) == cells
