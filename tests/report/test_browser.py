"""The page in a real browser."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from benchmarks.browser import JENKINS_POLICY, chromium, served
from benchmarks.synthetic_runs import synthetic_run
from opassay.data.run_file import read_run
from opassay.report.digest import Kind, digest
from opassay.report.page import render
from opassay.report.text import printable
from tests.report.runs import HOSTILE, SAMPLE, finding, hostile_run, png, run

pytest.importorskip("playwright")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="There is no chromium on PATH.")

FOUND = digest([read_run(SAMPLE)])
PASSED, FAILED = FOUND.of(Kind.PASSED)[-1], FOUND.of(Kind.FAILED)[0]
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 740}


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_bytes(render(FOUND, 40).encode())
    return path


@pytest.fixture
def tab(browser):
    """It fails the test if the page's script breaks, or the page asks for any other file."""
    page, problems = browser.new_page(viewport=DESKTOP), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: None if request.is_navigation_request() else problems.append(request.url))
    yield page
    page.close()
    assert problems == []


def on_screen(element):
    box, size = element.bounding_box(), element.page.viewport_size
    return element.is_visible() and -1 <= box["y"] < size["height"] - 20


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_first_screen_says_whether_to_merge_and_why(tab, sample, size):
    tab.set_viewport_size(size)
    tab.goto(sample.as_uri())
    assert tab.inner_text("h1") == "✕ This build is not recommended to merge"
    headings = tab.locator("#summary h2").all()
    assert [each.inner_text().split()[-2].lower() for each in headings[:2]] == ["failures", "regressions"]
    assert on_screen(headings[1]) and FAILED.sentence[:60] in tab.inner_text("#summary")
    assert tab.evaluate("document.documentElement.scrollWidth") == size["width"]


def test_under_jenkins_policy_it_is_readable_and_every_plot_shows(tab, sample):
    with served(sample, JENKINS_POLICY) as address:
        tab.goto(f"{address}#{PASSED.anchor}")
    assert tab.evaluate("getComputedStyle(document.body).marginTop") == "8px"  # The style sheet was refused.
    assert not tab.is_visible("#search")
    assert on_screen(tab.locator(f"#{PASSED.anchor}"))
    assert tab.evaluate("getComputedStyle(document.querySelector('#verdict')).backgroundColor") == "rgb(253, 227, 208)"
    assert FAILED.finding.evidence["replay"] in tab.inner_text("#failures")
    plots = tab.evaluate("""[...document.querySelectorAll("svg")].map((plot) => {
        const box = plot.getBoundingClientRect();
        return [plot.ariaLabel, box.left, box.top + scrollY, box.right, box.bottom + scrollY];
    })""")
    titles = " | ".join(title for title, *_ in plots)
    wanted = ["Error over budget", "Size of the errors", "fp16 against fp32", "Cosine", "guilty sub-graph", "Range of"]
    assert [each for each in [*wanted, "New time over old", "Roofline"] if each not in titles] == []
    assert tab.locator("#speed svg", has_text="a step began").count() and "A plot is missing" not in tab.content()
    screen = Image.open(io.BytesIO(tab.screenshot(full_page=True))).convert("RGB")
    for title, *box in plots:  # Without its styles a plot is black on black, and without its data it is grey.
        pixels = np.array(screen.crop(box), int)
        assert (pixels.sum(-1) < 30).mean() < 0.05, title
        assert (np.ptp(pixels, axis=-1) > 60).sum() > 10 or "time" in title.lower(), title


def test_every_finding_has_a_link_of_its_own_and_no_link_is_dead(tab, sample):
    tab.goto(sample.as_uri())
    ids = tab.evaluate("[...document.querySelectorAll('[id]')].map((each) => each.id)")
    targets = set(tab.evaluate("[...document.links].map((link) => link.getAttribute('href').slice(1))"))
    assert len(ids) == len(set(ids)) and targets <= set(ids)
    assert sum(each.startswith("f-") for each in targets) == len(read_run(SAMPLE).findings)


def test_filter_and_search_narrow_the_matrix_the_cards_and_the_list(tab, sample):
    tab.goto(sample.as_uri())
    rows, cards, lines = (tab.locator(f"{each}:visible") for each in (".matrix tbody tr", "article", "#findings p"))
    everything = rows.count(), cards.count()
    tab.select_option("#kind", "SLOWER")
    assert (lines.count(), cards.count()) == (FOUND.counts[Kind.SLOWER], 0) and 0 < rows.count() < everything[0]
    tab.select_option("#kind", "")
    tab.fill("#search", f"{FAILED.test.upper()} {FAILED.finding.message}")
    assert (rows.count(), cards.get_attribute("id")) == (1, FAILED.anchor)
    tab.fill("#search", "no such thing")
    assert (rows.count(), lines.count(), tab.inner_text("#count")) == (0, 0, "0 found")
    tab.evaluate("(anchor) => { location.hash = anchor; }", PASSED.anchor)
    tab.locator(f"#{PASSED.anchor}").wait_for()
    assert on_screen(tab.locator(f"#{PASSED.anchor}")) and (rows.count(), cards.count()) == everything


def test_a_cell_leads_to_its_failure_whose_command_can_be_copied(tab, sample):
    tab.goto(sample.as_uri())
    tab.click(f".matrix a[href='#{FAILED.anchor}']")
    assert on_screen(tab.locator("article:target"))
    tab.click("article:target button >> nth=0")
    assert tab.evaluate("String(getSelection())") == FAILED.finding.evidence["replay"]


@pytest.mark.nightly
def test_in_a_large_run_links_land_and_search_reaches_past_the_matrix(tab, tmp_path):
    found = digest([synthetic_run(10_000, failing=0.05, per_case=2)])
    (tmp_path / "page.html").write_bytes(render(found, 4).encode())
    for entry in (found.entries[90], found.entries[-1]):
        tab.goto(f"{(tmp_path / 'page.html').as_uri()}#{entry.anchor}")
        tab.wait_for_timeout(500)  # Whatever is laid out late must not move it.
        assert on_screen(tab.locator(f"#{entry.anchor}"))
    tab.fill("#search", entry.test)
    assert tab.locator("#findings p:visible").get_attribute("id") == entry.anchor


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_images_stand_side_by_side(tab, tmp_path, size):
    images = [{"label": colour, "png": png(colour, (64, 64))} for colour in ("red", "lime", "blue")]
    (tmp_path / "page.html").write_bytes(render(digest([run(finding(images=images))]), 4).encode())
    tab.set_viewport_size(size)
    tab.goto((tmp_path / "page.html").as_uri())
    shown = tab.locator("#images img").all()
    assert len({round(each.bounding_box()["y"]) for each in shown}) == 1
    middles = [Image.open(io.BytesIO(each.screenshot())).convert("RGB").getpixel((30, 30)) for each in shown]
    assert middles == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    assert tab.evaluate("document.documentElement.scrollWidth") == size["width"]


def test_hostile_text_stays_text(tab, tmp_path):
    def shown(texts):
        runs = [
            run(*each.findings, **each.environment | {"platform": f"{i}"})
            for i, each in enumerate(map(hostile_run, texts))
        ]
        (tmp_path / "page.html").write_bytes(render(digest(runs), 6).encode())
        tab.goto((tmp_path / "page.html").as_uri())
        return tab.evaluate("[...document.querySelectorAll('*:not(svg *)')].map((each) => each.tagName).sort()")

    assert shown([f"tame{i}" for i in range(len(HOSTILE))]) == shown(HOSTILE)
    assert tab.evaluate("window.hit") is None
    sentences = tab.locator("article > .sentence").all_text_contents()
    assert set(map(printable, HOSTILE)) == set(sentences)
