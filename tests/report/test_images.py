"""Images in evidence, which come from a file that anyone may have written."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from opassay.report import page
from opassay.report.digest import digest
from opassay.report.images import picture_of
from tests.report.runs import finding, png, run


def shown(text):
    sources = re.findall(r'<img src="data:image/png;base64,([^"]*)"', text)
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in sources]


@pytest.mark.parametrize(("status", "section"), [("pass", "images"), ("fail", "failures")])
def test_images_caption_and_drift_appear_once_whatever_the_status(report, status, section):
    images = [{"label": "fp32", "png": png("red")}, {"label": "fp16", "png": png("blue")}]
    drift = {"errors": [0.001, 0.1], "limit": 0.04}
    text = report("html", run(finding(status=status, images=images, caption="Random weights.", drift=drift)))
    part = text.partition(f'<section id="{section}">')[2].partition("</section>")[0]
    assert [each.getpixel((0, 0)) for each in shown(part)] == [(255, 0, 0), (0, 0, 255)] and len(shown(text)) == 2
    assert "Random weights." in part and "Drift from the reference" in part and text.count(' id="f-') == 1


def test_only_the_pixels_reach_the_page():
    (notes := PngInfo()).add_text("note", "<script>")
    stored = base64.b64decode(png(pnginfo=notes, icc_profile=b"profile")) + b"<script>"
    assert picture_of({"png": base64.b64encode(stored).decode()}) == picture_of({"png": png()})


@pytest.mark.parametrize(
    "stored",
    [
        '" onerror="window.hit = 1',
        "https://example.com/a.png",
        base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg"/>').decode(),
        png(form="GIF"),
        png(size=(64, 64))[:80],
        png(size=(2049, 2048)),
        None,
        ["x"],
    ],
    ids=["markup", "address", "svg", "gif", "truncated", "huge", "none", "list"],
)
def test_what_is_no_fit_png_becomes_a_sentence(stored):
    text = page.render(digest([run(finding(images=[{"png": stored}, {"png": png()}, 7]))]), 4)
    assert len(shown(text)) == text.count("<img") == 1 and text.count("An image is missing") == 2


def test_many_images_do_not_swell_the_page():
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)).save(
        file := io.BytesIO(), "PNG"
    )
    images = [{"png": base64.b64encode(file.getvalue()).decode()}] * 9
    text = page.render(digest([run(*(finding(f"case{i}", images=images) for i in range(5)))]), 40)
    assert len(text) < 13e6 and text.count("<img") == 8 and text.count("images were left out") == 3
