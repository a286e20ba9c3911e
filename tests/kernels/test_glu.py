from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opassay as oa
from opassay_kernels import glu
from opassay_kernels.glu import op, reference
from tests.kernels.strategies import assert_right, dtypes, tensors, with_gradients


@pytest.mark.parametrize(
    ("activation", "x", "expected"),
    [
        ("silu", [1, 2], 1.462117),
        ("gelu", [1, 2], 1.682689),
        ("gelu_tanh", [1, 2], 1.682384),
        ("gpt_oss", [1, 2], 2.537387),
        ("gpt_oss", [10, 10], 55.999625),
        ("gpt_oss", [10, -10], -41.999719),
    ],
)
def test_by_hand(engine, activation, x, expected):
    x = torch.tensor(x, dtype=torch.float32)
    assert reference.glu(x.double(), activation).item() == pytest.approx(expected, abs=1e-6)
    assert engine(op, x, activation).item() == engine(op, x.flip(0), activation, "second").item()
    assert engine(op, x, activation).item() == pytest.approx(expected, rel=1e-6)


@given(st.data(), dtypes, st.sampled_from(op.ACTIVATIONS), st.sampled_from(["first", "second"]))
def test_any_shape_and_strides_forward_and_backward(engine, data, dtype, activation, gate):
    rows = data.draw(st.lists(st.sampled_from([2, 1, 3, 5, 0]), max_size=3))
    width = data.draw(st.sampled_from([45, 1, 7, 32, 0, *([4133] if len(rows) < 2 else [])]))
    x, grad = (data.draw(tensors([*rows, n], dtype)) for n in (2 * width, width))
    candidate, formula = with_gradients(partial(engine, op), 1), with_gradients(reference.glu, 1)
    assert_right(candidate, formula, x, activation, gate, grad)


@pytest.mark.parametrize("activation", op.ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_gate(engine, activation, dtype):
    gates = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    gates = gates[gates.abs() < 1e18]  # Beyond this, torch's own Gelu overflows.
    halves = gates, torch.full_like(gates, 0.75)
    x = torch.stack(halves, -1).flatten() if activation == "gpt_oss" else torch.cat(halves)
    oa.assert_matches(partial(engine, op), reference.glu, x, activation, regimes=["given"], repeats=0)


@pytest.mark.parametrize(
    ("x", "options", "text"),
    [
        (torch.ones(2, 3), {}, "cannot be halved"),
        (torch.ones(()), {}, "is a scalar"),
        (torch.ones(2, dtype=torch.int32), {}, "Cast it to"),
        (torch.ones(2), {"activation": "relu"}, "Choose from silu"),
        (torch.ones(2), {"gate": 0}, "'first' or 'second'"),
    ],
)
def test_refusals(x, options, text):
    with pytest.raises(ValueError, match=text):
        glu(x, **options)


def test_a_second_derivative_is_refused_and_not_zero():
    x = torch.ones(4, requires_grad=True)
    (slope,) = torch.autograd.grad(glu(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        slope.sum().backward()


@pytest.mark.parametrize("activation", op.ACTIVATIONS)
def test_halves_that_are_apart(engine, activation):
    gate, up = (4 * torch.randn(3, 2, n, device=engine.device).half()[..., :45] for n in (45, 50))
    x = torch.stack((gate, up), -1).flatten(-2) if activation == "gpt_oss" else torch.cat((gate, up), -1)
    assert torch.equal(op.glu_apart(gate, up, activation, engine.name == "triton").cpu(), engine(op, x, activation))
