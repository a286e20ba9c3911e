"""How well steps and drift are found in simulated nightly times, and how long a year of history takes."""

import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from benchmarks.commands import timed
from benchmarks.rows import Row
from opassay.analysis.change_points import Changes, find_changes
from opassay.analysis.trends import series_in
from opassay.data.findings import Finding, Status
from opassay.data.history import add_run, load_history
from opassay.data.run_file import Run

SERIES, NIGHTS, NOISE, STEP = 2000, 200, 0.02, 0.05
RUNS, FINDINGS = 365, 1000


def record_a_year(folder, draw):
    """Every finding is a timing, which is the most to analyse. A tenth of them have a step."""
    steps = np.where(np.arange(FINDINGS) % 10, RUNS, draw.integers(10, RUNS - 10, FINDINGS))
    variant = {"candidate": "kernel", "backend": "torch", "device": "cpu", "dtype": "fp16", "shape": "llama3_8b"}
    for day in range(RUNS):
        times = 1e-3 * (1 + STEP * (day >= steps)) * draw.normal(1, NOISE, FINDINGS)
        findings = [
            Finding(f"case_{i}", variant, "speed", Status.PASS, "", {"seconds": t}) for i, t in enumerate(times)
        ]
        moment = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(day)
        machine = {"device": "cpu", "processor": "AMD EPYC", "platform": "Linux x86_64", "cores": 2}
        add_run(Run({"commit": draw.bytes(20).hex(), "time": moment.isoformat(), **machine}, findings), folder)


def measure():
    draw, nights = np.random.default_rng(1), np.arange(NIGHTS)

    def found(levels):
        return find_changes(levels * draw.normal(1, NOISE, NIGHTS))

    steps = [(at, found(1 + STEP * (nights >= at)).steps) for at in draw.integers(10, NIGHTS - 10, SERIES)]
    placed = sum(any(abs(step.index - at) <= 2 for step in each) for at, each in steps) / SERIES
    held = sum(any(step.earliest <= at <= step.latest for step in each) for at, each in steps) / SERIES
    measured = f"{placed:.1%} of {SERIES:,}; the range of commits holds it in {held:.1%}"
    # At this noise, a few steps in a hundred truly look as if they lay elsewhere.
    yield Row("A 5% step in 200 points with 2% noise, placed within 2", "95%", measured, placed >= 0.95)
    alarms = sum(found(np.ones(NIGHTS)) != Changes() for _ in range(SERIES))
    yield Row("Flat series that raise an alarm", "under 1%", f"{alarms} of {SERIES:,}", alarms < SERIES / 100)
    drifts = sum(found(np.linspace(1, 1 + STEP, NIGHTS)).drift is not None for _ in range(SERIES))
    yield Row("A drift of 5% over 200 points, seen", "none", f"{drifts / SERIES:.1%} of {SERIES:,}", True)
    with tempfile.TemporaryDirectory() as name:
        record_a_year(folder := Path(name), draw)
        seconds = timed("history", "show", "--history", folder)
        stepped = sum(bool(series.changes().steps) for series in series_in(load_history(folder)))
        size = sum(file.stat().st_size for file in folder.iterdir())
    measured = (
        f"{seconds:.1f} s for {size / 1e6:.0f} MB, with steps in {stepped} series of the {FINDINGS // 10} planted"
    )
    what = f"`opassay history show` on {RUNS} runs of {FINDINGS:,} findings"
    yield Row(what, "under 5 s", measured, seconds < 5 and stepped >= 0.09 * FINDINGS)
