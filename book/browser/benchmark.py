"""Times a verdict on "all epilogue", and each version's estimate, in Chromium. Needs the site."""

import argparse
import functools
import http.server
import json
import shutil
import statistics
import threading
import time
from pathlib import Path

from playwright.sync_api import Locator, sync_playwright

_TRIES = 5
# Timed in the page, since an estimate can begin and end between two looks from outside.
_TIME_AN_ESTIMATE = """(playground) => new Promise((resolve, reject) => {
  let start;
  const observer = new MutationObserver((changes) => {
    for (const { target } of changes) {
      const state = target.dataset.state;
      if (state === "wrong") reject(target.textContent);
      if (!target.matches(".mb-estimate")) continue;
      if (state === "busy") start = performance.now();
      else observer.disconnect(), resolve((performance.now() - start) / 1000);
    }
  });
  observer.observe(playground, { subtree: true, attributeFilter: ["data-state"] });
  playground.querySelector(".mb-primary").click();
})"""


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def _seconds(exercise: Locator, text: str, verdict: str) -> float:
    exercise.get_by_role("textbox").fill(text)
    start = time.perf_counter()
    exercise.get_by_role("button", name="Run").click()
    exercise.locator("[data-state=right], [data-state=wrong]").wait_for(timeout=300_000)
    seconds = time.perf_counter() - start
    if not (said := exercise.get_by_role("status").inner_text()).startswith(verdict):
        raise RuntimeError(f"expected {verdict!r}, but the page says: {said}")
    return seconds


def _estimate_seconds(playground: Locator) -> dict[str, float]:
    """For each version of matmul that has an estimate: from its verdict to that of 4096³."""
    menu, seconds = playground.get_by_label("Version", exact=True), {}
    for name in menu.locator("option").evaluate_all("all => all.map(x => x.value)"):
        menu.select_option(name)
        if playground.get_by_label("K of the estimate").count():
            seconds[name] = playground.evaluate(_TIME_AN_ESTIMATE)
    return seconds


def measure(site: Path) -> None:
    files = json.loads((site / "_static/browser/runtime/files.json").read_text())
    chapter = next(site.glob("notebooks/*_v4_tma_epilogue.html")).relative_to(site).as_posix()
    handler = functools.partial(_Quiet, directory=str(site))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/{chapter}")
        section = page.locator("section:has(> .mb-exercise)", has_text="all epilogue").last
        exercise = section.locator(".mb-exercise")
        solution = section.locator("details pre").last.text_content() or ""
        start = _seconds(exercise, "1 + 1", "2")
        times = [_seconds(exercise, solution, "Right") for _ in range(_TRIES)]
        page.goto(f"http://127.0.0.1:{server.server_port}/book/playground.html")
        estimates = _estimate_seconds(page.locator(".mb-playground"))
        print(f"Chromium {browser.version}")
    print(f"Download: {sum(file['bytes'] for file in files) / 1e6:.1f} MB")
    print(f"Start of Python: {start:.1f} s")
    print(f"Verdict: median {statistics.median(times):.1f} s, first {times[0]:.1f} s")
    print(f"Estimate of 4096³: {', '.join(f'{k} {x:.1f} s' for k, x in estimates.items())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", nargs="?", type=Path, default=Path("_build/html"))
    measure(parser.parse_args().site)
