"""Reports of a large run: the time that the whole command takes, the size of the page, and how soon it is usable."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.browser import JENKINS_POLICY, chromium, served
from benchmarks.rows import Row
from benchmarks.synthetic_runs import synthetic_run
from opassay.data.run_file import write_run

# The share that fails, and the findings in a case. The second is the worst that a run can be.
_RUNS = {"2% failing": (0.02, 25), "all failing, each its own case": (1.0, 1)}
_FILES = ("report.html", "comment.md", "junit.xml", "jenkins.txt", "findings.csv")
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def measure(count=10_000):
    for name, shape in _RUNS.items():
        what = f"{count:,} findings, {name}"
        with tempfile.TemporaryDirectory() as temporary:
            folder = write_run(synthetic_run(count, *shape), Path(temporary)).parent
            seconds = {file: _command(folder, folder / file) for file in _FILES}
            sizes = {file: (folder / file).stat().st_size for file in _FILES}
            page, *others = _FILES
            measured = f"{seconds[page]:.1f} s, {sizes[page] / 1e6:.1f} MB"
            measured += f"; any other format {max(seconds[file] for file in others):.1f} s"
            met = max(seconds.values()) < 10 and sizes[page] < 1e7 and sizes["comment.md"] < 65_536
            yield Row(f"HTML report of {what}", "10 s, 10 MB", measured, met, details={"s": seconds, "bytes": sizes})
            yield _usable(f"Page of {what}, in Chromium", folder / page)


def _command(run, output):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "opassay", "report", run, "-o", output], check=True, capture_output=True)
    return time.perf_counter() - start


def _usable(what, page):
    """Usable is loaded, painted, and done with a first search."""
    if not shutil.which("chromium"):
        return Row(what, "2 s", "not measured: there is no chromium on PATH", False)
    with chromium() as browser, served(page, JENKINS_POLICY) as address:
        tab = browser.new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.evaluate(_PAINTED)
        loaded = time.perf_counter() - start
        tab.evaluate("const box = document.querySelector('#search'); box.value = 'family_00003'; box.oninput()")
        tab.evaluate(_PAINTED)
        searched = time.perf_counter() - start
        assert 0 < int(tab.inner_text("#count").split()[0]) < 100
        tab.close()
        tab = browser.new_page()
        start = time.perf_counter()
        tab.goto(address)
        plain = time.perf_counter() - start
    measured = f"loaded in {loaded:.1f} s, searched by {searched:.1f} s; {plain:.1f} s under Jenkins' policy"
    return Row(what, "2 s", measured, max(searched, plain) < 2)


if __name__ == "__main__":
    for row in measure(*map(int, sys.argv[1:])):
        print(row)
