"""How long the dashboard takes to draw a large run, in Chromium, from a server just started.

python -m benchmarks.dashboard [--steps 10000] [--keep FOLDER] [--routes] [--settle] [--report]

The run is that of benchmarks.diagnose, with 1,000 tensors. With --routes, only the server's
answers are timed, with no browser. Interactions follow the first view at once, or with --settle,
after the server has found the run's faults and filled its cache.
"""

import argparse
import gzip
import json
import multiprocessing
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from benchmarks.diagnose import write_run
from benchmarks.store import report

TENSORS = 1000
REPORT_MEGABYTES = 10
PROGRAM = [sys.executable, "-m", "layerscope"]
ZOOMS = (0.5, 0.1, 0.01)
PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
SHOW = """(hash) => new Promise((done) => {
  const main = document.querySelector("main");
  const drawn = () => main.getAttribute("aria-busy") === "false" && done();
  const watch = () => new MutationObserver(drawn).observe(main, { attributes: true });
  addEventListener("hashchange", watch, { once: true });
  location.hash = hash;
})"""


@contextmanager
def serving(path):
    command = [*PROGRAM, "ui", path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield (
                re.search(r"http://\S+", process.stderr.readline())[0],
                psutil.Process(process.pid),
            )
        finally:
            process.terminate()


def route_actions(url, steps):
    def get(route, **parameters):
        address = f"{url}api/{route}?{urlencode({'run': '.', **parameters})}"
        request = Request(address, headers={"Accept-Encoding": "gzip"})
        with build_opener(ProxyHandler({})).open(request) as response:
            body = response.read()
            return json.loads(
                gzip.decompress(body) if "Content-Encoding" in response.headers else body
            )

    def first_view():
        get("runs")
        get("run")
        get("scalars", name="loss")
        get("heatmap", kind="grad", stat="norm")

    def zoom(share):
        first = steps // 3
        get("heatmap", kind="grad", stat="norm", first=first, last=first + int(steps * share))

    yield "first view", first_view
    for share in ZOOMS:
        yield f"zoom to {share:.0%}", lambda share=share: zoom(share)
    yield "another statistic", lambda: get("heatmap", kind="grad", stat="abs_max")
    yield "another kind", lambda: get("heatmap", kind="activation", stat="std")
    yield "update ratio", lambda: get("heatmap", kind="update", stat="ratio")
    yield "a curve", lambda: get("series", kind="grad", name="fc50.weight", stat="norm")
    yield "a distribution", lambda: get("distribution", kind="grad", name="fc50.weight")


def browser_actions(url, steps):
    from playwright.sync_api import sync_playwright

    def open_page():
        page.goto(url, wait_until="commit")
        page.wait_for_selector("main[aria-busy=false] canvas", timeout=120_000)
        page.evaluate(PAINTED)

    def show(**state):
        def action():
            page.evaluate(SHOW, urlencode(state))
            page.evaluate(PAINTED)
            assert page.locator("main canvas").count(), page.inner_text("main")

        return action

    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=path, args=[offline])
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        yield "first view", open_page
        first = steps // 3
        for share in ZOOMS:
            last = first + int(steps * share)
            yield f"zoom to {share:.0%}", show(kind="grad", stat="rms", first=first, last=last)
        yield "another statistic", show(kind="grad", stat="abs_max")
        yield "another kind", show(kind="activation", stat="std")
        yield "update ratio", show(kind="update", stat="ratio")
        yield "a layer's page", show(view="layer", layer="fc50", stat="rms")
        browser.close()


def wait_until_idle(server):
    started = time.perf_counter()
    while server.cpu_percent(2) > 15:
        pass
    report("until the server is idle", time.perf_counter() - started, "s")


def measure_report(path):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*PROGRAM, "report", path, "-o", f"{folder}/report.html"], check=True)
        megabytes = Path(folder, "report.html").stat().st_size / 1e6
    report("report", megabytes, "MB", REPORT_MEGABYTES)
    return megabytes < REPORT_MEGABYTES


def measure(path, steps, actions, settle):
    first_target, other_target = (2, 0.5) if steps <= 10_000 else (5, 1)
    met = True
    with serving(path) as (url, server):
        for name, action in actions(url, steps):
            started, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
            action()
            seconds, cpu = time.perf_counter() - started, sum(server.cpu_times()[:2]) - cpu
            target = first_target if name == "first view" else other_target
            report(f"{name} (CPU {cpu:.2f} s)", seconds, "s", target)
            met &= seconds <= target
            if settle and name == "first view":
                wait_until_idle(server)
        report("server memory", server.memory_info().rss / 1e6, "MB")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--keep", help="a folder in which the run is kept, and not written again")
    parser.add_argument("--routes", action="store_true", help="time the server alone")
    parser.add_argument("--settle", action="store_true", help="wait for the cache to fill")
    parser.add_argument("--report", action="store_true", help="measure the report's size too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, steps = Path(options.keep or f"{folder}/run"), options.steps
        if not path.exists():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write_run, (path, TENSORS, steps, steps * 9 // 10 + 7))
        print(f"{TENSORS:,} tensors by {steps:,} steps")
        actions = route_actions if options.routes else browser_actions
        met = measure(path, steps, actions, options.settle)
        if options.report:
            met &= measure_report(path)
    sys.exit(not met)


if __name__ == "__main__":
    main()
