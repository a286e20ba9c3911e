"""RoPE in the layouts of Llama, GPT-OSS, FLUX and GPT-J: in torch, and as ONNX graphs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor

import opassay as oa
from opassay.data.cases import GraphCase
from opassay_kernels.rope.reference import rope

FLOATS = ["fp32", "fp16", "bf16"]
TABLES = {1: "fixed", 2: "fixed"}
BATCH, HEADS, LENGTH, WIDTH = 2, 3, 13, 64


def arguments(layout: str, full: bool, rotary: int = WIDTH) -> tuple[Tensor, Tensor, Tensor]:
    # Position 0 rotates nothing and hides every fault, so the positions start later.
    angles = torch.outer(torch.arange(100.0, 100 + LENGTH), 10000.0 ** -(torch.arange(0, rotary, 2) / rotary))
    if full:
        angles = angles.repeat(1, 2) if layout == "half" else angles.repeat_interleave(2, -1)
    x = torch.randn(BATCH, HEADS, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0))
    return x, angles.cos(), angles.sin()


def by_complex_product(layout: str, rotary: int = WIDTH) -> Callable[..., Tensor]:
    """The same rotation by another route: each pair is a complex number, multiplied in fp32."""

    def complex_product(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def members(t: Tensor) -> tuple[Tensor, ...]:
            return t.unflatten(-1, (2, -1)).unbind(-2) if layout == "half" else t.unflatten(-1, (-1, 2)).unbind(-1)

        cos, sin = (members(t)[0] if t.shape[-1] == rotary else t for t in (cos.float(), sin.float()))
        z = torch.complex(*members(x[..., :rotary].float())) * torch.complex(cos, sin)
        pairs = torch.stack((z.real, z.imag), -2 if layout == "half" else -1)
        return torch.cat((pairs.flatten(-2).to(x.dtype), x[..., rotary:]), -1)

    return complex_product


@oa.case(by_complex_product("half"), dtypes=FLOATS, domains=TABLES, inputs=partial(arguments, "half", True))
def rope_llama(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos, sin)


@oa.case(by_complex_product("half"), dtypes=FLOATS, domains=TABLES, inputs=partial(arguments, "half", False))
def rope_gpt_oss(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos, sin)


@oa.case(
    by_complex_product("interleaved"),
    dtypes=FLOATS,
    domains=TABLES,
    inputs=partial(arguments, "interleaved", True),
)
def rope_flux(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos, sin, "interleaved")


@oa.case(
    by_complex_product("interleaved", 16),
    dtypes=FLOATS,
    domains=TABLES,
    inputs=partial(arguments, "interleaved", False, 16),
)
def rope_gptj(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos, sin, "interleaved", rotary_dim=16)


def graph(name: str, body: str, layout: str, full: bool, rotary: int = WIDTH) -> GraphCase:
    shape, table = f"{BATCH}, {HEADS}, {LENGTH}, {WIDTH}", f"{LENGTH}, {rotary if full else rotary // 2}"
    text = f"""<ir_version: 9, opset_import: ["": 20]>
        {name} (float[{shape}] x, float[{table}] cos, float[{table}] sin) => (float[{shape}] y)
        <int64[1] last = {{-1}}, int64[5] paired = {{0, 0, 0, -1, 2}}, int64[4] flat = {{0, 0, 0, -1}},
         int64[2] lengths = {{{rotary}, {WIDTH - rotary}}}>
        {{ {body} }}"""

    def feeds() -> dict[str, np.ndarray]:
        return {key: t.numpy() for key, t in zip(("x", "cos", "sin"), arguments(layout, full, rotary), strict=True)}

    return GraphCase(name, partial(onnx.parser.parse_model, text), feeds)


HALVES = "a, b = Split<axis = -1, num_outputs = 2>"
BY_FULL_TABLE = "kept = Mul(x, cos)  moved = Mul(turned, sin)  y = Add(kept, moved)"
BY_HALF_TABLE = """ac = Mul(a, {c})  bs = Mul(b, {s})  bc = Mul(b, {c})  as = Mul(a, {s})
    first = Sub(ac, bs)  second = Add(bc, as)  {result} = Concat<axis = -1>(first, second)"""

rope_llama_graph = graph(
    "rope_llama_graph",
    f"{HALVES}(x)  minus = Neg(b)  turned = Concat<axis = -1>(minus, a)  {BY_FULL_TABLE}",
    "half",
    True,
)
rope_gpt_oss_graph = graph(
    "rope_gpt_oss_graph", f"{HALVES}(x)  {BY_HALF_TABLE.format(c='cos', s='sin', result='y')}", "half", False
)
rope_flux_graph = graph(
    "rope_flux_graph",
    f"""pairs = Reshape(x, paired)  {HALVES}(pairs)  minus = Neg(b)
        swapped = Concat<axis = -1>(minus, a)  turned = Reshape(swapped, flat)  {BY_FULL_TABLE}""",
    "interleaved",
    True,
)
rope_gptj_graph = graph(
    "rope_gptj_graph",
    f"""rotary, rest = Split<axis = -1>(x, lengths)  pairs = Reshape(rotary, paired)  {HALVES}(pairs)
        c = Unsqueeze(cos, last)  s = Unsqueeze(sin, last)  {BY_HALF_TABLE.format(c="c", s="s", result="turned")}
        rotated = Reshape(turned, flat)  y = Concat<axis = -1>(rotated, rest)""",
    "interleaved",
    False,
    rotary=16,
)
