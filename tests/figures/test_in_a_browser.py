"""A figure's HTML and script in Chromium, as a notebook's output and with the book's styles."""

import io
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from legibility import DARK, FIGURE_BACKGROUNDS, FIGURE_FAULTS, LIGHT
from matmul_book import figures
from matmul_book.layouts.warp_fragments import MMA_B
from support import ROOT

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
PHONE, DESK = {"width": 390, "height": 800}, {"width": 1000, "height": 800}

pytestmark = pytest.mark.xdist_group("figures")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-background-networking"]
        )


@pytest.fixture
def show(browser):
    """Opens a figure on a phone. A script's error fails the test."""
    errors, styles = [], (ROOT / "book/styles/book.css").read_text("utf-8")

    def open_page(figure, theme="light", **options):
        page = browser.new_page(viewport=PHONE, **options)
        page.on("pageerror", lambda error: errors.append(error))
        page.set_content(
            f'<!doctype html><html data-theme="{theme}"><style>{styles}</style>'
            f'<body style="margin:20px">{figure._repr_html_()}'
        )
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not errors


def test_an_explorer_keeps_its_setting_as_its_room_and_theme_change(show):
    page = show(figures.bank_explorer(), "dark")
    picture, caption = page.locator("svg"), page.locator("figcaption")
    page.get_by_role("slider", name="chunk").press("End")
    for window, width in (PHONE, "350"), (DESK, "720"), (PHONE, "350"):
        page.set_viewport_size(window)
        playwright.expect(picture).to_have_attribute("width", width)
        assert page.evaluate(FIGURE_FAULTS) == []
        assert page.locator("rect[data-pick='7'][fill='#8a8f98']").count() == 8
    assert "chunk 7" in caption.inner_text()
    assert "chunk 7" in picture.get_attribute("aria-label")
    assert page.evaluate(FIGURE_BACKGROUNDS) == [DARK]
    page.emulate_media(media="print")
    assert page.evaluate(FIGURE_BACKGROUNDS) == [LIGHT]
    page.emulate_media(media="screen", color_scheme="dark")
    page.evaluate("document.documentElement.dataset.theme = 'light'")
    assert page.evaluate(FIGURE_BACKGROUNDS) == [LIGHT]


def test_an_explorer_answers_buttons_keys_and_a_finger(show):
    page = show(figures.bank_explorer(), has_touch=True)
    slider = page.get_by_role("slider", name="chunk")
    back, on = (page.get_by_role("button", name=f"{verb} chunk") for verb in ("Previous", "Next"))
    assert (back.is_disabled(), on.is_disabled()) == (True, False)
    on.tap()
    on.press("Enter")
    back.tap()
    assert "chunk 1 of" in page.locator("figcaption").inner_text()

    # JupyterLab skips its shortcuts under this attribute, and handles the keys that bubble up.
    assert page.locator("[data-lm-suppress-shortcuts] input").count() == 2
    page.evaluate("document.addEventListener('keydown', (event) => event.preventDefault())")
    slider.press("ArrowRight")
    assert slider.input_value() == "2"

    touch = page.context.new_cdp_session(page)
    for kind, chunk in ("touchStart", 4), ("touchMove", 6):
        place = page.locator(f"rect[data-pick='{chunk}']").first.bounding_box()
        point = {"x": place["x"] + 10, "y": place["y"] + 10}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        playwright.expect(slider).to_have_value(str(chunk))


def test_with_no_script_the_image_is_narrow_and_dark_too(show):
    page = show(figures.banks(), "dark", java_script_enabled=False)
    shot = Image.open(io.BytesIO(page.locator("img").screenshot())).convert("RGB")
    assert shot.width == 350
    assert shot.height >= figures.banks().canvas.narrow_layout.height
    assert f"rgb{shot.getpixel((12, 4))}" == DARK


def test_a_readers_text_stays_text_in_every_frame(show):
    name = "<img/src='x'>\"&amp;"
    page = show(figures.fragment_explorer(replace(MMA_B, name=name)))
    page.get_by_role("button", name="Next lane").click()
    assert name in page.locator("svg").text_content()
    assert name in page.locator("figcaption").inner_text()
    assert page.locator("img").count() == 0


def test_a_clicked_cell_stays_picked_until_it_is_clicked_again(show):
    page = show(figures.bank_explorer())
    slider = page.get_by_role("slider", name="chunk")
    for action, chunk, picked in [
        ("hover", 2, 2),
        ("click", 3, 3),
        ("hover", 5, 3),
        ("click", 6, 6),
        ("click", 6, 6),
        ("hover", 1, 1),
    ]:
        getattr(page.locator(f"rect[data-pick='{chunk}']").first, action)()
        assert slider.input_value() == str(picked)
