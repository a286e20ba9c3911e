"""Points the near-miss generator at onnxruntime's optimiser: `opassay run suites/onnxruntime_optimiser.py`.

Every graph here is one that onnxruntime fuses rightly. The failures are onnxruntime's own, on graphs next to them,
which is why this suite is not among the built-in ones.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

import onnx
from onnx import ModelProto

import opassay as oa
from opassay_suites.graphs import ACTIVATIONS, graph, weights


def optimiser(model: ModelProto) -> ModelProto:
    """A model that onnxruntime cannot even load, for want of a kernel, comes back as it is."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    def load(level: ort.GraphOptimizationLevel, saved: str = "") -> None:
        options = ort.SessionOptions()
        options.graph_optimization_level, options.optimized_model_filepath, options.log_severity_level = level, saved, 4
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    try:
        load(ort.GraphOptimizationLevel.ORT_DISABLE_ALL)
    except Exception:
        return model
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "optimised.onnx"
        load(ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED, str(path))
        return onnx.load(path)


case = partial(oa.fusion_case, optimiser, backends=[])
# Axes of equal size, so that a near miss on another axis is still a valid graph.
SQUARE = "(float[8, 8, 8] x) => (float[8, 8, 8] y)"
MATRICES = "(float[8, 8, 8] a, float[8, 8, 8] b) => (float[8, 8, 8] y)"
NORM = {"two": 2.0, "epsilon": 1e-5, "gain": 1 + weights(8), "bias": weights(8, seed=1)}
BY_RMS = """square = Pow({0}, two)  power = ReduceMean<axes = [-1]>(square)  padded = Add(power, epsilon)
    size = Sqrt(padded)  unit = Div({0}, size)"""


@case(makes="LayerNormalization")
def layer_norm() -> ModelProto:
    body = f"""mean = ReduceMean<axes = [-1]>(x)  d = Sub(x, mean)  {BY_RMS.format("d")}
        z = Mul(unit, gain)  y = Add(z, bias)"""
    return graph(SQUARE, body, 17, **NORM)


@case(makes="SimplifiedLayerNormalization")
def rms_norm() -> ModelProto:
    return graph(SQUARE, f"{BY_RMS.format('x')}  y = Mul(unit, gain)", 17, **NORM)


@case(makes="FusedMatMul")
def transpose_matmul() -> ModelProto:
    return graph(MATRICES, "t = Transpose<perm = [0, 2, 1]>(a)  y = MatMul(t, b)")


@case(makes="FusedMatMul")
def scaled_matmul() -> ModelProto:
    return graph(MATRICES, "p = MatMul(a, b)  y = Div(p, three)")


@case()
def div_mul() -> ModelProto:
    return graph(MATRICES, "r = Div(one, a)  y = Mul(r, b)")


@case(makes="Gelu")
def gelu() -> ModelProto:
    return graph("(float[8, 8, 8] g) => (float[8, 8, 8] act)", ACTIVATIONS["gelu_by_erf"], 17)


@case(makes="QuickGelu")
def quick_gelu() -> ModelProto:
    return graph(SQUARE, "z = Mul(x, alpha)  s = Sigmoid(z)  y = Mul(x, s)")


@case(makes="Gemm")
def matmul_add() -> ModelProto:
    return graph("(float[8, 8] x) => (float[8, 8] y)", "p = MatMul(x, w)  y = Add(p, bias)", w=weights(8, 8), **NORM)
