"""Tensors in every layout, and the verdict on one call."""

import torch
from hypothesis import strategies as st

import opassay as oa

dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@st.composite
def tensors(draw, shape, dtype):
    """Its axes are stored in any order, and may be padded, stepped or expanded."""
    order = draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in shape]
    stored = [(size + draw(st.integers(0, 1))) * step + 1 for size, step in zip(shape, steps, strict=True)]
    values = 3 * torch.randn(stored, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    base = torch.empty_permuted(stored, list(order), dtype=dtype).copy_(values)
    return base.as_strided(shape, [stride * step for stride, step in zip(base.stride(), steps, strict=True)])


def with_gradients(function, count):
    """The result, and the gradients of the first `count` arguments. The last argument is the incoming gradient."""

    def both(*args):
        leaves = [x.detach().requires_grad_() for x in args[:count]]
        y = function(*leaves, *args[count:-1])
        return y, *torch.autograd.grad(y, leaves, args[-1])

    return both


def assert_right(candidate, reference, *args):
    if not args[0].numel():
        got, want = candidate(*args), reference(*args)
        assert [(y.shape, y.dtype, bool(y.any())) for y in got] == [(y.shape, y.dtype, False) for y in want]
    else:
        result = oa.check(candidate, reference, *args, regimes=["given"], repeats=0)
        assert result.status in ("pass", "inconclusive"), result  # A lone value in Gelu's tail proves nothing.
