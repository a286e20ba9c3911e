"""The labelled ONNX cases, and the tiny exports of real architectures."""

from contextlib import ExitStack, closing

import numpy as np

from benchmarks import peers
from benchmarks.rows import Row
from opassay.data.model_file import load_model
from opassay.runners.backends import Backend
from opassay.runners.protocol import Build
from tests.corpus import graphs


def peer_flags(folder, backend):
    """The peers are handed the float64 answer, which their users do not have."""
    feeds, expected = (dict(np.load(folder / name)) for name in ("inputs.npz", "expected.npz"))
    (got,), _ = backend.execute(Build(folder / "model.onnx", "fp32", None), [feeds])
    want = [expected[spec.name] for spec in load_model(folder / "model.onnx").outputs]
    return {"allclose at 1e-3": peers.allclose(got, want), "Polygraphy": peers.polygraphy(got, want)}


def measure():
    with ExitStack() as stack:
        names = ("onnxruntime", "openvino", "torch")
        backends = {name: stack.enter_context(closing(Backend(name, 60))) for name in names}
        runs, statuses = [], {}
        for folder, name, guilty in graphs.labelled_runs():
            status = statuses[f"{folder.name} on {name}"] = graphs.check_folder(folder, backends[name])[0].status
            runs.append((guilty, peer_flags(folder, backends[name]) | {"opassay": status == "fail"}))

        def summary(tool):
            guilty, innocent = ([flags[tool] for label, flags in runs if label is g] for g in (True, False))
            return (
                f"catches {sum(guilty)} of {len(guilty)} guilty, flags {sum(innocent)} of {len(innocent)} innocent runs"
            )

        unsure = [name for name, status in statuses.items() if status == "inconclusive"]
        yield Row(
            "ONNX corpus",
            "every guilty, no innocent",
            f"{summary('opassay')} ({len(unsure)} inconclusive)",
            all(flags["opassay"] == guilty for guilty, flags in runs),
            "; ".join(f"{tool} {summary(tool)}" for tool in ("allclose at 1e-3", "Polygraphy")),
            {"inconclusive": unsure},
        )
        found = {
            f"{folder.name} on {name}": graphs.check_folder(folder, backend)[0]
            for folder in graphs.MODELS
            for name, backend in backends.items()
        }
    passed = sum(finding.status == "pass" for finding in found.values())
    used = {name: finding.evidence.get("score") for name, finding in found.items()}
    measured = f"{passed} of {len(found)} pass, using at most {max(filter(None, used.values())):.0%} of the budget"
    yield Row("Tiny exports on three backends", "all pass", measured, passed == len(found), details=used)
