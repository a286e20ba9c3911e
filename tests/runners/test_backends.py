import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from opassay.runners import backends
from tests.corpus.graphs import check

NEGATE = "g (float[4] x) => (float[4] y) { y = Neg(x) }"
X = np.float32([1, 2, 3, 4])


@pytest.fixture
def faulty(monkeypatch):
    def start(name, timeout=60):
        monkeypatch.setattr(backends, "entry_points", lambda group: {"faulty": f"tests.runners.{name}"})
        return closing(backends.Backend("faulty", timeout))

    return start


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        ("Honest", "pass", "Within budget"),
        ("Raises", "fail", "lost the device"),
        ("WrongDtype", "fail", "should be float32"),
        ("WrongShape", "fail", "should have [4]"),
        ("FallsBack", "inconclusive", "It ran on the CPU"),
    ],
)
def test_planted_faults(faulty, onnx_file, name, status, text):
    with faulty(f"faulty:{name}") as runner:
        (finding,) = check(onnx_file(NEGATE), runner)
    assert finding.status == status
    assert text in finding.message


def test_a_crash_is_a_finding_and_the_next_model_runs(faulty, onnx_file):
    with faulty("faulty:CrashesOnPositive") as runner:
        crashed, next_one = (check(onnx_file(NEGATE), runner, {"x": x})[0] for x in (X, -X))
    assert (crashed.status, next_one.status) == ("fail", "pass")
    assert "SIGSEGV" in crashed.message
    assert "faulty.py" in crashed.evidence["log"]


def test_a_hang_is_a_finding(faulty, onnx_file):
    with faulty("faulty:Hangs", timeout=0.5) as runner:
        (finding,) = check(onnx_file(NEGATE), runner)
    assert (finding.status, finding.evidence["fault"]) == ("fail", "hang")


def test_a_backend_that_cannot_be_imported(faulty):
    with faulty("absent:Runner") as runner, pytest.raises(backends.NotInstalled, match="not usable"):
        runner.require()


@pytest.mark.parametrize("name", ["onnxruntime", "openvino", "torch"])
def test_a_missing_device_is_an_error(backend, onnx_file, name):
    (finding,) = check(onnx_file(NEGATE), backend(name), provider="Abacus")
    assert finding.status == "error"
    assert "Choose" in finding.message


def test_onnxruntime_profile_shows_fallback(backend):
    backend("onnxruntime")
    from opassay.runners.ort import Refusal, placement_of

    cuda, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    product = {"provider": cuda, "op_name": "MatMul", "output_type_shape": [{"float": [64, 64]}]}
    shape = {"provider": cpu, "op_name": "Concat", "output_type_shape": [{"int64": [4]}]}
    stray = product | {"provider": cpu, "op_name": "Det"}
    assert placement_of([product, shape], cuda).fallback is None
    assert "1 of 3 nodes fell back to the CPU (Det)" in placement_of([product, shape, stray], cuda).fallback
    with pytest.raises(Refusal, match="took none"):
        placement_of([stray, shape], cuda)


def test_openvino_does_not_pass_float64_that_it_computes_in_float32(backend, onnx_file):
    path = onnx_file(NEGATE.replace("float", "double"))
    (finding,) = check(path, backend("openvino"), {"x": X.astype(np.float64)})
    assert finding.status == "inconclusive"
    assert "computed in fp32" in finding.message


def test_the_runtimes_load_without_torch_or_telemetry(backend):
    backend("onnxruntime"), backend("openvino")
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; import opassay.runners.host, opassay.runners.ort, opassay.runners.ov;"
        "print([name for name, module in sys.modules.items() if module and ('telemetry' in name or name == 'torch')])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
