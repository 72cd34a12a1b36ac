"""The HTML report, rendered in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from report_cases import FAILURE_MESSAGE, ROW_NAMES, SPECIAL_NAMES

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LAPTOP_WIDTH, PHONE_WIDTH = 1280, 360

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*CHROMIUM_FLAGS, "--disable-sync"])


def open_page(browser, path, width):
    """Return the page with every `<details>` open, and its console messages, errors and external requests."""
    page, violations = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("console", lambda message: violations.append(message.text))
    page.on("pageerror", violations.append)
    local_prefixes = ("data:", path.as_uri())
    page.on("request", lambda request: request.url.startswith(local_prefixes) or violations.append(request.url))
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    return page, violations


@pytest.mark.parametrize("width", [LAPTOP_WIDTH, PHONE_WIDTH])
def test_html_report_is_self_contained_and_fits_the_viewport(browser, edge_case_report, tmp_path, width):
    path = shutil.copy(edge_case_report.directory / "report.html", tmp_path / "copy.html")
    page, violations = open_page(browser, path, width)
    script = "Promise.all([...document.images].map(image => image.decode().then(() => image.width)))"
    image_widths = page.evaluate(script)
    assert len(image_widths) > 20
    assert min(image_widths) >= 300
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".answer").bounding_box()["y"] < 300
    assert violations == []


@pytest.fixture(scope="module")
def wide_font_page(browser, edge_case_report):
    page, _ = open_page(browser, edge_case_report.directory / "report.html", LAPTOP_WIDTH)
    page.add_style_tag(content="body { font-family: 'DejaVu Sans', Verdana }")  # the widest common font
    return page


def test_html_tables_do_not_overflow_at_laptop_width(wide_font_page):
    script = "nodes => nodes.map(node => node.scrollWidth - node.clientWidth)"
    assert set(wide_font_page.locator(".scroll-container").evaluate_all(script)) == {0}


def test_html_report_escapes_names(wide_font_page):
    page = wide_font_page
    assert page.locator("table").first.locator("tbody th").all_inner_texts() == ROW_NAMES
    assert page.get_by_label("AP50 by class", exact=True).locator("thead th").all_inner_texts()[1:] == SPECIAL_NAMES
    assert FAILURE_MESSAGE in page.inner_text("body")
    assert page.locator("b, i, script").count() == 0


def test_html_index_links_to_a_report_that_labels_every_demo_table(browser, demo_report):
    page, violations = open_page(browser, demo_report.store / "reports" / "index.html", PHONE_WIDTH)
    assert "DEMO" in page.inner_text("li")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    assert violations == []
    page.click("li a")
    page.wait_for_url("**/report.html")
    assert page.title().startswith("DEMO")
    assert page.locator("figure:has(table) .badge").count() == page.locator("table").count() > 5
