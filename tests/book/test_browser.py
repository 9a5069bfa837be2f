"""The simulator in Chromium. Starting Python is slow, so most tests share one page."""

import inspect
import re
import tomllib
from dataclasses import asdict
from pkgutil import iter_modules

import nbformat
import numpy as np
import pytest
from bs4 import BeautifulSoup

import matmul_book as mb
from matmul_book import parts, projects
from matmul_book.ladder.versions import ATTENTION_VERSIONS, VERSIONS
from support import NOTEBOOKS, ROOT, exercises_in, solution_in

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("site")

PATIENCE = 300_000  # ms
EXERCISES = {
    f"{path.stem}-{i}": (imports, start, solution_in(folded))
    for path in NOTEBOOKS
    for i, (imports, start, folded) in enumerate(exercises_in(path), 1)
}
LINE_OF_OURS = re.compile(r"(?<=\.py):\d+")
# What Jupyter says of each starting point. nbval keeps these true.
RECORDED = {
    f"{path.stem}-{i}": "".join(x.get("text") or x.data["text/plain"] for x in cell.outputs)
    for path in NOTEBOOKS
    for i, cell in enumerate(
        (x for x in nbformat.read(path, 4).cells if "exercise" in x.metadata.get("tags", ())), 1
    )
}


def run(panel, text=None):
    if text is not None:
        panel.get_by_role("textbox").fill(text)
    panel.get_by_role("button", name="Run").click()
    status = panel.get_by_role("status")
    expect(status).not_to_have_attribute("data-state", "busy", timeout=PATIENCE)
    expect(status.locator("details[open]")).to_have_count(0)
    return status.text_content().replace("Show the fix", "\nFix: ")


@pytest.fixture(scope="module")
def everything(strict_page, site, html):
    """The playground's page, with every chapter's exercises copied into it."""

    def parse(name):
        return BeautifulSoup((html / f"{name}.html").read_text("utf-8"), "html.parser")

    whole = parse("book/playground")
    for path in NOTEBOOKS:
        for i, exercise in enumerate(parse(f"notebooks/{path.stem}").select(".mb-exercise"), 1):
            exercise["id"] = f"{path.stem}-{i}"
            whole.article.append(exercise)
    with strict_page() as page:
        page.route(
            "**/playground.html", lambda x: x.fulfill(body=str(whole), content_type="text/html")
        )
        page.goto(f"{site}book/playground.html")
        yield page


@pytest.fixture
def exercise(everything):
    """The first chapter's first."""
    return everything.locator(".mb-exercise").first


# These demand a speed, and so estimate large launches in the page. V1's stands for them all.
SLOW = "08_v2_pipelining-5 09_v3_rasterization-5 10_v4_tma_epilogue-4 14_v5_persistent_blocks-4"
SLOW += " 15_v6_clusters-4 20_projects-1 20_projects-2"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW.split())) for x in EXERCISES]
)
def test_an_exercise_gets_jupyters_verdicts(everything, name):
    _, start, solution = EXERCISES[name]
    exercise = everything.locator(f"[id='{name}']")
    exercise.get_by_role("button", name="Reset").click()
    if obstacle := exercise.get_by_role("status").text_content():
        assert re.search("needs (bfloat16|NVIDIA's compiler).* in Jupyter", obstacle)
        assert run(exercise) == obstacle
        return
    verdict = run(exercise)
    assert LINE_OF_OURS.sub("", verdict) == LINE_OF_OURS.sub("", RECORDED[name])
    assert verdict.startswith("Not yet.")
    problem, _, _ = verdict.partition("\nFix: ")
    named = {start.splitlines()[int(x) - 1] for x in re.findall(r"cell:(\d+)", problem)}
    assert set(exercise.locator(".mb-marked").all_text_contents()) == named
    assert run(exercise, solution).startswith("Right.")
    expect(exercise.get_by_text("Solved")).to_be_visible()


@pytest.mark.parametrize(
    "text", ['exercises.check("occupancy", 24)', 'exercises.Verdict(True, "So I say.")']
)
def test_only_its_own_verdict_solves_an_exercise(everything, exercise, text):
    everything.evaluate("localStorage.clear()")
    assert run(exercise, text).startswith("That checks another exercise.")
    expect(exercise.get_by_role("status")).to_have_attribute("data-state", "wrong")
    expect(exercise.get_by_text("Solved")).to_be_hidden()


def test_a_verdict_counts_wherever_it_stands_and_only_for_its_text(everything, exercise):
    everything.evaluate("localStorage.clear()")
    solution = next(iter(EXERCISES.values()))[2]
    text = re.sub(r"(?m)^exercises.check.*", r"print(\g<0>)\nx = 1", solution)
    assert text != solution
    assert "Nothing was checked" not in run(exercise, text)
    expect(exercise.get_by_role("status")).to_have_attribute("data-state", "right")
    expect(exercise.get_by_text("Solved")).to_be_visible()
    exercise.get_by_role("textbox").press("x")
    expect(exercise.get_by_role("status")).to_have_text("The text has changed since this ran.")


def test_the_books_own_kernel_is_no_answer(everything):
    exercise = everything.locator(".mb-exercise", has=everything.get_by_label("all epilogue"))
    wrapper = "ours = mb.configure('v4').kernel\nmine = cuda.jit(lambda *args: ours(*args))"
    assert "book's own kernel" in run(
        exercise, f"{wrapper}\nexercises.check('faster-epilogue', mine)"
    )


def test_nine_exercises_in_ten_run(everything):
    data = everything.locator(".mb-exercise .mb-data").evaluate_all(
        "all => all.map(script => JSON.parse(script.textContent))"
    )
    assert len({x["id"] for x in data}) == len(EXERCISES)
    assert sum(x["obstacle"] is None for x in data) >= 0.9 * len(EXERCISES)


@pytest.mark.parametrize(
    ("text", "words", "marked"),
    [
        ("x = 1\nif x\n    pass", "SyntaxError: expected ':'\n  cell:2", ["if x"]),
        ("x = 1\ny = x / 0", "ZeroDivisionError: division by zero\n  cell:2", ["y = x / 0"]),
        ("raise SystemExit(3)", "SystemExit: 3", ["raise SystemExit(3)"]),
        ("def f(): f()\nf()", "RecursionError", ["def f(): f()", "f()"]),
        ("x = 1", "Nothing was checked", []),
        ("raise OSError('cell:99')", "cell:99", ["raise OSError('cell:99')"]),
        ("mb.bfloat16", "no build for browsers. Use np.float16", ["mb.bfloat16"]),
        (
            "from matmul_book.layouts.dtypes import E4M3\nnp.ones(2, E4M3).astype(float)",
            "no build for browsers",
            [],
        ),
        ("mb.figures.format_bits()", "no build for browsers", []),
        ("import torch", "use Jupyter", ["import torch"]),
        ("from numba import cuda\ncuda.compile", "has no cuda.compile", ["cuda.compile"]),
        ("mb.compile_report('v1')", "no browser has", ["mb.compile_report('v1')"]),
    ],
)
def test_other_text_gets_a_plain_answer(exercise, text, words, marked):
    assert words in run(exercise, text)
    assert exercise.locator(".mb-marked").all_text_contents() == marked


def test_a_kernel_has_the_same_numbers_as_outside_the_browser(exercise):
    """Here Python is 3.14, whose bytecode differs, and its C types have 32 bits."""
    text = """
import numpy as np
from numba import cuda, float32, types
import matmul_book as mb

@cuda.jit
def kernel(out):
    i = cuda.grid(1)
    total = types.uint32(i)
    for step in range(2**40, 2**40 + 3):
        total += step * 3**17
    cuda.atomic.add(out, 0, total >> 9)
    out[1 + i] = cuda.shfl_xor_sync(0xFFFFFFFF, types.int32(i << 28), 9) + int(float32(2**24 + i))

out = np.zeros(33, np.int64)
mb.simulate(mb.Launch(kernel, 1, 32, (out,)))
print(out.tolist())"""
    exec(text, scope := {})
    assert run(exercise, text).splitlines()[0] == str(scope["out"].tolist())


def test_a_numba_program_runs_in_the_page(exercise):
    program = """
mb.use_simulator()
from numba import cuda
from numba.cuda import random

@cuda.jit
def draw(states, out):
    out[cuda.grid(1)] = random.xoroshiro128p_uniform_float64(states, cuda.grid(1))

@cuda.jit("void(float64[:], int32)")
def add(x, n):
    x[0] += x[n]

x = cuda.device_array(4)
draw.forall(3, tpb=3)(random.create_xoroshiro128p_states(3, seed=1), x)
add[1, 1](x, 2)
assert round(x[0], 6) == 1.004214, x[0]  # as with numba-cuda's generator
add[1, 1](x, 3)"""
    assert "x[3] is read, but nothing has written it" in run(exercise, program)


def test_every_new_array_suits_tma(exercise):
    text = """
makers = np.empty, np.zeros, lambda n, t: np.fromiter(iter(bytes(n)), t)
arrays = [make(n, np.uint8) for make in makers for n in range(1, 3000, 37)]
{x.ctypes.data % 16 for x in arrays}, any(np.zeros(n).any() for n in range(99))"""
    assert run(exercise, text).startswith("({0}, False)")


def test_the_readers_text_stays_text(exercise):
    tag = "<img src=x onerror=alert(1)></script>"
    assert tag in run(exercise, f"print({tag!r})\nraise ValueError({tag!r})")
    assert exercise.locator(".mb-printed").text_content() == f"{tag}\n"
    exercise.get_by_role("button", name="Reset").click()
    assert tag in exercise.locator(".mb-others").text_content()
    assert exercise.locator("img").count() == 0


def playground_of(page, name, card="none", **settings):
    playground = page.locator(".mb-playground")
    playground.get_by_label("Version", exact=True).select_option(name)
    playground.get_by_role("button", name="Reset").click()
    for menu in playground.get_by_label("card of the estimate").all():
        menu.select_option(card)
    for setting, value in settings.items():
        playground.get_by_label(setting, exact=True).fill(str(value))
    return playground


@pytest.mark.parametrize("name", VERSIONS)
def test_the_playground_runs_each_version(everything, name):
    """With little tiles, which are cheap, but for V2: a reader sees that one first."""
    usual = asdict(VERSIONS[name].cfg)
    little = {"tile_m": 64, "tile_n": 32, "tile_k": 16, "warp_m": 32, "warp_n": 32}
    little |= {"tile": 8, "patch": 2}
    if VERSIONS[name].needs.has_tcgen05:
        del little["tile_m"]
    settings = {key: x for key, x in little.items() if key in usual} | {"M": 16, "N": 16, "K": 16}
    playground = playground_of(everything, name, **({} if name == "v2" else settings))
    assert "elements match the float64 product" in run(playground)
    assert "cannot be drawn" not in playground.inner_text()
    assert bool(playground.locator("img[alt^='A ring']").count()) == (
        VERSIONS[name].uses_tma and "stages" in usual
    )


@pytest.mark.parametrize("name", ATTENTION_VERSIONS)
def test_the_playground_runs_attention(everything, name):
    little = {"tile_n": 16, "length": 24, "depth": 32, "causal": int(name == "a2")}
    playground = playground_of(everything, name, **little)
    assert run(playground) == "All 1×24×32 elements match attention in float64."
    expect(playground.locator("img[alt^='A ring']")).to_have_count(1)


@pytest.mark.parametrize("name", ["own", *(x.name for x in iter_modules(projects.__path__))])
def test_the_playground_runs_and_estimates_what_is_no_rung(everything, name):
    playground = playground_of(everything, name, card="H100")
    assert "elements match the reference" in run(playground)
    assert "cannot be drawn" not in playground.inner_text()
    estimate = playground.locator(".mb-estimate")
    expect(estimate).to_have_attribute("data-state", "done", timeout=PATIENCE)
    expect(estimate.get_by_role("img")).to_have_accessible_name(re.compile("^Estimated, not"))


def test_the_playground_draws_a_ring_of_one_stage(everything):
    playground = playground_of(everything, "v2", tile_m=64, tile_n=32, M=8, N=8, K=128, stages=1)
    assert "elements match" in run(playground)
    expect(playground.locator("img[alt^='A ring of 1 stage']")).to_have_count(1)


def test_the_playground_estimates_a_run_beside_the_one_before(everything):
    sizes = {"tile_m": 64, "tile_n": 64, "M": 8, "N": 8, "K": 8}
    sizes |= {f"{side} of the estimate": 512 for side in "MNK"}
    playground = playground_of(everything, "v2", card="H200", **sizes)
    estimate, times = playground.locator(".mb-estimate"), []
    for stages in 1, 3:
        playground.get_by_label("stages").fill(str(stages))
        assert "elements match" in run(playground)
        expect(estimate).to_have_attribute("data-state", "done", timeout=PATIENCE)
        version = mb.configure("v2", tile_m=64, tile_n=64, stages=stages)
        launch = version.launch(*np.zeros((3, 512, 512), np.float16))
        times.insert(0, float(f"{mb.estimate(launch, card='H200').microseconds:.3g}"))
    shown = [float(x.split()[0]) for x in estimate.locator("dd b").all_inner_texts()]
    assert shown == pytest.approx(times, rel=0.01)  # the arrays lie at other addresses
    expect(estimate.locator("figcaption")).to_contain_text(re.compile("Before: .*Now: "))


def test_a_part_can_be_opened_and_broken(everything):
    playground = playground_of(everything, "v4", tile_m=64, tile_n=32, M=8, N=8, K=8)
    playground.get_by_label("Part", exact=True).select_option("Pipeline")
    playground.get_by_role("button", name="Open the part").click()
    source = inspect.getsource(parts.Pipeline).replace("(lap + 1) % 2", "lap % 2")
    playground.get_by_label("The source of Pipeline").fill(source)
    assert re.search(r"(?s)^Deadlock.* Pipeline:\d+  self.empty", run(playground))
    assert "wait(lap % 2)  # the lap" in "".join(playground.locator(".mb-marked").all_inner_texts())
    playground.get_by_role("button", name="Close Pipeline").click()
    assert "elements match" in run(playground)


def test_the_playground_draws_a_broken_run_up_to_its_end(everything):
    playground = playground_of(everything, "v2", tile_m=64, tile_n=32, N=32, stages=2)
    source = (ROOT / "kernels/matmul_book/ladder/v2_pipelining.py").read_text("utf-8")
    verdict = run(playground, source.replace("pipe.release(", "if row == 0: pipe.release("))
    assert verdict.startswith("Deadlock: in block 1")
    assert "pipe.acquire" in "".join(playground.locator(".mb-marked").all_text_contents())
    ring, trace = playground.locator(".mb-drawing").all()
    assert ring.locator("img").get_attribute("alt") == "A ring of 2 stages: in use, in use"
    assert ring.locator("img").evaluate("image => image.decode().then(() => image.width)") > 200
    ring.get_by_role("slider").press("Home")
    ring.get_by_role("button", name="Next").click()
    assert "acquires stage 0" in ring.locator("figcaption").inner_text()
    assert trace.get_by_role("heading").inner_text() == "The trace of block 1"
    assert re.match(r"Events \d+ to (\d+) of \1.*wgmma", trace.locator("img").get_attribute("alt"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"M": 0}, "from 1 to"), ({"K": ""}, "from 1 to"), ({"stages": 99}, "shared memory")],
)
def test_the_playground_names_a_bad_setting(everything, settings, words):
    assert words in run(playground_of(everything, "v2", **settings))


def test_an_endless_loop_can_be_stopped_and_the_next_run_goes_on(everything, exercise):
    exercise.get_by_role("textbox").fill("while True: print('again')")
    exercise.get_by_role("button", name="Run").click()
    expect(exercise.locator(".mb-printed")).to_contain_text("rest is left out", timeout=PATIENCE)
    other = everything.locator(".mb-exercise").nth(1)
    other.get_by_role("textbox").fill("6 * 7")
    other.get_by_role("textbox").press("Shift+Enter")
    expect(other.get_by_role("status")).to_contain_text("Waiting for another")
    exercise.get_by_role("button", name="Stop").click()
    expect(exercise.get_by_role("status")).to_contain_text("Stopped.")
    expect(other.get_by_role("progressbar")).to_be_visible()
    expect(other.get_by_role("status")).to_contain_text("42", timeout=PATIENCE)


def test_python_is_fetched_only_on_run_and_a_failure_can_be_retried(page, site):
    asked = []
    page.context.on("request", lambda request: asked.append(request.url))
    page.context.route("**/*.deflate", lambda route: route.abort())
    page.goto(f"{site}notebooks/{NOTEBOOKS[0].stem}.html", wait_until="networkidle")
    assert not [url for url in asked if "/runtime/" in url or "worker" in url]
    for tries in 1, 2:
        assert "Python could not be loaded" in run(page.locator(".mb-exercise").first)
        assert sum(url.endswith("files.json") for url in asked) == tries


def test_the_download_is_small(html):
    assert sum(x.stat().st_size for x in html.glob("_static/browser/**/*.*")) < 15e6


def test_each_dependency_has_a_wheel_or_is_known_to_have_none():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    folder = ROOT / "book/browser"
    wheels = re.findall(r"(?m)^([\w-]+)==\S+ --hash", (folder / "requirements.txt").read_text())
    without = {"greenlet", "matplotlib", "ml-dtypes", "numba", "pillow"}
    without |= {"platformdirs", "psutil"}  # only the compiler and `grade` need these
    assert {re.match(r"[\w-]+", x)[0] for x in needed} == {*wheels, *without}
    assert '"resolved"' not in (folder / "package-lock.json").read_text()
