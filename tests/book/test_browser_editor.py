"""An exercise's editor and the reader's saved answers, in Chromium. No Python is started."""

import base64
import json
import re
import zlib
from functools import cache

import pytest
from bs4 import BeautifulSoup

from support import NOTEBOOKS

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("site")

CHAPTER = f"notebooks/{NOTEBOOKS[0].stem}.html"
ID = "start_here/operations"
KEY = f"matmul-book:answer:{ID}"
BLOCKED = """void Object.defineProperty(window, 'localStorage', {
  get() { throw new DOMException('', 'SecurityError') } })"""


def refusal(error, when="true"):
    """A script that makes storage refuse a `key`."""
    return f"""{{ const set = Storage.prototype.setItem;
      Storage.prototype.setItem = function (key, value) {{
        if ({when}) throw new DOMException('', '{error}');
        set.call(this, key, value);
      }}; null }}"""


def answer(text, solved=False, others=()):
    return {"text": text, "solved": solved, "others": list(others)}


def file_of(answers, format=1):
    return json.dumps({"book": "matmul-book", "format": format, "answers": answers})


def exercise_on(page):
    return page.locator(".mb-exercise", has=page.get_by_label("count the operations"))


def editor(page):
    return exercise_on(page).get_by_role("textbox")


def lines(page):
    return editor(page).locator(".cm-line").all_text_contents()


def others(page):
    return exercise_on(page).locator(".mb-others pre")


def storage(page):
    return page.evaluate(
        "Object.fromEntries(Object.entries(localStorage).filter(([key]) => key.includes('answer')))"
    )


def store(page, value):
    page.evaluate("([key, value]) => localStorage.setItem(key, value)", [KEY, value])
    page.reload()


def import_file(page, text):
    page.locator(".mb-message").evaluate("message => message.replaceChildren()")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Import answers").click()
    chooser.value.set_files({"name": "a.json", "mimeType": "text/plain", "buffer": text.encode()})
    expect(page.locator(".mb-message")).not_to_be_empty()
    return page.locator(".mb-message").inner_text()


@cache
def bare(path, selector, words=""):
    """One thing of a page and its script, with no theme and no figures, which are slow to load."""
    whole = BeautifulSoup(path.read_text("utf-8"), "html.parser")
    thing = next(x for x in whole.select(selector) if words in str(x))
    script = whole.select_one("script[src*='browser/page.js']")
    head = f'<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">{script}'
    return f'{head}<article class="bd-article">{thing}</article>'


@pytest.fixture
def chapter(page, site, html):
    bare_chapter = bare(html / CHAPTER, ".mb-exercise", ID)
    page.context.route(
        site + CHAPTER, lambda route: route.fulfill(body=bare_chapter, content_type="text/html")
    )
    page.goto(site + CHAPTER)
    return page


def test_the_keyboard_indents_and_can_always_leave(page, site):
    (chapter := page).goto(site + CHAPTER)  # the whole page, whose theme listens for keys too
    run = exercise_on(chapter).get_by_role("button", name="Run")
    editor(chapter).fill("")
    chapter.keyboard.type("if x:\npass")
    assert lines(chapter) == ["if x:", "    pass"]
    assert editor(chapter).locator(".mb-keyword").all_text_contents() == ["if", "pass"]
    chapter.keyboard.press("Tab")
    chapter.keyboard.press("Escape")
    chapter.keyboard.press("Tab")
    expect(run).to_be_focused()
    chapter.keyboard.press("Shift+Tab")
    expect(editor(chapter)).to_be_focused()
    chapter.keyboard.press("Tab")  # only passing through
    expect(run).to_be_focused()
    assert lines(chapter) == ["if x:", "        pass"]


def test_an_answer_survives_a_reload_and_a_reset(chapter):
    start = lines(chapter)
    editor(chapter).fill("mine = '×'")
    chapter.reload()
    assert lines(chapter) == ["mine = '×'"]
    exercise_on(chapter).get_by_role("button", name="Reset").click()
    chapter.reload()
    assert lines(chapter) == start
    exercise_on(chapter).get_by_text("Your other versions (1)").click()
    exercise_on(chapter).get_by_role("button", name="Use this").click()
    assert lines(chapter) == ["mine = '×'"]
    expect(others(chapter)).to_have_count(0)


def press(page, name):
    page.locator(".mb-others").evaluate_all("all => all.forEach(x => x.open = true)")
    page.get_by_role("button", name=name, exact=True).first.click()


def exported(page):
    with page.expect_download() as download:
        press(page, "Export answers")
    return json.loads(download.value.path().read_text())["answers"]


def test_a_delete_can_be_undone_even_after_a_reload(chapter):
    store(chapter, '{"format":1,"text":"mine","solved":true,"others":["first","second"]}')
    press(chapter, "Delete")
    expect(chapter.get_by_role("button", name="Undo")).to_be_focused()
    press(chapter, "Delete")
    chapter.reload()
    expect(others(chapter)).to_have_count(0)
    press(chapter, "Undo")
    press(chapter, "Undo")
    expect(chapter.get_by_role("button", name="Undo")).to_have_count(0)
    assert exported(chapter) == {ID: answer("mine", True, ["second", "first"])}


def test_a_delete_that_could_not_be_undone_is_refused(chapter):
    store(chapter, json.dumps({"format": 1} | answer("mine", others=["first"])))
    chapter.evaluate(refusal("QuotaExceededError", "key.includes('deleted')"))
    press(chapter, "Delete")
    expect(chapter.get_by_role("alert")).to_contain_text("not deleted")
    expect(others(chapter)).to_have_text(["first"])


def test_typing_past_another_version_keeps_it(chapter):
    store(chapter, json.dumps({"format": 1} | answer("x = ", others=["x = 6"])))
    editor(chapter).press("End")
    chapter.keyboard.type("60")
    expect(others(chapter)).to_have_text(["x = 6"])


@pytest.mark.parametrize(
    "script", [refusal("QuotaExceededError"), BLOCKED], ids=["full", "blocked"]
)
def test_what_cannot_be_saved_survives_a_reset_and_is_exported(chapter, script):
    chapter.evaluate(script)
    editor(chapter).fill("first")
    press(chapter, "Reset")
    editor(chapter).fill("second")
    expect(chapter.get_by_role("alert")).to_contain_text("not being saved")
    assert exported(chapter) == {ID: answer("second", others=["first"])}
    with chapter.expect_event("dialog") as dialog:
        chapter.close(run_before_unload=True)
    assert dialog.value.type == "beforeunload"
    dialog.value.accept()


def test_once_there_is_room_both_tabs_texts_are_saved(chapter):
    chapter.evaluate(refusal("QuotaExceededError", "!window.room"))
    editor(chapter).fill("unsaved")
    second = chapter.context.new_page()
    second.goto(chapter.url)
    editor(second).fill("theirs")
    expect(others(chapter)).to_have_text(["theirs"])
    chapter.evaluate("window.room = true")
    editor(chapter).fill("saved")
    expect(chapter.get_by_role("alert")).to_have_text("")
    assert json.loads(storage(chapter)[KEY]) == {"format": 1} | answer("saved", others=["theirs"])


def test_the_playground_keeps_unsaved_text_when_the_version_changes(page, playground):
    page.evaluate(refusal("QuotaExceededError"))
    page.locator(".mb-playground").get_by_role("textbox").fill("mine")
    for version in "v1", "v2":
        page.get_by_label("Version", exact=True).select_option(version)
    expect(page.locator(".mb-playground").get_by_role("textbox")).to_have_text("mine")


@pytest.fixture
def playground(page, site, html):
    body = bare(html / "book/playground.html", ".mb-playground")
    page.route("**/playground.html*", lambda x: x.fulfill(body=body, content_type="text/html"))
    page.goto(f"{site}book/playground.html")
    return page.locator(".mb-playground")


def state_of(playground):
    """The texts of its editors, and its number of stages."""
    texts = playground.locator(".cm-content").all_text_contents()
    return texts, playground.get_by_label("stages").input_value()


def change(playground, text, stages):
    playground.get_by_label("The kernel's source").fill(text)
    playground.get_by_label("stages").fill(stages)
    playground.get_by_label("Part", exact=True).select_option("store_staged")
    playground.get_by_role("button", name="Open the part").click()
    playground.get_by_label("The source of store_staged").fill(f"part {text}")
    return [text, f"part {text}"], stages


def test_settings_and_parts_survive_a_reload_and_obey_reset(page, playground):
    mine = change(playground, "mine", "2")
    page.reload()
    assert state_of(playground) == mine
    press(page, "Reset")
    for _ in "now", "after a reload":
        (text,), stages = state_of(playground)
        assert (text[:5], stages) == ('"""V2', "4")
        page.reload()
    assert exported(page)["playground/v2/store_staged"] == answer(None, others=["part mine"])


def test_a_link_carries_everything_runs_nothing_and_overwrites_nothing(page, playground):
    theirs = change(playground, "<img src=x onerror=alert(1)>×", "3")
    press(page, "Share a link")
    link = playground.get_by_label("The link").input_value()
    mine = change(playground, "mine", "2")
    before, asked = page.evaluate("({...localStorage})"), []
    page.context.on("request", lambda request: asked.append(request.url))
    page.goto("about:blank")
    page.goto(link, wait_until="networkidle")
    expect(playground.get_by_role("note")).to_contain_text("came in a link")
    assert state_of(playground) == theirs
    assert page.evaluate("({...localStorage})") == before
    assert not playground.locator("img").count()
    assert not [url for url in asked if "worker" in url]
    changed = change(playground, "changed", "5")
    page.reload()
    expect(playground.get_by_role("note")).to_be_visible()
    assert state_of(playground) == changed
    playground.get_by_label("Version", exact=True).select_option("v2")
    assert state_of(playground) == mine


def test_a_bad_link_is_refused_with_its_cause(page, playground):
    def code(**fields):
        shared = {"format": 1, "version": "v1", "text": "", "parts": {}, "settings": {}} | fields
        return base64.urlsafe_b64encode(zlib.compress(json.dumps(shared).encode())).decode()

    for bad, cause in [
        (code()[:-9], "cut short"),
        (code(text="x" * 10**6), "too long"),
        (code(format=2), "newer edition"),
        (code(text=["x"]), "it is damaged."),
        (code(parts={"<b>": ""}), "no part called <b>"),
    ]:
        page.evaluate("code => location.hash = `text=${code}`", bad)
        expect(playground.get_by_role("note")).to_contain_text(cause)
        expect(playground.get_by_label("Version", exact=True)).to_have_value("v2")


@pytest.mark.parametrize("promised", [True, False])
def test_the_browser_is_asked_to_keep_answers_or_else_an_export_is_offered(chapter, promised):
    script = "x => void (navigator.storage.persist = async () => (window.asked = true) && x)"
    chapter.evaluate(script, promised)
    editor(chapter).fill("mine")
    assert chapter.evaluate("window.asked")
    offer = chapter.get_by_role("button", name="Export now")
    expect(offer).to_be_visible(visible=not promised)
    if not promised:
        with chapter.expect_download() as download:
            offer.click()
        assert json.loads(download.value.path().read_text())["answers"] == {ID: answer("mine")}
        expect(offer).to_be_hidden()


def test_a_second_tab_overwrites_nothing(chapter):
    second = chapter.context.new_page()
    second.goto(chapter.url)
    editor(chapter).fill("first")
    expect(others(second)).to_have_text(["first"])
    editor(second).fill("second")
    expect(others(chapter).first).to_have_text("second")
    chapter.reload()
    assert lines(chapter) == ["second"]
    expect(others(chapter)).to_have_text(["first"])


def test_what_a_newer_edition_saved_is_left_alone(chapter):
    store(chapter, newer := json.dumps({"format": 2, "cells": ["mine"]}))
    editor(chapter).fill("other")
    expect(exercise_on(chapter).get_by_role("alert")).to_contain_text("newer edition")
    file = file_of({"elsewhere": answer("x"), ID: answer("y")})
    assert "Nothing was imported" in import_file(chapter, file)
    assert storage(chapter) == {KEY: newer}


def test_a_damaged_answer_is_kept_as_text(chapter):
    store(chapter, damaged := '{"format": 1, "text": "mi')
    editor(chapter).fill("other")
    chapter.reload()
    assert lines(chapter) == ["other"]
    expect(others(chapter)).to_have_text([damaged])


def test_full_storage_is_reported(chapter):
    editor(chapter).fill("mine")
    before = storage(chapter)
    file = file_of({"small": answer("x"), "large": answer("x" * 6_000_000)})
    assert "storage for this site is full" in import_file(chapter, file)
    assert storage(chapter) == before


def test_an_export_opens_whole_elsewhere(chapter, site):
    answers = {ID: answer("mine", True, ["<b>old</b>"]), "gone/<i>x</i>": answer("<b>stray</b>")}
    assert import_file(chapter, file_of(answers)) == "Imported 2 answers."
    assert lines(chapter) == ["mine"]
    expect(exercise_on(chapter).get_by_text("Solved")).to_be_visible()
    chapter.goto(f"{site}book/progress.html")
    progress = chapter.locator(".mb-all-progress")
    expect(progress).to_contain_text("You have solved 1 of")
    expect(progress.locator("pre")).to_have_text("<b>stray</b>")
    with chapter.expect_download() as download:
        chapter.get_by_role("button", name="Export answers").click()
    assert json.loads(download.value.path().read_text()) == json.loads(file_of(answers))


OLD, NEW = "beyond_hopper/apple-owner", "the_portable_ladder/apple-owner"


def keep(page, answers, format=1):
    for id, saved in answers.items():
        entry = [f"matmul-book:answer:{id}", json.dumps({"format": format} | saved)]
        page.evaluate("([key, value]) => localStorage.setItem(key, value)", entry)


def kept(page):
    found = {key.rpartition(":")[2]: json.loads(value) for key, value in storage(page).items()}
    return {id: answer(x["text"], x["solved"], x["others"]) for id, x in found.items()}


def test_an_answer_follows_its_exercise_and_replaces_nothing(chapter):
    cut = {"attention/online-step": answer("cut", True)}
    keep(chapter, {OLD: answer("first", True, ["older"])} | cut)
    chapter.reload()
    assert kept(chapter) == {NEW: answer("first", True, ["older"])} | cut
    keep(chapter, {OLD: answer("from an old tab")})
    chapter.reload()
    assert "differ (1)" in import_file(chapter, file_of({OLD: answer("from a file")}))
    others = ["older", "from an old tab", "from a file"]
    assert kept(chapter) == {NEW: answer("first", True, others)} | cut


@pytest.mark.parametrize("obstacle", ["full storage", "a newer source", "a newer target"])
def test_an_answer_that_cannot_follow_stays(chapter, obstacle):
    keep(chapter, {OLD: answer("mine")}, format=2 if obstacle == "a newer source" else 1)
    keep(chapter, {NEW: answer("later")}, format=2 if obstacle == "a newer target" else 1)
    before = storage(chapter)
    if obstacle == "full storage":
        chapter.add_init_script(refusal("QuotaExceededError"))
    chapter.reload()
    expect(editor(chapter)).to_be_visible()
    assert storage(chapter) == before


def test_an_import_never_replaces_an_answer(chapter):
    editor(chapter).fill("mine")
    before = storage(chapter)
    for text, cause in [
        ("{", "not a file of answers"),
        ("null", "not a file of answers"),
        (file_of({ID: answer("theirs")}, format=2), "newer edition"),
        (file_of([]), "damaged"),
        (file_of({ID: answer("theirs"), "bad": answer(3)}), "“bad” is damaged"),
    ]:
        assert cause in import_file(chapter, text)
        assert storage(chapter) == before
    message = import_file(chapter, file_of({ID: answer("theirs"), "new": answer("x")}))
    assert re.search(rf"differ \(1\).*: [^;]*count the operations \({ID}\)\.$", message)
    assert lines(chapter) == ["mine"]
    expect(others(chapter)).to_have_text(["theirs"])


@pytest.mark.parametrize(
    ("script", "role", "words"),
    [
        ("delete WebAssembly.Suspending", "status", "stack switching"),
        (BLOCKED, "alert", "does not let the site store anything"),
    ],
)
def test_a_browser_that_lacks_something_says_so(chapter, script, role, words):
    chapter.add_init_script(script)
    chapter.reload()
    editor(chapter).fill("mine")
    expect(exercise_on(chapter).get_by_role(role)).to_contain_text(words)


def test_a_page_opened_as_a_file_says_how_to_serve_it(browser, html):
    with browser.new_page() as page:
        page.goto((html / CHAPTER).as_uri())
        exercise_on(page).get_by_role("button", name="Run").click()
        expect(exercise_on(page).get_by_role("status")).to_contain_text("make serve")


def test_with_no_scripts_an_exercise_is_a_listing(browser, site):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(site + CHAPTER)
        assert "exercises.check" in page.locator(".mb-exercise").first.inner_text()
        assert page.locator(".mb-exercise").get_by_role("button").count() == 0
