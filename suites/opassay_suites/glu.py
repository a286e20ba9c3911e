"""GLU with SiLU, both Gelus and GPT-OSS's clamps: in torch, and as ONNX graphs."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor

import opassay as oa
from opassay.data.cases import GraphCase
from opassay_kernels.glu.reference import GPT_OSS_ALPHA, GPT_OSS_LIMIT, glu

FLOATS = ["fp32", "fp16", "bf16"]
TOKENS, WIDTH = 77, 192


def activations() -> tuple[Tensor]:
    # Wide enough to reach GPT-OSS's clamps.
    return (4 * torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(0)),)


def in_fp32(formula: Callable[[Tensor, Tensor], Tensor], interleaved: bool = False) -> Callable[..., Tensor]:
    """What a fused kernel does: load as fp32, evaluate the formula, and round once."""

    def fused(x: Tensor) -> Tensor:
        wide = x.float()
        first, second = wide.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide.chunk(2, -1)
        return formula(first, second).to(x.dtype)

    return fused


def _gelu_tanh(g: Tensor) -> Tensor:
    return g * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))


def _clamped(g: Tensor, up: Tensor) -> Tensor:
    g = g.clamp(max=GPT_OSS_LIMIT)
    return g / (1 + torch.exp(-GPT_OSS_ALPHA * g)) * (up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT) + 1)


@oa.case(in_fp32(lambda g, up: g / (1 + torch.exp(-g)) * up), dtypes=FLOATS, inputs=activations)
def swiglu(x: Tensor) -> Tensor:
    return glu(x)


@oa.case(in_fp32(lambda up, g: g / 2 * torch.erfc(-g / math.sqrt(2)) * up), dtypes=FLOATS, inputs=activations)
def geglu(x: Tensor) -> Tensor:
    return glu(x, "gelu", gate="second")


@oa.case(in_fp32(lambda g, up: _gelu_tanh(g) * up), dtypes=FLOATS, inputs=activations)
def geglu_tanh(x: Tensor) -> Tensor:
    return glu(x, "gelu_tanh")


@oa.case(in_fp32(_clamped, interleaved=True), dtypes=FLOATS, inputs=activations)
def glu_gpt_oss(x: Tensor) -> Tensor:
    return glu(x, "gpt_oss")


def graph(name: str, body: str) -> GraphCase:
    text = f"""<ir_version: 9, opset_import: ["": 20]>
        {name} (float[{TOKENS}, {WIDTH}] x) => (float[{TOKENS}, {WIDTH // 2}] y)
        <int64[1] even = {{0}}, int64[1] odd = {{1}}, int64[1] end = {{{WIDTH}}}, int64[1] last = {{-1}},
         int64[1] two = {{2}}, float one = {{1}}, float alpha = {{{GPT_OSS_ALPHA}}},
         float high = {{{GPT_OSS_LIMIT}}}, float low = {{{-GPT_OSS_LIMIT}}}>
        {{ {body} }}"""

    def feeds() -> dict[str, np.ndarray]:
        return {"x": activations()[0].numpy()}

    return GraphCase(name, partial(onnx.parser.parse_model, text), feeds)


SPLIT = "Split<axis = -1, num_outputs = 2>(x)"

swiglu_graph = graph("swiglu_graph", f"g, up = {SPLIT}  s = Sigmoid(g)  act = Mul(g, s)  y = Mul(act, up)")
geglu_graph = graph("geglu_graph", f"up, g = {SPLIT}  act = Gelu(g)  y = Mul(act, up)")
geglu_tanh_graph = graph("geglu_tanh_graph", f'g, up = {SPLIT}  act = Gelu<approximate = "tanh">(g)  y = Mul(act, up)')
glu_gpt_oss_graph = graph(
    "glu_gpt_oss_graph",
    """gates = Slice(x, even, end, last, two)  ups = Slice(x, odd, end, last, two)
       g = Min(gates, high)  up = Clip(ups, low, high)
       scaled = Mul(g, alpha)  s = Sigmoid(scaled)  act = Mul(g, s)  shifted = Add(up, one)  y = Mul(shifted, act)""",
)
