"""The built book, in a real browser."""

import json
from urllib.parse import unquote, urldefrag, urljoin

import pytest

from legibility import CUT_OFF, DARK, FIGURE_BACKGROUNDS, FIGURE_FAULTS
from site_stamp import is_current
from support import ROOT, build_site, copy_of_the_book

playwright = pytest.importorskip("playwright.sync_api")
PAGES = [
    line.split("file: ")[1]
    for line in (ROOT / "_toc.yml").read_text().splitlines()
    if "file: " in line
]
PAGES.insert(0, "book/welcome")

pytestmark = pytest.mark.xdist_group("site")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_links_soundly_and_fits_a_phone(page, site, html, name):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{site}{name}.html")
    page.evaluate("document.querySelectorAll('article details').forEach(x => x.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("article img:not([alt]), article img[alt='']").count() == 0
    assert page.locator(".mb-figure").count() == page.locator(".mb-figure figcaption").count()
    assert page.evaluate(FIGURE_FAULTS) == []
    page.evaluate("document.documentElement.dataset.theme = 'dark'")
    assert set(page.evaluate(FIGURE_BACKGROUNDS)) <= {DARK}
    assert page.evaluate(CUT_OFF) == []
    # Only a table can fit a phone and not a wider page, and the widest are in the reference.
    for width, media in [(1280, "screen"), (718, "print")] if "reference" in name else []:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate(CUT_OFF) == [], (width, media)
    for link in set(
        page.eval_on_selector_all("a[href]", "all => all.map(a => a.getAttribute('href'))")
    ):
        url, fragment = urldefrag(urljoin(page.url, link))
        if url.startswith(site):
            target = html / unquote(url.removeprefix(site))
            assert target.is_file(), link
            assert not fragment or f'id="{fragment}"' in target.read_text(), link


def test_the_index_leads_to_the_measured_ladder(page, site):
    page.goto(site)
    page.wait_for_url("**/welcome.html")
    assert "V4 TMA epilogue" in page.locator(".mb-measured svg").get_attribute("aria-label")


def test_the_contents_open_on_a_phone(page, site):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{site}book/welcome.html")
    page.locator(".primary-toggle:visible").click()
    playwright.expect(page.get_by_role("link", name="Feeding them")).to_be_in_viewport()


def test_search_finds_mbarrier(page, site):
    page.goto(f"{site}search.html?q=mbarrier")
    playwright.expect(page.locator("#search-results")).to_contain_text(
        "Feeding them", timeout=20000
    )


@pytest.mark.parametrize(
    ("name", "slider", "key", "before", "after"),
    [
        ("05_fragments", "lane", "ArrowRight", "Lane 5 holds (1, 2)", "Lane 6 holds (1, 4)"),
        ("06_feeding_them", "swizzle", "End", "takes 8 turns", "takes 1 turn."),
        ("08_v2_pipelining", "moment", "ArrowRight", "starts empty", "acquires stage 0"),
        ("09_v3_rasterization", "group", "End", "4 + 4 = 8 tile rows", "8 + 2 = 10 tile rows"),
        ("09_v3_rasterization", "wave", "End", "4 + 4 = 8 tile rows", "4 + 8 = 12 tile rows"),
    ],
)
def test_a_live_figure_answers_the_keyboard_and_the_mouse(
    page, site, name, slider, key, before, after
):
    page.goto(f"{site}notebooks/{name}.html")
    figure = page.locator(".mb-live").first
    caption, picture = figure.locator("figcaption"), figure.locator("svg")
    control = figure.locator("label", has_text=slider).locator("input")
    drawn = picture.inner_html()
    assert before in caption.inner_text()
    control.press(key)
    assert after in caption.inner_text()
    assert picture.inner_html() != drawn
    control.click(position={"x": 2, "y": 5})
    assert after not in caption.inner_text()


def test_pointing_at_a_lane_lights_its_fragment(page, site):
    page.goto(f"{site}notebooks/05_fragments.html")
    page.locator(".mb-live rect[data-pick='22']").first.hover()
    assert "Lane 22 holds (5, 4)" in page.locator(".mb-live figcaption").first.inner_text()
    assert page.locator(".mb-live rect[data-pick='22'][fill='#1f2328']").count() == 8 + 4 + 4


def test_with_no_scripts_a_live_figure_is_a_still_picture(browser, site):
    page = browser.new_page(java_script_enabled=False)
    page.goto(f"{site}notebooks/05_fragments.html")
    assert page.locator(".mb-figure img").first.bounding_box()["height"] > 200
    page.close()


@pytest.mark.slow
def test_a_page_says_so_when_its_results_are_older_than_the_code(tmp_path):
    copy_of_the_book(tmp_path)
    path = tmp_path / "book/results/recorded.json"
    data = json.loads(path.read_text())
    data["fingerprints"]["v2"] = "something else"
    path.write_text(json.dumps(data))
    stale = build_site(tmp_path)
    warned = {name for name in PAGES if "older than the code: " in _banner(stale / f"{name}.html")}
    assert warned >= {"book/welcome", "book/reference/results", "notebooks/08_v2_pipelining"}
    assert not warned & {"notebooks/05_fragments", "notebooks/07_v1_tensor_cores"}
    assert "v2" in _banner(stale / "book/welcome.html")


def _banner(path):
    return path.read_text().partition('class="admonition warning"')[2][:400]


def test_a_site_is_used_again_only_with_the_sources_that_it_was_built_from(html, tmp_path):
    assert is_current(html, copy_of_the_book(tmp_path))
    (tmp_path / "book/progress.md").rename(tmp_path / "book/renamed.md")
    assert not is_current(html, tmp_path)
    (tmp_path / "book/renamed.md").rename(tmp_path / "book/progress.md")
    (tmp_path / "kernels/matmul_book/errors.py").write_text("")
    assert not is_current(html, tmp_path)
