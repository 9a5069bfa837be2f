"""Times a verdict on "all epilogue", and an estimate of V4, in Chromium. Build the book first."""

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


def _estimate_seconds(playground: Locator) -> float:
    """From the verdict on the small problem to the estimate of 4096³."""
    playground.get_by_role("button", name="Run").click()
    playground.locator(".mb-estimate[data-state=busy]").wait_for(timeout=300_000)
    start = time.perf_counter()
    playground.locator(".mb-estimate[data-state=done]").wait_for(timeout=300_000)
    return time.perf_counter() - start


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
        page.goto(f"http://127.0.0.1:{server.server_port}/book/playground.html?version=v4")
        estimate = _estimate_seconds(page.locator(".mb-playground"))
        print(f"Chromium {browser.version}")
    print(f"Download: {sum(file['bytes'] for file in files) / 1e6:.1f} MB")
    print(f"Start of Python: {start:.1f} s")
    print(f"Verdict: median {statistics.median(times):.1f} s, first {times[0]:.1f} s")
    print(f"First estimate of 4096³: {estimate:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", nargs="?", type=Path, default=Path("_build/html"))
    measure(parser.parse_args().site)
