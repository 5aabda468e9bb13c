"""The report page, in a headless browser."""

import os
import shutil

import numpy as np
import pytest

import gpuferry
from rig import MIB

NAME = """</title></script><img src=x onerror="window.broken = 1">&amp;'""" + "long" * 50
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("GPUFERRY_TEST_BROWSER")
    if path is None:
        path = next(filter(shutil.which, ["chromium", "chromium-browser", "google-chrome"]), None)
        if path is None:
            pytest.skip("needs Chromium")
        pytest.importorskip("playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(path) or path, args=QUIET)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("pages") / "small.html"
    with gpuferry.trace(path, name=NAME) as trace:
        gpuferry.to_host(gpuferry.to_device(np.arange(2 * MIB)))
    return path, trace


@pytest.fixture
def visit(browser):
    """Opens a page, which may load nothing else and log no error."""
    pages, noise = [], []

    def open_page(path, width=1280, scheme="light"):
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
        pages.append(page)
        page.on("request", lambda asked: asked.url == path.as_uri() or noise.append(asked.url))
        page.on("console", noise.append)
        page.on("pageerror", noise.append)
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert noise == []


def test_it_holds_the_verdict_the_lanes_and_the_link(visit, small):
    path, trace = small
    page = visit(path)
    assert page.inner_text(".cause") == trace.verdict.cause
    assert trace.verdict.advice in page.inner_text(".advice")
    assert {"workers, up", trace.spans[0].stream} <= set(page.locator(".name").all_inner_texts())
    assert page.locator(".lane rect").count() == len(trace.spans)
    assert page.locator(".chart polyline").count() == 4


def test_names_stay_text(visit, small):
    page = visit(small[0])
    assert page.inner_text(".trace h2") == NAME
    assert page.locator("img").count() == 0 and page.evaluate("window.broken") is None


@pytest.mark.parametrize("width", [360, 1280])
def test_details_show_on_hover_and_all_fits_the_window(visit, small, width):
    page = visit(small[0], width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for mark, words in [(".lane .download", "download"), (".chart circle", "GB/s")]:
        page.locator(mark).last.hover(force=True)
        box = page.locator("#details").bounding_box()
        assert words in page.inner_text("#details") and 0 <= box["x"] <= width - box["width"]
    page.locator("h1").hover()
    assert page.locator("#details").is_hidden()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_colour_scheme(visit, small, scheme):
    page = visit(small[0], scheme=scheme)
    ink, paper = page.evaluate("""["color", "backgroundColor"].map(
        (key) => Number(getComputedStyle(document.body)[key].match(/\\d+/)[0]))""")
    assert (paper - ink if scheme == "light" else ink - paper) > 180


def test_a_hundred_thousand_spans_make_a_small_page(visit, tmp_path):
    path, x = tmp_path / "large.html", np.ones(8)
    with gpuferry.trace(path, max_spans=100_000) as trace:
        for _ in range(51_000):
            gpuferry.to_device(x)
    page = visit(path)
    assert f"{len(trace.spans)} spans" in page.inner_text(".note") and len(trace.spans) > 95_000
    assert path.stat().st_size < MIB and page.locator(".lane rect").count() < 4000
    page.locator(".lane .upload").nth(100).hover(force=True)
    assert "spans" in page.inner_text("#details")
