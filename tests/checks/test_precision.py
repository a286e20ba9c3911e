import numpy as np
import pytest
import torch

from opassay.checks.precision import check_precision
from opassay.oracle.formats import FP16
from tests.corpus.graphs import check

# Squares overflow fp16, and the norm then turns infinity into zeros, not NaN.
RMS_NORM = """g (float[4, 64] x) => (float[4, 64] y) <int64[1] axes = {-1}> {
    [square] s = Mul(x, x)  m = ReduceMean(s, axes)  r = Sqrt(m)  y = Div(x, r) }"""


def activations(size):
    return {"x": np.random.default_rng(0).standard_normal((4, 64), np.float32) * size}


@pytest.mark.parametrize("name", ["onnxruntime", "openvino", "torch"])
def test_overflow_fails_precision_and_not_accuracy(backend, onnx_file, name):
    accuracy, precision = check(onnx_file(RMS_NORM), backend(name), activations(300), dtype="fp16")
    assert (precision.check, precision.status) == ("precision", "fail")
    # On some processors OpenVINO answers a request for fp16 in bf16.
    assert accuracy.status != "fail" or "computed in bf16" in accuracy.evidence["fallback"]
    assert "'square' (Mul) is the first to overflow" in str(precision)


def test_the_backend_that_hides_overflow_is_reported(backend, onnx_file):
    accuracy, precision = check(onnx_file(RMS_NORM), backend("onnxruntime"), activations(300), dtype="fp16")
    assert precision.evidence["backend_cosine"] > 0.9999
    assert precision.evidence["emulated"]
    assert "mostly in fp32" in str(accuracy)


def test_range_and_target_decide(backend, onnx_file):
    def status(size, **options):
        return check(onnx_file(RMS_NORM), backend("torch"), activations(size), **options)[1].status

    assert status(1, dtype="fp16") == status(300, dtype="bf16") == "pass"
    assert status(1, dtype="bf16", min_cosine=0.9999999) == "fail"


@pytest.mark.parametrize("row", [[0, 0], [-1, -1], [1, np.inf], [np.nan, 1]])
def test_one_bad_row_fails(row):
    actual = np.ones((100, 2))
    actual[50] = row
    assert check_precision({"y": actual}, {"y": torch.ones(100, 2).double()}, FP16, 0.999).status == "fail"


def test_scale_counts_and_a_row_that_only_underflows_does_not():
    truth = torch.ones(100, 2).double()
    truth[50] = 1e-9
    rounded = truth.half().numpy()
    assert check_precision({"y": rounded}, {"y": truth}, FP16, 0.999).status == "pass"
    assert "0.5 times as large" in check_precision({"y": rounded / 2}, {"y": truth}, FP16, 0.999).message


def test_an_overflow_that_moves_a_result_only_a_little_is_still_honest(backend, onnx_file):
    text = RMS_NORM.replace("y = Div(x, r)", "n = Div(x, r)  y = Add(n, offset)")
    path = onnx_file(text, offset=np.full(64, 300, np.float32))
    assert check(path, backend("torch"), activations(300), dtype="fp16")[0].status != "fail"


def test_bf16_is_really_used_in_an_opset_that_lacks_it(backend, onnx_file):
    text = "g (float[4, 64] x) => (float[4, 64] y) <float k = {1000}> { a = Mul(x, k)  y = Sin(a) }"
    precision = check(onnx_file(text, opsets='"": 11'), backend("torch"), dtype="bf16")[1]
    assert precision.status == "fail"


def test_an_operator_that_stays_in_fp32_is_never_passed(backend, onnx_file):
    text = "g (float[4, 64] x) => (float[4, 64] y) { y = Shrink(x) }"
    findings = check(onnx_file(text), backend("torch"), dtype="bf16")
    assert [finding.status for finding in findings] == ["inconclusive"] * 2
    assert "Shrink could not be converted" in findings[1].message
