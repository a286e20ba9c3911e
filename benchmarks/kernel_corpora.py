"""Wrong kernels caught, right kernels flagged, and the time that a verdict takes."""

import statistics
import time

import opassay as oa
from benchmarks import peers
from benchmarks.rows import Row
from opassay.runners.function import flatten_outputs
from tests.corpus import kernel_corpus, more_kernels


def peer_flags(entry):
    got, want = (flatten_outputs(f(*entry.make_inputs())) for f in (entry.candidate, entry.reference))
    arrays = [[x.detach().double().numpy() for x in xs] for xs in (got, want)]
    return {"assert_close": peers.assert_close(got, want), "Polygraphy": peers.polygraphy(*arrays)}


def score(title, entries):
    flags, seconds, statuses = {}, [], {}
    for entry in entries:
        theirs = peer_flags(entry)
        start = time.perf_counter()
        result = oa.check(entry.candidate, entry.reference, *entry.make_inputs(), domains=entry.domains)
        seconds.append(time.perf_counter() - start)
        statuses[entry.name] = result.status
        flags[entry.name] = theirs | {"opassay": result.status == "fail"}
    right, wrong = ([e.name for e in entries if e.correct is correct] for correct in (True, False))

    def count(names, tool):
        return sum(flags[name][tool] for name in names)

    def summary(tool):
        return f"catches {count(wrong, tool)} of {len(wrong)} wrong, flags {count(right, tool)} of {len(right)} right"

    details = {
        "missed": [name for name in wrong if statuses[name] != "fail"],
        "not passed": [name for name in right if statuses[name] != "pass"],
    }
    met = count(wrong, "opassay") >= 0.97 * len(wrong) and not count(right, "opassay")
    theirs = "; ".join(f"{tool} {summary(tool)}" for tool in ("assert_close", "Polygraphy"))
    yield Row(title, "97% of wrong, no right", summary("opassay"), met, theirs, details)
    median = statistics.median(seconds)
    passing = statistics.median(t for t, e in zip(seconds, entries, strict=True) if e.correct)
    measured = f"{median:.2f} s; {passing:.2f} s for a right kernel; slowest {max(seconds):.1f} s"
    yield Row(f"{title}, median time", "under 0.5 s", measured, median < 0.5)


def measure():
    yield from score("Kernel corpus", kernel_corpus.ENTRIES)
    yield from score("Second kernel corpus", more_kernels.ENTRIES)
