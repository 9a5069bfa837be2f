"""The site in use: nothing gives an answer away, and it can be searched, printed and held."""

import re
from urllib.parse import quote

import pytest
from bs4 import BeautifulSoup

from support import NOTEBOOKS, exercises_in, solution_in

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("site")

(V2,) = (path for path in NOTEBOOKS if path.stem.endswith("v2_pipelining"))
CHAPTER = f"notebooks/{V2.stem}.html"
PHONE = {"width": 390, "height": 700}


@pytest.mark.slow
def test_no_link_leads_into_a_fold_and_each_hint_comes_before_its_verdict(html):
    for path in NOTEBOOKS:
        text = (html / f"notebooks/{path.stem}.html").read_text("utf-8")
        soup = BeautifulSoup(re.sub(r"(?s)<figure.*?</figure>", "", text), "html.parser")
        assert soup.select(".mb-fold [id]") == []
        order = [
            x.summary.get_text() if "mb-fold" in x["class"] else "exercise"
            for x in soup.select(".mb-fold, .mb-exercise")
        ]
        assert order == ["Hint", "exercise", "Solution"] * len(exercises_in(path)), path.name


def test_the_browsers_search_unfolds_no_solution(page, site):
    """A link to some text finds it as Ctrl+F does."""
    last = solution_in(exercises_in(V2)[-1][2]).splitlines()[-1]
    page.goto(f"{site}{CHAPTER}#:~:text={quote('exercises.check')}&text={quote(last[:30])}")
    page.wait_for_timeout(500)
    assert page.locator(".mb-fold details[open]").count() == 0
    folded = page.locator(".mb-fold details > :not(summary)")
    assert set(folded.evaluate_all("all => all.map(x => getComputedStyle(x).display)")) == {"none"}
    page.get_by_text("Solution", exact=True).last.click()
    expect(page.locator(".mb-fold pre").last).to_be_visible()


def search(page, site, query):
    page.goto(f"{site}search.html?q={quote(query)}")
    expect(page.locator(".search-summary")).not_to_be_empty(timeout=20000)
    page.wait_for_load_state("networkidle")
    return page.locator("ul.search li")


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("writing a part", "#writing-a-part"),
        ("mb.gemm", "api.html#matmul_book.gemm"),
        ("parts.tma_load", "parts.html#matmul_book.parts.tma_load"),
        ("timeit", "api.html#matmul_book.timeit"),
    ],
)
def test_search_puts_first_what_is_called_so(page, site, query, first):
    assert search(page, site, query).first.locator("a").get_attribute("href").endswith(first)


@pytest.mark.slow
def test_search_quotes_prose_and_knows_no_solution(page, site, html):
    snippets = search(page, site, "mbarrier").locator(".context").all_inner_texts()
    assert len(snippets) > 5
    assert [x for x in snippets if re.search(r"\bimport \w", x)] == []
    soup = BeautifulSoup((html / CHAPTER).read_text("utf-8"), "html.parser")
    folded = " ".join(x.extract().get_text() for x in soup.select(".mb-fold"))
    rest = soup.get_text().lower()
    word = max(
        (x for x in re.findall(r"[A-Za-z]{6,}", folded) if x.lower()[:-3] not in rest), key=len
    )
    assert search(page, site, word).locator(f"a[href*='{V2.stem}']").count() == 0


AS_PRINTED = """() => addEventListener("beforeprint", () => window.printed = {
  colours: [...document.querySelectorAll("article :is(p, pre, pre span, .cm-line span)")]
    .map((x) => getComputedStyle(x).color),
  folded: document.querySelectorAll("details.hide:not([open])").length,
  unfolded: document.querySelectorAll(".mb-fold details[open]").length,
  ring: document.querySelector(".mb-live svg[aria-label*=ring]").getAttribute("aria-label"),
})"""


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.slow
def test_a_chapter_prints_whole_and_in_dark_ink(page, site, theme):
    page.goto(f"{site}{CHAPTER}")
    page.evaluate(f"document.documentElement.dataset.theme = '{theme}'")
    page.evaluate(AS_PRINTED)
    page.pdf(page_ranges="1")
    printed = page.evaluate("printed")
    palest = max(sum(map(float, re.findall(r"[\d.]+", x)[:3])) for x in set(printed["colours"]))
    assert palest < 3 * 150
    assert (printed["folded"], printed["unfolded"]) == (0, 0)
    assert "in use" in printed["ring"]
    assert page.evaluate("document.documentElement.dataset.theme") == theme
    assert page.locator("details.hide").count() > page.locator("details.hide[open]").count() == 0
    assert "starts empty" in page.locator(".mb-live figcaption").first.inner_text()
    page.emulate_media(media="print")
    expect(output := page.locator("details.hide .cell_output").first).to_be_visible()
    assert output.evaluate("x => getComputedStyle(x).animationName") == "none"


# The words of Next and Previous that lie on two lines.
BROKEN_WORDS = """[...document.querySelectorAll(".prev-next-title")].flatMap(({ lastChild }) =>
  [...lastChild.data.matchAll(/\\w+/g)].filter((word) => {
    const range = new Range();
    range.setStart(lastChild, word.index);
    range.setEnd(lastChild, word.index + word[0].length);
    return range.getClientRects().length > 1;
  }).map(String))"""


def test_on_a_phone_words_stay_whole_cards_name_their_cells_and_the_drawer_goes(page, site):
    page.set_viewport_size(PHONE)
    page.goto(f"{site}{CHAPTER}")
    assert page.evaluate(BROKEN_WORDS) == []
    table = page.locator("table.mb-cards").first
    expect(table.locator("thead")).to_be_hidden()
    labels = table.locator("tbody tr").first.locator(".mb-column:visible").all_text_contents()
    assert labels == [x.strip() for x in table.locator("th").all_text_contents()]
    page.locator(".secondary-toggle:visible").click()
    page.locator("dialog[open]").get_by_role("link", name="Exercises").click()
    expect(page.locator("dialog[open]")).to_have_count(0)
    expect(page.locator("#exercises > h2")).to_be_in_viewport()


@pytest.mark.slow
def test_the_current_page_is_in_sight_and_each_button_shows_its_focus(page, site):
    current = page.locator(".bd-sidebar-primary a.current")
    for name in "book/welcome", "book/reference/results", f"notebooks/{NOTEBOOKS[0].stem}":
        page.goto(f"{site}{name}.html")
        if "welcome" not in name:
            expect(current).to_be_in_viewport(ratio=0.9)
    page.keyboard.press("Tab")
    buttons = page.locator(":is(.bd-header-article, .bd-sidebar-primary) button:visible").all()
    assert len(buttons) >= 4
    for button in buttons:
        button.focus()
        expect(button).to_have_css("outline-style", "solid")
    page.set_viewport_size(PHONE)
    page.goto(f"{site}book/reference/results.html")
    page.locator(".primary-toggle:visible").click()
    expect(current).to_be_in_viewport(ratio=0.9)
