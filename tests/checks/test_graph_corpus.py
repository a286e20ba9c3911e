import json
from importlib.metadata import version

import pytest

from tests.corpus import graphs


@pytest.mark.parametrize(
    ("folder", "name", "guilty"), list(graphs.labelled_runs()), ids=lambda x: getattr(x, "name", str(x))
)
def test_verdict_matches_label(backend, folder, name, guilty):
    runner = backend(name)
    if guilty and version(name) != json.loads((folder / "case.json").read_text())["versions"][name]:
        pytest.skip(f"the fault was labelled on another version of {name}")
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
