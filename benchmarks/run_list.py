"""How soon Chromium draws a list of 200 runs, from a server just started, and what it then holds.

python -m benchmarks.run_list [--runs 200] [--sweep FOLDER]

The runs are copies of those of examples/torch_sweep.py, or of the ones in --sweep.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.dashboard import PAINTED, serving
from benchmarks.store import report

EXAMPLE = Path(__file__).parents[1] / "examples" / "torch_sweep.py"
TARGET_SECONDS = 2
COUNTS = """() => {
  const rows = [...document.querySelectorAll(".run-list tbody tr")];
  const having = (test) => rows.filter(test).length;
  return {
    rows: rows.length,
    settings: having((row) => row.querySelector(".setting:not(.absent)")),
    losses: having((row) => row.querySelector("[data-label=Loss]:not(.absent)")),
    verdicts: having((row) => !row.textContent.includes("Not diagnosed yet")),
  };
}"""


def cpu_seconds():
    """The CPU time of the server and the browser, which a busy machine changes far less."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def measure(page, url, runs):
    def since_start(part):
        page.wait_for_function(f"() => ({COUNTS})().{part} === {runs}", polling=50, timeout=900_000)
        page.evaluate(PAINTED)
        return time.perf_counter() - start

    spent, start = cpu_seconds(), time.perf_counter()
    page.goto(url)
    drawn = since_start("rows")
    load = psutil.getloadavg()[0]
    print(f"Drawn with {cpu_seconds() - spent:.2f} s of CPU, at a load of {load:.0f}")
    time.sleep(max(TARGET_SECONDS - drawn, 0))
    print(f"On the page at {time.perf_counter() - start:.1f} s: {page.evaluate(COUNTS)}")
    print(f"All losses after {since_start('losses'):.1f} s")
    judged = since_start("verdicts")
    print(f"All verdicts after {judged:.1f} s, and {cpu_seconds() - spent:.1f} s of CPU")
    start = time.perf_counter()
    page.reload()
    return drawn, since_start("verdicts")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--sweep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        if arguments.sweep is None:
            subprocess.run([sys.executable, EXAMPLE], cwd=scratch, check=True, capture_output=True)
        originals = sorted((arguments.sweep or Path(scratch, "sweep")).iterdir())
        for number in range(arguments.runs):
            shutil.copytree(originals[number % len(originals)], f"{scratch}/many/run-{number}")
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        with serving(f"{scratch}/many") as (url, _):
            first, again = measure(page, url, arguments.runs)
    report("First opening", first, "s", TARGET_SECONDS)
    report("Again, with every verdict", again, "s", TARGET_SECONDS)
    sys.exit(max(first, again) > TARGET_SECONDS)


if __name__ == "__main__":
    main()
