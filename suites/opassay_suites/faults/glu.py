"""Wrong GLUs. Like the right ones, they compute in fp32 and round once, so only the fault sets them apart."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opassay_kernels import glu
from opassay_kernels.glu.reference import GPT_OSS_ALPHA, GPT_OSS_LIMIT


def swapped_halves(x: Tensor) -> Tensor:
    return glu(x, gate="second")


def gate_times_itself(x: Tensor) -> Tensor:
    gate, _ = x.chunk(2, -1)
    return glu(torch.cat((gate, gate), -1))


def swish_with_beta(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return (gate * torch.sigmoid(1.01 * gate) * up).to(x.dtype)


def split_on_another_axis(x: Tensor) -> Tensor:
    return glu(x.reshape(1, -1)).view(*x.shape[:-1], -1)


def fp32_result(x: Tensor) -> Tensor:
    return glu(x.float())


def tanh_for_erf(x: Tensor) -> Tensor:
    return glu(x, "gelu_tanh", gate="second")


def erf_for_tanh(x: Tensor) -> Tensor:
    return glu(x, "gelu")


class _SigmoidForSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return glu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        gate, up = ctx.saved_tensors[0].float().chunk(2, -1)
        return torch.cat((grad * up * gate.sigmoid(), grad * F.silu(gate)), -1).to(grad.dtype)


def backward_without_product_rule(x: Tensor) -> Tensor:
    return _SigmoidForSlope.apply(x)


def _gpt_oss(
    x: Tensor, alpha: float = GPT_OSS_ALPHA, shift: float = 1.0, high: float = GPT_OSS_LIMIT, low: float = -torch.inf
) -> Tensor:
    gate, up = x[..., 0::2].float().clamp(low, high), x[..., 1::2].float().clamp(-high, high)
    return ((up + shift) * gate * torch.sigmoid(alpha * gate)).to(x.dtype)


def contiguous_halves(x: Tensor) -> Tensor:
    return _gpt_oss(torch.stack(x.chunk(2, -1), -1).flatten(-2))


def alpha_of_one(x: Tensor) -> Tensor:
    return _gpt_oss(x, alpha=1.0)


def no_plus_one(x: Tensor) -> Tensor:
    return _gpt_oss(x, shift=0.0)


def no_clamp(x: Tensor) -> Tensor:
    return _gpt_oss(x, high=torch.inf)


def gate_clamped_below(x: Tensor) -> Tensor:
    return _gpt_oss(x, low=-GPT_OSS_LIMIT)


OF_SILU = [
    swapped_halves,
    gate_times_itself,
    swish_with_beta,
    split_on_another_axis,
    fp32_result,
    backward_without_product_rule,
]
OF_GPT_OSS = [contiguous_halves, alpha_of_one, no_plus_one, no_clamp, gate_clamped_below]
