"""The pages in Chromium, wide and narrow."""

import shutil
from pathlib import Path

import pytest

from autoresearch.cli.main import main

from . import test_model, test_whole_model
from .pages import MARKUP, RUN, SOFTMAX, eventful_run, make_night, search
from .scripted_judge import kernel

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH"),
    pytest.mark.usefixtures("scripted_search"),
]
script, gguf_model = test_whole_model.script, test_model.model
LONG = MARKUP + "unbroken" * 40
# Elements that show, and reach beyond the window.
OUTSIDE = """[...document.querySelectorAll('body *')].filter(each => {
    const box = each.getBoundingClientRect();
    return box.width && !each.closest('svg svg') && (box.left < 0 || box.right > innerWidth);
}).map(each => each.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def browser():
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=CHROMIUM) as launched,
    ):
        yield launched


@pytest.fixture
def tab(browser):
    with browser.new_context(offline=True) as context:
        yield context.new_page()


def address(folder=RUN):
    return (folder / "report.html").resolve().as_uri()


def a_run(request):
    eventful_run(note=LONG)


def several_shapes(request):
    search("task.rows=[1,8,64]")


def a_night(request):
    make_night(RUN, 1000)
    main(["report", f"run={RUN}"])


def a_model(request):
    request.getfixturevalue("script").name = LONG
    test_whole_model.model()


def a_gguf_file(request):
    request.getfixturevalue("gguf_model")("tokens=[1,8]")


def a_sweep(request):
    for name, speed in (("a.py", 0.8), ("<b>.py", 1.7)):
        Path(name).write_text(kernel(speed, gains=(1, 1.1, 1.2, 1.3, 0.9)))
    axes = ["start=a.py", "start=<b>.py", "task.cols=0,64", "seed=0,1,2", "budget.trials=2"]
    main(["-m", *SOFTMAX[:-1], *axes, f"run={RUN}"])
    main(["report", f"run={RUN}"])


@pytest.mark.parametrize("make", [a_run, several_shapes, a_night, a_model, a_gguf_file, a_sweep])
def test_a_page_loads_nothing_and_fits_any_window(make, request, tab):
    make(request)
    asked, complaints = [], []
    tab.on("request", lambda each: asked.append(each.url))
    tab.on("console", lambda each: complaints.append(each.text))
    tab.goto(address())
    assert (asked, complaints) == ([address()], [])
    assert tab.title().endswith(" · autoresearch")
    assert tab.locator("script, img").count() == 0
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    for width in (1400, 800, 340):
        tab.set_viewport_size({"width": width, "height": 700})
        playwright.expect(tab.locator("#verdict")).to_be_in_viewport(ratio=1)
        assert tab.evaluate(OUTSIDE) == []


def test_a_diff_opens_and_a_reload_shows_the_new_winner(tab):
    search()
    tab.goto(address())
    assert "2.000×" in tab.inner_text("#verdict")
    eventful_run(note=MARKUP)
    tab.reload()
    assert "3.000×" in tab.inner_text("#verdict")
    added = tab.locator("#lineage .added").first
    assert not added.is_visible()
    tab.get_by_text("Diff:").first.click()
    assert f"+# {MARKUP}" in added.inner_text()


def test_the_chart_puts_the_winner_between_the_baseline_and_the_ceiling(tab):
    search(source=kernel(1.1))
    tab.goto(address())
    boxes = [
        tab.locator(f"#progress {mark}").last.bounding_box()
        for mark in ("path.baseline", "circle.kept", "path.ceiling")
    ]
    baseline, winner, ceiling = (box["y"] + box["height"] / 2 for box in boxes)
    assert (baseline - winner) / (baseline - ceiling) == pytest.approx(0.1 / 0.25, abs=0.02)
