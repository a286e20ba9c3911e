from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opassay_kernels import rope
from opassay_kernels.rope import op, reference
from tests.kernels.strategies import assert_right, dtypes, tensors, with_gradients


@pytest.mark.parametrize(("layout", "expected"), [("half", [-3, 2, 1, 4, 5]), ("interleaved", [-2, 1, 3, 4, 5])])
def test_by_hand(engine, layout, expected):
    args = torch.arange(1.0, 6), torch.tensor([0.0, 1]), torch.tensor([1.0, 0]), layout, 4
    assert engine(op, *args).tolist() == reference.rope(*args).tolist() == expected


@given(st.data(), dtypes, st.sampled_from(["half", "interleaved"]), st.booleans(), st.booleans())
def test_any_shape_and_strides_forward_and_backward(engine, data, dtype, layout, full, wide_tables):
    rank = data.draw(st.sampled_from([3, 3, 3, 0, 1, 2, 4]))
    rows = [data.draw(st.sampled_from([2, 1, 3, 2, 5, 0] if rank < 4 else [2, 1])) for _ in range(rank)]
    width = data.draw(st.sampled_from([42, 2, 64, *([300] if rank < 2 else [])]))
    shape = [*rows, width + data.draw(st.sampled_from([0, 0, 1, 41, *([600] if rank < 2 else [])]))]
    table = [data.draw(st.sampled_from([n, 1])) for n in rows] + [width if full else width // 2]
    x, grad = (data.draw(tensors(shape, dtype)) for _ in range(2))
    cos, sin = (data.draw(tensors(table, torch.float32 if wide_tables else dtype)) for _ in range(2))
    candidate, formula = with_gradients(partial(engine, op), 3), with_gradients(reference.rope, 3)
    assert_right(candidate, formula, x, cos, sin, layout, width, grad)


def test_more_positions_and_heads_than_one_tile(engine):
    x, (cos, sin) = torch.randn(2, 5, 300, 32), torch.randn(2, 300, 16)
    assert_right(partial(engine, op), reference.rope, x, cos, sin)


def test_a_table_without_heads_goes_by_batch(engine):
    x, (cos, sin) = torch.randn(2, 2, 3, 8), torch.randn(2, 2, 3, 8)
    assert torch.equal(engine(op, x, cos, sin), engine(op, x, cos[:, None], sin[:, None]))


def test_nothing_to_rotate(engine):
    x = torch.randn(1, 2, 3, 4)
    assert torch.equal(engine(op, x, torch.ones(3, 0), torch.ones(3, 0), "half", 0), x)


def test_second_derivatives():
    def curvature(function):
        args = [torch.randn(s, generator=torch.Generator().manual_seed(s[0])) for s in ((1, 2, 3, 8), (3, 8), (1, 8))]
        x, cos, sin = (t.requires_grad_() for t in args)
        (slope,) = torch.autograd.grad(function(x, cos, sin.expand(3, 8)).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), args)

    torch.testing.assert_close(curvature(rope), curvature(reference.rope), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"layout": "neox"}, "'half' or 'interleaved'"),
        ({"rotary_dim": 3}, "even rotary_dim"),
        ({"rotary_dim": 10}, "even rotary_dim"),
        ({"rotary_dim": -2}, "even rotary_dim"),
        ({"rotary_dim": 6}, "6 or 3 wide"),
        ({"sin": torch.ones(3, 4)}, "one shape"),
        ({"x": torch.ones(1, 2, 4, 8)}, "do not fit"),
        ({"x": torch.ones(8)}, "do not fit"),
        ({"cos": torch.ones(3, 8).double()}, "Cast it to"),
        ({"cos": torch.ones(3, 8, device="meta")}, "cos on meta"),
    ],
)
def test_refusals(changes, text):
    with pytest.raises(ValueError, match=text):
        rope(**{"x": torch.ones(1, 2, 3, 8), "cos": torch.ones(3, 8), "sin": torch.ones(3, 8)} | changes)
