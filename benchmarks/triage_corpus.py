"""Triage of every case of the ONNX corpus."""

import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.rows import Row
from opassay.runners.backends import Backend
from tests.corpus import graphs, triaging


def measure():
    results, seconds = {}, {}
    with ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backends = {name: stack.enter_context(closing(Backend(name, 60))) for name in ("onnxruntime", "openvino")}
        for backend in backends.values():
            backend.require()
        for folder, name, guilty in graphs.labelled_runs():
            start = time.perf_counter()
            findings = triaging.triage(folder / "model.onnx", backends[name], out, folder / "inputs.npz")
            if guilty:
                seconds[folder.name] = round(time.perf_counter() - start, 2)
                results[folder.name] = triaging.against_label(folder, findings, out)
            else:
                results[f"{folder.name} on {name}"] = {"nothing named": not findings}
    right = sum(all(results[name].values()) for name in seconds)
    blamed = sum(not all(parts.values()) for name, parts in results.items() if name not in seconds)
    yield Row(
        "Triage of the ONNX corpus",
        "nodes, passes and reproducer right in 95%",
        f"{right} of {len(seconds)}; nodes are named in {blamed} of {len(results) - len(seconds)} innocent runs",
        right >= 0.95 * len(seconds) and not blamed,
        details={name: parts for name, parts in results.items() if not all(parts.values())},
    )
    median = statistics.median(seconds.values())
    measured = f"median {median:.2f} s, longest {max(seconds.values()):.1f} s"
    yield Row("The time for each, imports aside", "median under 3 s", measured, median < 3, details=seconds)
