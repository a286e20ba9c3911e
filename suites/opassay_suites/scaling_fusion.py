"""The `activation-scaling` pass, alone and after `glu`."""

from functools import partial

import numpy as np
from onnx import ModelProto

import opassay as oa
from opassay_fusions import activation_scaling, glu
from opassay_suites.faults import glu_passes as faults
from opassay_suites.graphs import ACTIVATIONS, graph, in_turn, weights

case = partial(oa.fusion_case, activation_scaling, near_misses=60)
# The faults keep no account of their patterns. Counted like them, by what changed, only their results give them away.
beside_faults = partial(oa.fusion_case, in_turn(activation_scaling, name="scaling"), near_misses=60)
SIGNATURE = "(float[6, 16] x) => (float[6, 16] y)"
RMS_NORM = "h = MatMul(x, w)  y = RMSNormalization<epsilon = 0.000001>(h, gain)"


def sized(size: float, dtype: type = np.float32) -> dict[str, np.ndarray]:
    return {"x": (size * np.random.default_rng(1).standard_normal((6, 16))).astype(dtype)}


@case(fires=2, inputs=partial(sized, 300, np.float16))
def scale_fp16_overflow() -> ModelProto:
    """The product reaches 250,000, so without the pass the result is NaN."""
    w, gain = (300 * weights(16, 16)).astype(np.float16), np.ones(16, np.float16)
    return graph(SIGNATURE.replace("float", "float16"), RMS_NORM, 23, w=w, gain=gain)


@beside_faults(inputs=partial(sized, 1e-3), faults=[faults.epsilon_unchanged])
def scale_tiny_inputs() -> ModelProto:
    return graph(SIGNATURE, RMS_NORM, 23, w=weights(16, 16), gain=np.ones(16))


@case(inputs=partial(sized, 300), dtypes=["fp32", "fp16"])
def scale_residual_and_spelled_norm() -> ModelProto:
    body = """h = MatMul(x, w)  r = Add(h, x)  square = Pow(r, two)  mean = ReduceMean(square, last)
        padded = Add(mean, epsilon)  size = Sqrt(padded)  inverse = Reciprocal(size)  y = Mul(r, inverse)"""
    return graph(SIGNATURE, body, w=300 * weights(16, 16), two=2.0, epsilon=1e-6)


def feed_forward() -> ModelProto:
    body = f"""h = MatMul(x, w)  biased = Add(h, bias)  g, up = Split<axis = -1, num_outputs = 2>(biased)
        {ACTIVATIONS["silu"]}  gated = Mul(act, up)  y = MatMul(gated, down)"""
    return graph(SIGNATURE, body, w=weights(16, 8), bias=weights(8), down=weights(4, 16))


@beside_faults(faults=[faults.unscaled_bias, faults.scale_through_the_activation])
def scale_feed_forward() -> ModelProto:
    return feed_forward()


@oa.fusion_case(
    in_turn(glu, activation_scaling, name="glu_then_scaling"),
    makes="Glu",
    dtypes=["fp16"],
    near_misses=20,
    faults=[faults.scaling_before_fusion],
)
def scale_after_fusing() -> ModelProto:
    return feed_forward()
