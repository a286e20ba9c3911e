"""The `onnx-to-zhigh` and `zhigh-to-onnx` passes, with their results on `nnpa-sim`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

import opassay as oa
from opassay_fusions import onnx_to_zhigh
from opassay_fusions.nnpa.summary import summarise
from opassay_suites.faults import nnpa_passes as faults
from opassay_suites.graphs import graph, weights

# The structure check runs every result on the simulator. Naming it as a backend adds precision and stability.
lowering = partial(oa.fusion_case, onnx_to_zhigh, backends=[], near_misses=7)
# These count unsticks, of which their faults make as many. So it is the device that gives a fault away.
refusing = partial(lowering, makes="Unstick")
placing = faults.in_both_passes("placing")


def normal(**shapes: tuple[int, ...]) -> Callable[[], dict[str, np.ndarray]]:
    return lambda: {name: np.random.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


def on_device(names: str) -> Callable[[ModelProto], None]:
    def verify(model: ModelProto) -> None:
        placed = [e["node"] for e in summarise(ir.from_proto(model), {})["placement"] if e["device"] == "nnpa"]
        assert placed == names.split(), f"the device runs {' '.join(placed)}"

    return verify


@lowering(fires=3, verify=on_device("p q r s y"), faults=[faults.analysis_before_fusing, faults.calls_sub_for_add])
def nnpa_sum_of_projections() -> ModelProto:
    body = "p = MatMul(x, v)  q = Add(p, b)  r = MatMul(x, w)  s = Add(r, b)  y = Add(q, s)"
    return graph(
        "(float[?, ?, 8] x) => (float[?, ?, 8] y)", body, v=weights(8, 8), w=weights(8, 8, seed=1), b=weights(8)
    )


@refusing(inputs=normal(a=(5, 8), b=(1, 8)), faults=[faults.unknowns_are_equal])
def nnpa_unrelated_sizes() -> ModelProto:
    return graph("(float[n, 8] a, float[m, 8] b) => (float[?, 8] y)", "t = Tanh(a)  y = Add(t, b)")


@refusing(faults=[faults.offloads_a_broadcast])
def nnpa_broadcast() -> ModelProto:
    return graph("(float[4, 8] a, float[4, 1] b) => (float[4, 8] y)", "t = Sigmoid(a)  y = Mul(t, b)")


@refusing(fires=0, near_misses=3, faults=[faults.offloads_rank_5])
def nnpa_rank_5() -> ModelProto:
    return graph("(float[2, 2, 2, 2, 2] x) => (float[2, 2, 2, 2, 2] y)", "y = Tanh(x)")


@refusing(inputs=normal(a=(32_768,), b=(32_769,)), near_misses=0, faults=[faults.offloads_32769])
def nnpa_longest_dimension() -> ModelProto:
    return graph("(float[32768] a, float[32769] b) => (float[32768] y, float[32769] z)", "y = Relu(a)  z = Relu(b)")


@refusing(near_misses=0, faults=[faults.follows_hash_order])
def nnpa_long_chain() -> ModelProto:
    """Half of it can be chosen in so many ways that two hash orders agree once in ten thousand times."""
    body = "  ".join(f"t{i + 1} = Tanh(t{i})" for i in range(16))
    return graph("(float[4, 8] t0) => (float[4, 8] t16)", body)


@lowering(fires=8, inputs=normal(x=(2, 3, 9, 9)), faults=[faults.cancels_across_layouts])
def nnpa_convolutions() -> ModelProto:
    body = """t = Tanh(x)  c = Conv<pads = [1, 1, 1, 1]>(t, w, b)  r = Relu(c)  n = BatchNormalization(r, b, b, b, v)
        s = Add(n, r)  m = MaxPool<kernel_shape = [2, 2]>(s)  d = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(m, u)
        a = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(d)  y = GlobalAveragePool(a)"""
    constants = {"w": weights(3, 3, 3, 3), "u": weights(4, 3, 3, 3, seed=1), "b": weights(3), "v": 1 + weights(3) ** 2}
    return graph("(float[n, 3, 9, 9] x) => (float[n, 4, 1, 1] y)", body, 20, **constants)


@lowering(fires=2, inputs=normal(x=(5, 2, 4)))
def nnpa_recurrent() -> ModelProto:
    body = """y, h = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, b)
        z = GRU<hidden_size = 3, linear_before_reset = 1>(h, v, s)"""
    sizes = {"w": (2, 12, 4), "r": (2, 12, 3), "b": (2, 24), "v": (1, 9, 3), "s": (1, 9, 3)}
    constants = {name: weights(*shape) / 2 for name, shape in sizes.items()}
    return graph("(float[t, n, 4] x) => (float[t, 2, n, 3] y, float[2, 1, n, 3] z)", body, 20, **constants)


@lowering(fires=6, backends=["nnpa-sim"], inputs=normal(x=(2, 5, 8)))
def nnpa_attention() -> ModelProto:
    """Its heads are split by sizes that it reads at run time, as in an export."""
    body = """p = MatMul(x, w)  lead = Shape<end = 2>(x)  split = Concat<axis = 0>(lead, heads)  h = Reshape(p, split)
        q = Transpose<perm = [0, 2, 1, 3]>(h)  k = Transpose<perm = [0, 2, 3, 1]>(h)  scores = MatMul(q, k)
        shares = Softmax(scores)  mixed = MatMul(shares, q)  back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        whole = Shape(x)  merged = Reshape(back, whole)  sum = Add(merged, x)  odds = Softmax(sum)  y = Log(odds)"""
    return graph("(float[b, s, 8] x) => (float[b, s, 8] y)", body, w=weights(8, 8), heads=[2, -1])


def light_operators() -> ModelProto:
    """Abs and Neg run on the CPU, so their results have to be stuck."""
    body = """a = Abs(x)  n = Neg(x)  k = Neg(a)  e = Neg(k)  f = Neg(n)  g = Neg(f)  m = MatMul(a, w)
        one_stick = Add(m, n)  two_sticks = Max(k, f)  alone = Relu(g)  divided = Div(m, e)  shared = Mul(m, a)
        constant = Sub(m, c)  input = Min(m, x)"""
    names = ("one_stick", "two_sticks", "alone", "divided", "shared", "constant", "input")
    signature = f"(float[4, 8] x) => ({', '.join(f'float[4, 8] {name}' for name in names)})"
    return graph(signature, body, w=weights(8, 8), c=weights(4, 8))


@oa.fusion_case(
    placing,
    fires=11,
    backends=[],
    near_misses=7,
    verify=on_device("m divided shared constant input"),
    faults=[faults.takes_back_div, faults.takes_back_for_a_shared_stick, faults.takes_back_for_a_constant],
)
def nnpa_one_input_rule() -> ModelProto:
    return light_operators()


@oa.fusion_case(
    faults.in_both_passes("placing_by_two_inputs", inputs=2),
    fires=10,
    backends=[],
    near_misses=0,
    verify=on_device("m one_stick divided shared constant input"),
)
def nnpa_two_input_rule() -> ModelProto:
    return light_operators()
