import numpy as np
import pytest

from opassay_fusions import shape_chains
from opassay_fusions.chains import simplified
from opassay_suites.chain_fusion import parsed
from opassay_suites.graphs import graph
from tests.corpus.fusions import chain_outcome, on_onnxruntime


def test_random_chains_keep_their_result_and_settle():
    changed, same, settled = zip(*map(chain_outcome, range(400)), strict=True)
    assert all(same) and all(settled) and sum(changed) > 250


@pytest.mark.parametrize(
    ("shape", "given", "simple"),
    [
        ((3, 1, 4, 1), "R(3,4)", "S(1,3)"),
        ((2, 12), "R(2,3,4) T(0,2,1) R(2,12)", "R(2,3,4) T(0,2,1) R(2,12)"),
        ((1, 12, 64), "R(1,12,4,16) T(0,2,1,3)", "R(1,12,4,16) T(0,2,1,3)"),
        ((4, 6), "T(1,0) R(4,6)", None),
    ],
)
def test_forms(shape, given, simple):
    assert simplified(shape, parsed(given)) == (simple and parsed(simple))


def test_dynamic_transposes_compose_and_a_shared_link_stays():
    body = "t = Transpose<perm = [1, 2, 0]>(x)  u = Transpose<perm = [0, 2, 1]>(t)  v = Relu(u)  y = Add(v, v)"
    model = shape_chains(graph("(float[a, b, c] x) => (float[b, a, c] y)", body))
    assert [node.op_type for node in model.graph.node] == ["Transpose", "Relu", "Add"]
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert np.array_equal(on_onnxruntime(model, {"x": x})[0], 2 * x.transpose(1, 0, 2))
    shared = graph("(float[a, b, c] x) => (float[b, a, c] y, float[b, c, a] t)", body)
    assert shape_chains(shared) == shared
