"""Less usual graphs, each run on onnxruntime before and after."""

import numpy as np
import pytest

from opassay.data.model_file import KEEP_FP32, graphs_of
from opassay_fusions import activation_scaling, glu, rope, rope_tables_fp32
from opassay_suites.graphs import ACTIVATIONS, angles, graph, weights
from opassay_suites.rope_fusion import BODIES, BY_HALF_TABLE, NEIGHBOURS
from tests.corpus.fusions import on_onnxruntime

LLAMA = BODIES["llama"].format(x="x", y="y")
HALF, FULL = angles(5, 8), np.tile(angles(5, 8), 2)
STORED = {"cos": np.cos(FULL), "sin": np.sin(FULL)}
X = "(float[2, 3, 5, 8] x) => (float[2, 3, 5, 8] y)"


def assert_fires(rewrite, model, times, **feeds):
    result, account = rewrite.accounted(model)
    assert account.fired.total() == times, account.refused
    for info in model.graph.input:
        shape = [d.dim_value or 1 for d in info.type.tensor_type.shape.dim]
        feeds.setdefault(info.name, np.random.default_rng(len(feeds)).standard_normal(shape, np.float32))
    for got, want in zip(on_onnxruntime(result, feeds), on_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("signature", "body", "constants"),
    [
        ("(float[6, 5, 8] x) => (float[6, 5, 8] y)", LLAMA, STORED),
        ("(float[5, 8] x) => (float[5, 8] y)", LLAMA, STORED),
        ("(float[2, 3, length, 8] x) => (float[2, 3, 5, 8] y)", LLAMA, STORED),
        (X, LLAMA, {name: table * np.arange(1, 4)[:, None, None] for name, table in STORED.items()}),
        (X, LLAMA.replace("Neg(b)", "Identity(b)"), STORED | {"sin": np.sin(FULL) * np.repeat([-1, 1], 4)}),
        (
            X,
            f"{NEIGHBOURS.format(x='x')}  {BY_HALF_TABLE}  y = Concat<axis = -1>(first, second)",
            {"cos": np.cos(HALF), "sin": np.sin(HALF)},
        ),
        (
            "(float[2, 3, 5, 8] x, float[5, 4] c, float[5, 4] s) => (float[2, 3, 5, 8] y)",
            f"cos = Tile(c, twice)  sin = Concat<axis = 1>(s, s)  {LLAMA}",
            {"twice": [1, 2]},
        ),
    ],
    ids=["3-D", "2-D", "stretched by its tables", "a table per head", "signed sine", "deepseek", "doubled inputs"],
)
def test_rope(signature, body, constants):
    assert_fires(rope, graph(signature, body, **constants), 1)


def test_equal_numbers_in_other_shapes_are_other_tables():
    body = f"p = Mul(t, u)  q = Mul(t, v)  r = Concat<axis = -1>(p, q)  cos = Cos(r)  sin = Sin(r)  {LLAMA}"
    rates = np.array([1.0, 2.0])
    signature = "(float[2, 2, 2] x, float[2, 2, 1] t) => (float[2, 2, 2] y)"
    assert_fires(rope, graph(signature, body, u=rates[:, None, None], v=rates[None, :, None]), 0)


def test_glu_inside_a_branch_and_with_a_type_read_from_a_half():
    inner = f"g, up = Split<axis = -1, num_outputs = 2>(x)  {ACTIVATIONS['silu']}  a = Mul(act, up)"
    body = f"""y = If(flag) <then_branch = t () => (float[4, 4] a) {{ {inner} }},
        else_branch = e () => (float[4, 4] b) {{ b = MatMul(x, w) }}>"""
    model = graph("(float[4, 8] x, bool flag) => (float[4, 4] y)", f"v = Identity(w)  {body}", w=weights(8, 4))
    assert_fires(glu, model, 1, flag=np.array(True))
    body = "g, up = Split<axis = -1, num_outputs = 2>(x)  k = CastLike(one, g)  z = Mul(g, k)  s = Sigmoid(z)"
    assert_fires(glu, graph("(float[4, 8] x) => (float[4, 4] y)", f"{body}  p = Mul(s, up)  y = Mul(g, p)"), 1)


def test_scaling_leaves_an_operand_of_unknown_type():
    body = """r = If(flag) <then_branch = t () => (float[4, 4] a) { a = Neg(x) },
        else_branch = e () => (float[4, 4] b) { b = Abs(x) }>  h = MatMul(x, w)  y = Add(r, h)"""
    model = graph("(float[4, 4] x, bool flag) => (float[4, 4] y)", body, w=weights(4, 4))
    assert_fires(activation_scaling, model, 1, flag=np.array(True))


def test_marks_go_into_branches_and_not_along_a_type():
    body = """x = Relu(hidden)  size = Abs(angle)
        c = If(flag) <then_branch = t () => (float[1, 5, 4] a) { a = Cos(size) },
                      else_branch = e () => (float[1, 5, 4] b) { b = Cos(angle) }>
        cos = CastLike(c, x)  y = RotaryEmbedding(x, cos, cos)"""
    signature = "(float[1, 3, 5, 8] hidden, float[1, 5, 4] angle, bool flag) => (float[1, 3, 5, 8] y)"
    nodes = (n for g in graphs_of(rope_tables_fp32(graph(signature, body, 23)).graph) for n in g.node)
    assert {n.output[0] for n in nodes if any(e.key == KEEP_FP32 for e in n.metadata_props)} == {
        "size",
        "a",
        "b",
        "c",
        "cos",
    }
