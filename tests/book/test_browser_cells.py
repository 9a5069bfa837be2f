"""The chapters' ordinary cells, run in the page. Starting Python is slow, so tests share a page."""

import json
import re
import shutil
from configparser import ConfigParser
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from queue import Queue
from subprocess import Popen
from threading import Thread

import nbformat
import pytest

from matmul_book.authoring.conventions import without_advice
from support import NOTEBOOKS, ROOT

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("site")

PATIENCE = 300_000  # ms
V2 = next(path for path in NOTEBOOKS if "_v2_" in path.name)
RING = "stages=5"  # in the first cell of V2's that draws a ring
# Notes all that Python sends for the page to show.
LISTENER = """window.outputs = [];
window.Worker = class extends Worker {
  constructor(...args) {
    super(...args);
    this.addEventListener("message", ({ data }) => data.output && outputs.push(data.output));
  }
}"""
RUN = """async (cell) => {
  const status = cell.querySelector("[role=status]");
  outputs.length = 0;
  cell.querySelector(".mb-primary").click();
  await new Promise((resolve) => {
    const look = () => status.dataset.state === "busy" || resolve();
    new MutationObserver(look).observe(status, { attributes: true });
    look();
  });
  const said = status.querySelector(".mb-verdict-line")?.textContent ?? null;
  const figures = status.querySelectorAll(".mb-picture > svg").length;
  return { outputs, state: status.dataset.state, said, figures };
}"""
_MASKS = ConfigParser(interpolation=None)
_MASKS.read(ROOT / "notebooks/sanitize.cfg", "utf-8")


@cache
def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def marked_cells(html, path):
    """Each code cell's class for the script, and its data."""
    text = (html / f"notebooks/{path.stem}.html").read_text("utf-8")
    kinds = re.findall(r'<div class="cell [^"]*\b(mb-cell|mb-exercise|mb-listing-only)\b', text)
    data = re.findall(r'class="mb-data">(.*?)</script>', text)
    return list(zip(kinds, data, strict=True))


def comparable(outputs):
    """As nbval compares them. IPython wraps a long value, and NumPy's usual integer is another."""
    text = ""
    for form, content in outputs:
        content = re.sub(r", dtype=int(32|64)|\s+", "", content) if form == "plain" else content
        text += content if form == "printed" else f"\n[{form}] {content}\n"
    for mask in map(_MASKS.__getitem__, _MASKS.sections()):
        text = re.sub(mask["regex"], mask["replace"], text)
    return re.sub(r"(?s)<script>.*?</script>", "", text)  # the page has its own copy of that


def stored(cell):
    for output in cell.outputs:
        data = output.get("data") or {"text/printed": output.text}
        yield next(
            (form, data[f"text/{form}"])
            for form in ("printed", "html", "markdown", "plain")
            if f"text/{form}" in data
        )


def assert_as_stored(cell, ran):
    assert ran["state"] == "done", f"{cell.source}\n{ran['said']}"
    assert ran["said"] in (None, "Ran, with no output."), cell.source
    shown = [item for output in ran["outputs"] for item in output.items()]
    assert ran["figures"] == sum(text.count('class="mb-picture"') for _, text in shown), cell.source
    if "timing" in cell.metadata.get("tags", ()):  # what is stored is from a card
        assert shown, cell.source
    else:
        ours, theirs = comparable(shown), comparable(stored(cell))
        for at in range(0, max(len(ours), len(theirs)), 200):  # a figure is too long to read whole
            assert ours[at : at + 200] == theirs[at : at + 200], cell.source


def bare_page(html, paths):
    """Each chapter's cells in an article of their own, with no prose and no stored outputs."""
    cell = '<div class="{}"><div class="cell_input"></div><script type="application/json" '
    cell += 'class="mb-data">{}</script></div>'
    articles = "".join(
        f'<article class="bd-article" id="{path.stem}" hidden>'
        f"{''.join(cell.format(*x) for x in marked_cells(html, path))}</article>"
        for path in paths
    )
    head = '<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">'
    return f'{head}{articles}<script src="_static/browser/page.js"></script>'


@pytest.fixture(scope="module")
def all_chapters(strict_page, site, html):
    with strict_page() as page:
        body = bare_page(html, NOTEBOOKS)
        page.route("**/all.html", lambda x: x.fulfill(body=body, content_type="text/html"))
        page.add_init_script(LISTENER)
        page.goto(f"{site}all.html")
        yield page


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_cell_gives_its_stored_output(all_chapters, html, path):
    elements = all_chapters.locator(f"[id='{path.stem}'] > div").all()[: len(code_cells(path))]
    failures = []
    for cell, element in zip(code_cells(path), elements, strict=True):
        if element.get_attribute("class") == "mb-cell":
            try:
                assert_as_stored(cell, element.evaluate(RUN))
            except AssertionError as error:
                failures.append(str(error)[:900])
    assert not failures, "\n\n".join(failures)


def test_four_cells_in_five_run_and_the_rest_say_why(html):
    running = total = 0
    for path in NOTEBOOKS:
        for cell, (kind, data) in zip(code_cells(path), marked_cells(html, path), strict=True):
            data, tags = json.loads(data), cell.metadata.get("tags", ())
            assert data["start"] == without_advice(cell.source)
            assert (kind == "mb-exercise") == ("exercise" in tags)
            assert kind != "mb-listing-only" or "Run it in Jupyter" in data["obstacle"]
            if re.search("_v[1-4]_", path.name):
                assert bool(data["obstacle"]) == ("compiler" in tags), cell.source
            running, total = running + (not data["obstacle"]), total + 1
    assert running >= 0.8 * total


@pytest.fixture(scope="module")
def v2(strict_page, site):
    with strict_page() as page:
        page.add_init_script(LISTENER)
        page.goto(f"{site}notebooks/{V2.stem}.html")
        yield page


def place_of(words):
    """Of the first of V2's cells whose text has these words."""
    return next(i for i, cell in enumerate(code_cells(V2)) if words in cell.source)


def find(page, words):
    """That cell, in the notebook and on the page."""
    return code_cells(V2)[place_of(words)], page.locator("div.cell").nth(place_of(words))


def run(element, text):
    element.get_by_role("textbox").fill(text)
    element.get_by_role("textbox").press("Shift+Enter")
    status = element.get_by_role("status")
    expect(status).not_to_have_attribute("data-state", "busy", timeout=PATIENCE)
    return status


def reset(*elements):
    for element in elements:
        element.get_by_role("button", name="Reset").click()


def test_a_cell_is_quiet_until_it_is_touched(v2):
    _, element = find(v2, RING)
    assert element.get_by_role("button").all_inner_texts() == ["Run"]
    expect(element.get_by_role("status").get_by_role("img")).to_be_visible()
    assert not v2.workers


@pytest.mark.parametrize("words", ["ring_explorer", "show.source", "show.diff", "show.error"])
def test_a_cell_runs_after_those_that_it_needs(v2, words):
    cell, element = find(v2, words)
    assert_as_stored(cell, element.evaluate(RUN))
    reset(element)


def test_an_edit_reaches_the_cells_below_until_it_is_reset(v2):
    (cell, ring), (_, explorer) = find(v2, RING), find(v2, "ring_explorer")
    books = ring.text_content()
    picture = run(ring, cell.source.replace(RING, "stages=3")).get_by_role("img")
    expect(picture).to_have_attribute("aria-label", re.compile("A ring of 3"))
    status = run(explorer, "figures.ring_explorer(trace)  # mine")
    expect(status.get_by_role("img")).to_have_attribute("aria-label", re.compile("A ring of 3"))
    status.get_by_role("slider").press("ArrowRight")
    expect(status).to_contain_text("The producer acquires stage 0")
    status = run(ring, "trace = 1 / 0")
    expect(status).to_contain_text("ZeroDivisionError: division by zero\n  cell:1")
    expect(ring.locator(".mb-marked")).to_have_text("trace = 1 / 0")
    expect(run(explorer, "trace")).to_contain_text(re.compile("NameError.*above.*Zero", re.S))
    reset(ring, explorer)
    assert ring.get_by_role("status").text_content() in books
    expect(picture).to_have_attribute("aria-label", re.compile("A ring of 5"))
    expect(ring.get_by_role("textbox")).to_contain_text(RING)
    expect(ring.get_by_role("button", name="Run")).to_be_visible()


def test_an_output_brings_no_script_into_the_page(v2):
    _, element = find(v2, RING)
    trap = "<image href='data:,' onerror='window.hit = 1'/><script>window.hit = 1</script>"
    text = f"""
from dataclasses import replace
trap = {trap!r}
print(trap)
class Mine:
    def _repr_html_(self): return "<b>bold</b>" + trap
figure = figures.bank_explorer()
for layout in figure.canvas.layouts:
    layout.svg = lambda _, old=layout.svg(True): old.replace("<g>", trap + "<g>", 1)
shapes = [x + trap for x in figure.live["shapes"]]
display(trap, Mine(), replace(figure, live=figure.live | {{"shapes": shapes}}))"""
    status = run(element, text)
    assert status.locator("pre").all_text_contents() == [f"{trap}\n", repr(trap)]
    expect(status.locator("b")).to_have_text("bold")
    expect(status.locator("svg image").first).to_be_attached()
    assert not status.locator("[onerror], script:not([type='application/json'])").count()
    assert not v2.evaluate("window.hit")
    reset(element)


def test_an_edit_survives_a_reload_and_is_not_given_the_books_output(v2):
    _, element = find(v2, RING)
    element.get_by_role("textbox").fill("mine")
    v2.reload()
    expect(element.get_by_role("textbox")).to_have_text("mine")
    expect(element.get_by_role("status")).to_contain_text("This output is for the book's text")
    reset(element)


@pytest.mark.slow
def test_a_few_cells_run_in_firefox(html, tmp_path):
    """Playwright drives only its own build of Firefox, so this page runs itself and reports."""
    if not (firefox := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on the PATH")
    chosen = [place_of(x) for x in ("ring_explorer", "show.source", "show.error")]
    script = f"""{LISTENER};
    (async () => {{
      const cells = document.querySelectorAll("article > div"), runs = [];
      for (const i of {chosen}) runs.push(structuredClone(await ({RUN})(cells[i])));
      return runs;
    }})().catch(String).then((x) => fetch("/", {{ method: "POST", body: JSON.stringify(x) }}));"""
    body, reports = f"{bare_page(html, [V2])}<script>{script}</script>".encode(), Queue()

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if self.path != "/":
                return super().send_head()
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            return BytesIO(body)

        def do_POST(self):
            if self.path == "/":
                reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=html)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        # As its proxy, the server also refuses whatever Firefox would ask of other hosts.
        proxy = {"type": 1, "http": "127.0.0.1", "ssl": "127.0.0.1", "failover_direct": False}
        proxy |= {"allow_bypass": False} | dict.fromkeys(
            ("http_port", "ssl_port"), server.server_port
        )
        lines = (f'user_pref("network.proxy.{k}", {json.dumps(v)});' for k, v in proxy.items())
        (tmp_path / "user.js").write_text("\n".join(lines))
        address = f"http://127.0.0.1:{server.server_port}/"
        with Popen(
            [firefox, "--headless", "--no-remote", "--profile", tmp_path, address]
        ) as process:
            try:
                runs = reports.get(timeout=PATIENCE / 1000)
            finally:
                process.terminate()
                server.shutdown()
    assert isinstance(runs, list), runs
    if "stack switching" in (runs[0]["said"] or ""):
        pytest.skip("this Firefox has no JSPI, which came in version 153")
    for place, ran in zip(chosen, runs, strict=True):
        assert_as_stored(code_cells(V2)[place], ran)
