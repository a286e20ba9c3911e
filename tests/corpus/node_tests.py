"""ONNX's own node tests, run on the truth."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from opassay.data.model_file import Model
from opassay.oracle.ensemble import Ensemble
from opassay.oracle.graph.interpreter import Interpreter
from opassay.oracle.graph.types import to_array

# Why the truth does not reproduce a test, by a pattern of its name.
EXCEPTIONS = {
    "bernoulli|training_dropout": "It draws random numbers, so it has no truth.",
    "image_decoder": "ImageDecoder needs Pillow, which opassay does not depend on.",
    "scan_sum": "Scan of opset 8, with its batch axis, is not implemented.",
    "dft_inverse": "The expected values carry fp32 rounding error above the test's tolerance.",
    "dynamicquantizelinear_expanded": "An exact tie, which fp32 and float64 round in different directions.",
    "(logsoftmax_small_log_probability|sce_small_loss)_float64": (
        "It wants log(1 + x) exact for x below float64's last bit."
    ),
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the overhang of ceil_mode as padding. onnxruntime does not, and agrees with the truth."
    ),
}


def reason_for(name):
    return next((reason for pattern, reason in EXCEPTIONS.items() if re.match(f"test_({pattern})", name)), None)


def numeric_cases():
    """(name, model, feeds, expected, rtol, atol) of each test whose inputs and outputs are numeric tensors."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        graph = case.model.graph
        elements = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
        if onnx.TensorProto.UNDEFINED in elements or onnx.TensorProto.STRING in elements:
            continue
        inputs, outputs = ([as_array(x) for x in arrays] for arrays in case.data_sets[0])
        feeds = {info.name: x for info, x in zip(graph.input, inputs, strict=True)}
        yield case.name, Model(Path("node.onnx"), case.model), feeds, outputs, case.rtol, case.atol


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def truth(model, feeds):
    outputs = Interpreter(model, Ensemble()).run(feeds)
    return [to_array(y.value.truth, y.element) for y in outputs]


def disagreement(model, feeds, expected, rtol, atol):
    """Why the truth, rounded to the declared type, fails a test under the test's own tolerance; or None."""
    try:
        outputs = truth(model, feeds)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return mismatch(outputs, expected, rtol, atol)


def mismatch(outputs, expected, rtol, atol):
    for got, want in zip(outputs, expected, strict=True):
        if got.shape != want.shape or got.dtype != want.dtype:
            return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        if "float" in want.dtype.name or want.dtype.kind == "c":
            # ONNX's own runner allows bfloat16 two ulps.
            tolerance = max(rtol, 2**-6) if want.dtype.name == "bfloat16" else rtol
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            close = np.isclose(got.astype(wide), want.astype(wide), tolerance, atol, equal_nan=True)
        else:
            close = got == want
        if not close.all():
            return f"{int((~close).sum())} of {close.size} {want.dtype} values differ"
    return None
