"""Whether several workers find what one does on the built-in suites, and what keeping findings on disk costs."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.commands import timed
from benchmarks.rows import Row
from opassay.analysis.merging import merge_runs
from opassay.data.findings import identity
from opassay.data.journal import Journal
from opassay.data.run_file import read_run

# Sixteen items, with every kind among them. They are run three times over. An empty selection is all of them.
SELECTION = (
    "swiglu-glu or swiglu_graph or rope_llama-rope-fp16 or swapped_halves or "
    "fuse_rope_llama and (not planted or flipped_sine)"
)
ITEMS, FINDINGS_EACH = 2000, 5
# Well under the quickest item that needs no torch, so that the figure is the worst that a real run could see.
ITEM_SECONDS = 0.01


def measure(selection=SELECTION, items=ITEMS):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def run(name, *options):
            return timed("run", "-k", selection, "--out", folder / name, *options), read_run(folder / name)

        one, serial = run("serial")
        two, parallel = run("jobs", "--jobs", 2)
        shards = [run(f"shard{index}", "--shard", f"{index}/3") for index in (1, 2, 3)]
        (merged,) = merge_runs([shard for _, shard in shards])
        ours = _gist(serial)
        differing = {name: sorted(ours ^ _gist(other)) for name, other in (("jobs", parallel), ("shards", merged))}
        yield Row(
            "Findings that differ from a serial run's",
            "0",
            f"{len(differing['jobs'])} with --jobs 2 and {len(differing['shards'])} in three shards, of {len(ours)}",
            not any(differing.values()),
            details=differing,
        )
        longest = max(seconds for seconds, _ in shards)
        times = f"{two:.0f} s with --jobs 2, and {longest:.0f} s for the longest of three shards"
        yield Row("The same suites, shared out", "under the serial time", times, two < one, f"serial {one:.0f} s")
        each = _journal_seconds(folder / "journal", serial.findings, items) / items
        what = f"Keeping {items * FINDINGS_EACH:,} findings on disk as they come"
        yield Row(what, "under 10 ms an item", f"{each * 1000:.1f} ms an item", each < 0.01)


def _gist(run):
    return {(identity(finding), finding.status, finding.message) for finding in run.findings}


def _journal_seconds(folder, findings, items):
    spent = 0.0
    with closing(Journal(folder, {}, list(map(str, range(items))))) as journal:
        journal.begin("", {})
        for item in range(items):
            time.sleep(ITEM_SECONDS)
            start = time.perf_counter()
            journal.add(str(item), [findings[(item * FINDINGS_EACH + n) % len(findings)] for n in range(FINDINGS_EACH)])
            spent += time.perf_counter() - start
    return spent
