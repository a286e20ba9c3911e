"""The `glu` pass: what it must fuse, and what it must leave."""

from functools import partial
from itertools import product

import numpy as np
from onnx import ModelProto

import opassay as oa
from opassay_fusions import glu
from opassay_suites.faults import glu_passes as faults
from opassay_suites.graphs import ACTIVATIONS, graph, named, weights

case = partial(oa.fusion_case, glu, makes="Glu")
HALVED = "(float[4, 6, 8] x) => (float[4, 6, 4] y)"
SPLIT = "Split<axis = -1, num_outputs = 2>(x)"
GPT_OSS = """capped = Min(g, high)  clamped = Clip(up, low, high)  z = Mul(capped, alpha)  s = Sigmoid(z)
    act = Mul(capped, s)  shifted = Add(clamped, one)  y = Mul(shifted, act)"""
SWIGLU = f"{ACTIVATIONS['silu']}  y = Mul(act, up)"
WOVEN = f"g = Slice(x, i0, end, last, i2)  up = Slice(x, i1, end, last, i2)  {GPT_OSS}"


def wide() -> dict[str, np.ndarray]:
    """Wide enough to reach GPT-OSS's clamps."""
    return {"x": 5 * np.random.default_rng(0).standard_normal((4, 6, 8), np.float32)}


def projected(formula: str) -> ModelProto:
    body = f"g = MatMul(x, to_gate)  up = MatMul(x, to_up)  {formula}"
    return graph(HALVED, body, to_gate=weights(8, 4), to_up=weights(8, 4, seed=1))


def gating(body: str, rows: int, width: int, apart: bool = False) -> ModelProto:
    """At any size. With `apart`, the gate and the values are two inputs."""
    inputs = f"float[{rows}, {width}] g, float[{rows}, {width}] up" if apart else f"float[{rows}, {2 * width}] x"
    return graph(f"({inputs}) => (float[{rows}, {width}] y)", body)


# The other cases try every near miss, so a few do for each of these.
for activation, gate, order in product(("silu", "gelu", "gelu_tanh"), ("first", "second"), ("act_up", "up_act")):
    halves, factors = "g, up" if gate == "first" else "up, g", order.replace("_", ", ")
    text = f"{halves} = {SPLIT}  {ACTIVATIONS[activation]}  y = Mul({factors})"
    build = partial(graph, HALVED, text)
    case(near_misses=7, backends=["onnxruntime" if order == "act_up" else "torch"])(
        named(f"fuse_{activation}_{gate}_{order}", build)
    )

for activation in ("silu", "gelu", "gelu_tanh"):
    build = partial(projected, f"{ACTIVATIONS[activation]}  y = Mul(act, up)")
    case(near_misses=20)(named(f"fuse_{activation}_projections", build))


@case(
    dtypes=["fp32", "fp16"],
    full_models={
        "flux2_klein": partial(gating, f"g, up = {SPLIT}  {SWIGLU}", 512, 9216),
        "llama3_8b": partial(gating, SWIGLU, 512, 14336, apart=True),
    },
    faults=[
        faults.swapped_halves,
        faults.any_axis,
        faults.any_second_factor,
        faults.any_beta,
        faults.drops_what_others_use,
        faults.dead_pattern,
    ],
)
def fuse_swish() -> ModelProto:
    return graph(HALVED, f"g, up = {SPLIT}  z = Mul(g, one)  s = Sigmoid(z)  act = Mul(g, s)  y = Mul(act, up)")


@case(faults=[faults.swapped_gelus])
def fuse_gelu_by_erf() -> ModelProto:
    slices = "up = Slice(x, i0, middle, last)  g = Slice(x, middle, end, last)"
    return graph(HALVED, f"{slices}  {ACTIVATIONS['gelu_by_erf']}  y = Mul(up, act)", middle=[4])


@case()
def fuse_gelu_by_tanh() -> ModelProto:
    body = f"g, up = Split<axis = 2>(x, lengths)  {ACTIVATIONS['gelu_by_tanh']}  y = Mul(act, up)"
    return graph(HALVED, body, opset=13, lengths=[4, 4])


@case()
def fuse_run_time_lengths() -> ModelProto:
    """As FLUX.2 is exported, with a dynamic batch."""
    lengths = "shape = Shape(x)  width = Gather(shape, last)  d = Div(width, i2)  lengths = Concat<axis = 0>(d, d)"
    body = f"{lengths}  g, up = Split<axis = -1>(x, lengths)  {ACTIVATIONS['silu']}  y = Mul(act, up)"
    return graph("(float[batch, 6, 8] x) => (float[batch, 6, 4] y)", body)


@case(faults=[faults.changed_output_type])
def fuse_fp16_by_fp32() -> ModelProto:
    body = f"g, up = {SPLIT}  {ACTIVATIONS['silu']}  a = Cast<to = 1>(act)  b = Cast<to = 1>(up)  y = Mul(a, b)"
    return graph("(float16[4, 6, 8] x) => (float[4, 6, 4] y)", body)


@case(
    inputs=wide,
    faults=[faults.contiguous_halves, faults.alpha_of_one, faults.no_plus_one, faults.no_clamp],
    full_models={"gpt_oss_20b": partial(gating, WOVEN, 1024, 2880)},
)
def fuse_gpt_oss() -> ModelProto:
    return graph(HALVED, WOVEN)


@case(inputs=wide, near_misses=20)
def fuse_gpt_oss_projections() -> ModelProto:
    return projected(GPT_OSS)


@case(fires=0, backends=[], near_misses=0, faults=[faults.any_lengths])
def leave_unequal_lengths() -> ModelProto:
    body = f"g, up = Split<axis = -1>(x, lengths)  {ACTIVATIONS['silu']}  y = Mul(act, up)"
    return graph("(float[4, 8] x) => (float[4, 7] y)", body, lengths=[1, 7])


@case(
    fires=0,
    backends=[],
    near_misses=0,
    inputs=lambda: wide() | {"lengths": np.array([4, 4])},
    faults=[faults.any_lengths],
)
def leave_unprovable_lengths() -> ModelProto:
    body = f"g, up = Split<axis = -1>(x, lengths)  {ACTIVATIONS['silu']}  y = Mul(act, up)"
    return graph("(float[4, 6, 8] x, int64[2] lengths) => (float[4, 6, n] y)", body)
