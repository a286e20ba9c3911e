import json

import numpy as np
import pytest

from opassay.runners.protocol import Build
from tests.corpus import graphs


def reproduces(folder, runner):
    """Whether the backend is as far from the stored answer as the label says. The verdict plays no part."""
    ((got,),), _ = runner.execute(Build(folder / "model.onnx", "fp32", None), [dict(np.load(folder / "inputs.npz"))])
    (expected,) = np.load(folder / "expected.npz").values()
    if expected.dtype.kind != "f":
        return not np.array_equal(got, expected)
    return not np.abs(got - expected).max() < json.loads((folder / "case.json").read_text())["max_abs_error"] / 10


@pytest.mark.parametrize(
    ("folder", "name", "guilty"), list(graphs.labelled_runs()), ids=lambda x: getattr(x, "name", str(x))
)
def test_verdict_matches_label(backend, folder, name, guilty):
    runner = backend(name)
    if guilty and not reproduces(folder, runner):
        pytest.skip(f"this version of {name} does not have the fault on this processor")
    finding = graphs.check_folder(folder, runner)[0]
    assert finding.status in (["fail"] if guilty else ["pass", "inconclusive"]), finding


@pytest.mark.parametrize("folder", graphs.CASES, ids=lambda folder: folder.name)
def test_an_honest_backend_is_never_blamed(backend, folder):
    assert graphs.check_folder(folder, backend("torch"))[0].status in ("pass", "inconclusive")


@pytest.mark.parametrize("name", ["onnxruntime", "openvino", "torch"])
@pytest.mark.parametrize("folder", graphs.MODELS, ids=lambda folder: folder.name)
def test_real_architectures_pass(backend, folder, name):
    assert [finding.status for finding in graphs.check_folder(folder, backend(name))] == ["pass"]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("folder", graphs.MODELS, ids=lambda folder: folder.name)
def test_real_rounding_stays_within_the_modelled_budget(backend, folder, dtype):
    assert graphs.check_folder(folder, backend("torch"), dtype=dtype)[0].status == "pass"
