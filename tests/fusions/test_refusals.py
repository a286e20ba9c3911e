"""Each near miss is left alone, with its reason."""

import numpy as np
import pytest

from opassay_fusions import glu, rope
from opassay_suites.graphs import ACTIVATIONS, angles, graph
from opassay_suites.rope_fusion import BODIES

SPLIT, SILU = "g, up = Split<axis = -1, num_outputs = 2>(x)", ACTIVATIONS["silu"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{SPLIT.replace('-1', '0')}  {SILU}  y = Mul(act, up)", "splits axis 0"),
        (f"g, up = Split<axis = 1>(x, uneven)  {SILU}  y = Mul(act, up)", "0:1 and 1:8 of 8"),
        (f"g, up = Split<axis = 1>(x, lengths)  {SILU}  y = Mul(act, up)", "cannot be proved to be halves"),
        (f"{SPLIT}  {SILU}  y = Mul(act, g)", "its own input"),
        (f"{SPLIT}  z = Mul(g, three)  s = Sigmoid(z)  act = Mul(g, s)  y = Mul(act, up)", "sigmoid at 3 g"),
        (f"{SPLIT}  z = Mul(g, alpha)  s = Sigmoid(z)  act = Mul(g, s)  y = Mul(act, up)", "one-sided clamp"),
        (f"{SPLIT}  {SILU}  h = Mul(act, half)  y = Mul(h, up)", "scaled by 0.5"),
        (f"{SPLIT}  {SILU}  p = Mul(act, up)  y = Add(p, s)", "'s' is also used by 'y'"),
        (f"{SPLIT}  {SILU}  y = Mul(act, x)", "not cut from one tensor"),
        (f"g = Relu(x)  up = ReduceMax(x, last)  {SILU}  y = Mul(act, up)", "[8, 8] and [8, 1]"),
    ],
)
def test_glu(body, reason):
    model = graph("(float[8, 8] x, int64[2] lengths) => (float[a, b] y)", body, uneven=[1, 7])
    result, account = glu.accounted(model)
    (refusal,) = account.refused
    assert result == model and reason in refusal["reason"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Mul(x, cos)", "Mul(x, other)", "same cosine"),
        ("Neg(b)", "Identity(b)", "same sine"),
        ("axis = -1", "axis = 2", "last axis"),
        ("y = Add(kept, moved)", "r = Add(kept, moved)  y = Add(r, kept)", "'kept' is also used"),
    ],
)
def test_rope(old, new, reason):
    table = np.tile(angles(8, 8), 2)
    body = BODIES["llama"].format(x="x", y="y").replace(old, new)
    signature = "(float[1, 2, 8, 8] x, float[8, 8] other) => (float[1, 2, 8, 8] y)"
    model = graph(signature, body, cos=np.cos(table), sin=np.sin(table))
    result, account = rope.accounted(model)
    (refusal,) = account.refused
    assert result == model and reason in refusal["reason"]
