from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from opassay.data.errors import UsageError
from opassay.data.model_file import KEEP_FP32
from opassay_fusions import onnx_to_zhigh, zhigh_to_onnx
from opassay_fusions.nnpa import simulator
from opassay_suites.graphs import graph, weights
from opassay_suites.nnpa_placement import light_operators
from tests.corpus.placements import BOTH, ROBERTA, judged, on_device, placed, reason, summary, tokens

IMAGE, STEPS = "float[n, 2, 7, 7] x", "float[t, n, 3] x"
CONSTANTS = {"w": weights(8, 8), "row": weights(8), "row2": weights(1, 8), "stack": weights(1, 8, 8)}
CONSTANTS |= {"k": weights(2, 2, 3, 3), "k2": weights(2, 2, 2, 2), "split": weights(2, 1, 3, 3)}
CONSTANTS |= {"g": weights(1, 9, 3), "l": weights(1, 12, 3), "lengths": np.int32([1, 1])}


def model_of(inputs, body, opset=20):
    model = graph(f"({inputs}) => (y)", body, opset, **CONSTANTS)
    return onnx.shape_inference.infer_shapes(model)


def zhigh(model):
    return Counter(node.op_type for node in model.graph.node if node.domain == "zhigh")


@pytest.mark.parametrize(
    ("inputs", "body", "why"),
    [
        ("float[n, 8] x, float[m, 8] z", "y = Add(x, z)", "[n, 8] and [m, 8] are not provably one shape"),
        ("float[?, 8] x, float[?, 8] z", "y = Mul(x, z)", "not provably one shape"),
        ("float[4, 8] x", "y = Sub(x, row)", "does not broadcast"),
        ("float[8] x", "y = Max(x, x, x)", "takes 2 operands"),
        ("double[8] x", "y = Exp(x)", "computes in double"),
        ("bfloat16[8] x", "y = Exp(x)", "computes in bfloat16"),
        ("float x", "y = Exp(x)", "rank 0"),
        ("float[1, 1, 1, 1, 8] x", "y = MatMul(x, w)", "rank 5"),
        ("float[32769, 8] x", "y = MatMul(x, w)", "dimension of 32,769"),
        ("float[256, 129, 1, 8] x", "y = Softmax(x)", "dimension of 33,024"),
        ("float[0, 8] x", "y = Tanh(x)", "dimension of 0"),
        ("float[32768, 33, 1, 1] x", "y = Tanh(x)", "4.1 GiB in sticks"),
        ("float[8] x", "y = Gelu(x)", "z16 has no Gelu"),
        ("float[4, 8] x", "y = Softmax<axis = 0>(x)", "axis 0"),
        ("float[n, 4, 8] x", "y = MatMul(x, stack)", "one batch"),
        ("float[n, 4, 8] x, float[m, 8, 4] z", "y = MatMul(x, z)", "one batch"),
        ("float[4, 8] x", "y = Gemm<alpha = 2.0>(x, w)", "alpha and beta are 2 and 1"),
        ("float[4, 8] x, float[4, 1] z", "y = Gemm(x, w, z)", "neither a row"),
        ("float[8] x", "y = Tanh(row)", "at compile time"),
        (IMAGE, "y = Conv<group = 2>(x, split)", "2 groups"),
        (IMAGE, "y = Conv<dilations = [2, 1]>(x, k)", "dilated"),
        (IMAGE, "y = Conv<strides = [14, 1]>(x, k)", "up to 13"),
        (IMAGE, "y = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(x)", "ceil_mode"),
        (IMAGE, "y = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(x)", "SAME_UPPER"),
        (IMAGE, "y, at = MaxPool<kernel_shape = [2, 2]>(x)", "first output"),
        (IMAGE, "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x)", "counts"),
        ("float[1, 2, h, 7] x", "y = GlobalAveragePool(x)", "fixed size"),
        (IMAGE, "y = ReduceMean(x, last)", "whole image"),
        (STEPS, "y = GRU<hidden_size = 3>(x, g, g)", "linear_before_reset = 1"),
        (STEPS, 'y = LSTM<hidden_size = 3>(x, l, l, "", lengths)', "sequence lengths"),
        (STEPS, "y = LSTM<hidden_size = 3, clip = 1.0>(x, l, l)", "does not clip"),
    ],
)
def test_what_stays_on_the_cpu_and_why(inputs, body, why):
    model = ir.from_proto(model_of(inputs, body))
    assert not onnx_to_zhigh.run(model, **onnx_to_zhigh.options).fired
    assert why in reason(ir.to_proto(model), "y")


@pytest.mark.parametrize(
    ("inputs", "body", "opset", "made"),
    [
        ("float[n, 8] x", "p = MatMul(x, w)  y = Add(row2, p)", 20, "MatMul"),
        ("float[n, 3, s, 8] x", "p = MatMul(x, w)  y = Add(p, row)", 9, "MatMul"),
        ("float[n, 8] x", "p = MatMul(x, w)  q = Add(p, row)  y = Div(q, p)", 20, "MatMul Div"),
        (
            "float[n, 2, s, 8] x",
            "s = Softmax(x)  p = MatMul(x, w)  q = Add(p, row)  y = Div(q, s)",
            20,
            "Softmax MatMul Div",
        ),
        ("float[8, n] x", "y = Gemm<transA = 1, transB = 1>(x, w, row)", 9, "MatMul"),
        ("float[n, 8] x", "y = Gemm(x, w, x)", 20, "MatMul Add"),
        ("float[n, 2, s, 8] x", "p = Softmax<axis = 3>(x)  y = Log(p)", 11, "Softmax"),
        ("float16[n, 8] x", "p = Exp(x)  y = LogSoftmax(p)", 20, "Exp Softmax"),
        ("float[n, 2, h, v] x", "c = Conv<pads = [1, 1, 1, 1]>(x, k)  r = Relu(c)  y = Add(r, x)", 20, "Conv2D Add"),
        (IMAGE, "y = Conv<pads = [2, 0, 1, 1], strides = [2, 1]>(x, k)", 10, "Conv2D"),
        (IMAGE, 'y = Conv<auto_pad = "SAME_LOWER">(x, k2)', 20, "Conv2D"),
        (IMAGE, "y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]>(x)", 20, "MaxPool2D"),
        (IMAGE, "y = ReduceMean<axes = [-1, -2]>(x)", 17, "MeanReduce2d"),
        (STEPS, '"", y = LSTM<hidden_size = 3, direction = "reverse">(x, l, l)', 20, "LSTM"),
        ("float[2, 32769] x", "a = Abs(x)  r = Sqrt(a)  y = Gelu(r)", 20, "Sqrt Gelu"),
    ],
)
def test_what_is_placed_keeps_its_meaning_and_is_in_budget(inputs, body, opset, made, tmp_path):
    original = model_of(inputs, body, opset)
    model = placed(original, f"onnx-to-zhigh:z={17 if 'Gelu' in body else 16}")
    assert [n.op_type for n in model.graph.node if n.domain and "tick" not in n.op_type] == made.split()
    onnx.checker.check_model(model, full_check=True)
    assert judged(model, tmp_path, against=original)[0].status == "pass"


def test_nodes_inside_control_flow_are_placed(tmp_path):
    body = """p = MatMul(x, w)  n = Constant<value = int64 {3}>()  go = Constant<value = bool {1}>()
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[4, 8] h) => (bool d, float[4, 8] o)
            { d = Identity(c)  m = MatMul(h, w)  s = Add(m, p)  o = Tanh(s) }>"""
    original = graph("(float[4, 8] x) => (float[4, 8] y)", body, w=weights(8, 8))
    assert on_device(placed(original)) == ["p", "m", "s", "o"]
    assert [finding.status for finding in judged(original, tmp_path)] == ["pass", "pass"]


def test_the_standard_domain_may_go_by_its_long_name():
    model = model_of("float[n, 8] x", "y = Tanh(x)")
    model.opset_import[0].domain = "ai.onnx"
    assert on_device(placed(model)) == ["y"]


def test_conversions_cancel_only_within_a_layout():
    chain = placed(model_of("float[n, 8] x", "t = Tanh(x)  p = MatMul(t, w)  y = Mul(p, x)"))
    assert zhigh(chain) == Counter(["Stick", "Tanh", "StickifiedConstant", "MatMul", "Mul", "Unstick"])
    across = zhigh(placed(model_of(IMAGE, "t = Tanh(x)  c = Conv(t, k)  y = Tanh(c)")))
    assert (across["Stick"], across["Unstick"]) == (2, 2)


def test_a_stick_that_is_unstuck_at_once_goes_with_its_rounding():
    model = placed(model_of("float[n, 8] x", "y = Tanh(x)"))
    stick, tanh, unstick = model.graph.node
    unstick.input[0] = stick.output[0]
    model.graph.node.remove(tanh)
    opened = ir.from_proto(model)
    zhigh_to_onnx.run(opened, inputs=1)
    assert [node.op_type for node in opened.graph] == ["Identity"]


def test_why_each_light_operator_stays():
    _, account = zhigh_to_onnx.accounted(placed(light_operators(), "onnx-to-zhigh"))
    reasons = {entry["node"]: entry["reason"] for entry in account.refused}
    words = {"divided": "slower on the CPU", "shared": "another use", "constant": "for free", "input": "an input"}
    assert reasons.keys() == words.keys() and all(words[name] in reasons[name] for name in words)


def test_taking_one_operator_back_frees_the_one_before():
    body = "a = Abs(x)  b = Neg(x)  c = Neg(a)  p = Add(a, b)  y = Mul(p, c)"
    model = placed(model_of("float[n, 8] x", body))
    assert not zhigh(model) and not model.functions and "taken back" in reason(model, "p")


def test_roberta():
    original = onnx.load(ROBERTA)
    shapes = {"input_ids": (2, 12), "attention_mask": (2, 12)}
    blind, two, one = (
        placed(original, passes) for passes in ("onnx-to-zhigh:analysis=0,zhigh-to-onnx", f"{BOTH}:inputs=2", BOTH)
    )
    assert placed(original) == one == placed(one, "zhigh-to-onnx")
    found = summary(one, **shapes)
    assert found["matmul_share"] == 1 and len(on_device(blind)) < len(on_device(one))
    assert found["conversions"]["count"] < summary(two, **shapes)["conversions"]["count"]
    assert sorted(entry["node"] for entry in found["placement"]) == sorted(node.name for node in original.graph.node)


def test_the_counted_conversions_are_those_that_happen(tmp_path, monkeypatch):
    seen, execute = [], simulator.Simulator._execute

    def spy(self, node, inputs):
        results = execute(self, node, inputs)
        if node.op_type in ("Stick", "Unstick"):
            seen.append((results if node.op_type == "Stick" else inputs)[0].value.pages.nbytes)
        return results

    monkeypatch.setattr(simulator.Simulator, "_execute", spy)
    counted = judged(onnx.load(ROBERTA), tmp_path, tokens(1, 33))[0].evidence["conversions"]
    assert (counted["count"], counted["bytes"], counted["unsized"]) == (len(seen), sum(seen), 0)


def test_a_node_that_is_kept_in_fp32_stays_on_the_cpu():
    model = model_of("float[n, 8] x", "p = MatMul(x, w)  q = Add(p, row)  y = Tanh(q)")
    model.graph.node[0].metadata_props.add(key=KEEP_FP32, value="rope-tables-fp32")
    assert on_device(placed(model)) == ["y"] and "kept in fp32" in reason(placed(model), "p")


def test_other_passes_leave_a_placement_alone():
    model = placed(model_of("float[n, 8] x", "t = Tanh(x)  u = Transpose(t)  y = Transpose(u)"))
    assert on_device(placed(model, "shape-chains")) == ["t"]


@pytest.mark.parametrize("passes", ["onnx-to-zhigh:z=15", "onnx-to-zhigh:analysis=2", "zhigh-to-onnx:inputs=3"])
def test_bad_options(passes):
    with pytest.raises(UsageError, match=f"Write {passes[:-2]}"):
        placed(light_operators(), passes)
