"""How often `oa.compare_speed` cries wolf and how often it misses one, beside pytest-benchmark on the same work.

python -m benchmarks.speed_gate [--count N]. The default count takes 8 to 13 minutes, and needs a quiet machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path

import opassay as oa
from benchmarks.rows import Row
from opassay.analysis.comparison import compare_runs
from opassay.data.pytest_benchmark import read_results

COUNT = 200
# Each of the peer's comparisons takes two runs of pytest, so it gets a share of the count, and a limit in seconds.
PEER_SHARE, PEER_SECONDS = 0.15, 90
# Showing "same" on a busy machine can take the 10 s that a comparison has. A row that would overrun these seconds
# gives its later comparisons less, so that the count is always reached. The rows with a target for time are not cut.
ROW_SECONDS = {0: 220, 1: 40}
# 20 steps take 1 ms, so that 21 are truly 5% more work and 22 are 10% more.
STEPS = 20
WORK = """
import numpy as np

def work(steps, rows):
    x, w = np.full((rows, 32), 0.5, np.float32), np.full((32, 32), 0.03, np.float32)
    def call():
        for _ in range(steps):
            np.tanh(x @ w)
    return call
"""
TEST = f"""{WORK}
import os

def test_work(benchmark):
    benchmark(work(int(os.environ["STEPS"]), int(os.environ["ROWS"])))
"""
# A thread for every core, or the workload would just move to a free one. Each streams through memory, in bursts.
LOAD = """
import os, random, sys, threading, time
import numpy as np

def burn():
    x = np.ones(4_000_000)
    while True:
        until = time.monotonic() + random.uniform(0.2, 2)
        while time.monotonic() < until:
            np.sqrt(x, out=x)
        time.sleep(random.uniform(0, 0.7))

for _ in range(os.cpu_count()):
    threading.Thread(target=burn, daemon=True).start()
sys.stdin.read()
"""


@contextmanager
def loaded():
    """The load ends when its input closes, so it cannot outlive this process."""
    with subprocess.Popen([sys.executable, "-c", LOAD], stdin=subprocess.PIPE):
        yield


def calibrated():
    """The workload's maker, and the rows that make it take 1 ms here."""
    scope, rows = {}, 200
    exec(WORK, scope)
    for _ in range(3):
        rows = max(1, round(rows * 1e-3 / min(timeit.repeat(scope["work"](STEPS, rows), number=1, repeat=50))))
    return scope["work"], rows


def ours(work, rows, extra, count, allowed):
    verdicts, seconds = Counter(), []
    for left in range(count, 0, -1):
        limit = allowed and min(10, max(0.5, 3 * (allowed - sum(seconds)) / left))
        started = time.perf_counter()
        speed = oa.compare_speed(work(STEPS, rows), work(STEPS + extra, rows), max_seconds=limit)
        verdicts[str(speed.verdict)] += 1
        seconds.append(time.perf_counter() - started)
    return verdicts, statistics.median(seconds)


def theirs(rows, count):
    """By extra steps: whether --benchmark-compare-fail failed, and what `opassay compare` makes of the same files."""
    outcomes = {0: [], 2: []}
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + PEER_SECONDS
        (folder / "test_work.py").write_text(TEST)

        def run(extra, output, *options):
            variables = {"STEPS": str(STEPS + extra), "ROWS": str(rows), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
            command = [sys.executable, "-m", "pytest", "-p", "pytest_benchmark.plugin", f"--benchmark-json={output}"]
            done = subprocess.run([*command, *options], cwd=folder, env=os.environ | variables, capture_output=True)
            failed = b"Performance has regressed" in done.stdout + done.stderr
            assert failed or done.returncode == 0, done.stdout + done.stderr
            return failed

        run(0, old := folder / "first.json")
        for trial in range(count):
            for extra in (2, 0):  # The unchanged run is the next trial's baseline.
                new = folder / f"{trial}-{extra}.json"
                failed = run(extra, new, f"--benchmark-compare={old}", "--benchmark-compare-fail=median:5%")
                (stored,) = compare_runs(read_results(old), read_results(new)).findings
                outcomes[extra].append((failed, stored.evidence["verdict"]))
            old = new
            if time.monotonic() > deadline:
                break
    return outcomes


def rows_of(condition, work, rows, count):
    peer = theirs(rows, max(1, round(count * PEER_SHARE))) if find_spec("pytest_benchmark") else {}
    idle = condition == "idle"
    for extra, trials, least in ((0, count, None), (2, count // 2, 0.98), (1, count // (2 if idle else 5), 0.8 * idle)):
        verdicts, seconds = ours(work, rows, extra, trials := max(1, trials), None if least else ROW_SECONDS[extra])
        tally = ", ".join(f"{number} {verdict}" for verdict, number in verdicts.most_common())
        if extra:
            what = f"A true {extra / STEPS:.0%} slowdown, {condition}"
            target = f"{least:.0%} slower, median under 2 s" if least else "none"
            met = not least or (verdicts["slower"] >= least * trials and seconds < 2)
        else:
            what, target = f"The same code against itself, {condition}", "at most 1 in 200 slower or faster"
            met = verdicts["slower"] + verdicts["faster"] <= trials / 200
        peers = ""
        if found := peer.get(extra):
            called = sum(verdict in ("slower", "faster") for _, verdict in found)
            peers = (
                f"--benchmark-compare-fail=median:5% failed {sum(failed for failed, _ in found)} of {len(found)}; "
                f"`opassay compare` on its files called {called}"
            )
        details = {"verdicts": dict(verdicts), "median_seconds": seconds, "peer": found}
        yield Row(what, target, f"{tally} of {trials}; median {seconds:.2f} s", met, peers, details)


def measure(count=COUNT):
    work, rows = calibrated()
    for condition, context in (("idle", nullcontext), ("loaded", loaded)):
        with context():
            found = list(rows_of(condition, work, rows, count))
        yield from found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=COUNT, help="self-comparisons in each condition")
    missed = False
    for row in measure(parser.parse_args().count):
        print("met   " if row.met else "MISSED", f"{row.what}: {row.measured} (target: {row.target})", row.peers)
        missed |= not row.met
    sys.exit(missed)
