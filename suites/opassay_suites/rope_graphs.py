"""RoPE as the ONNX graphs that exporters write, on every installed backend."""

from functools import partial

import numpy as np
import onnx

from opassay.data.cases import GraphCase
from opassay_suites.inputs import rotation

BATCH, HEADS, LENGTH, WIDTH = 2, 3, 13, 80


def graph(name: str, body: str, layout: str, full: bool, rotary: int = WIDTH) -> GraphCase:
    shape, table = f"{BATCH}, {HEADS}, {LENGTH}, {WIDTH}", f"{LENGTH}, {rotary if full else rotary // 2}"
    text = f"""<ir_version: 9, opset_import: ["": 20]>
        {name} (float[{shape}] x, float[{table}] cos, float[{table}] sin) => (float[{shape}] y)
        <int64[1] last = {{-1}}, int64[5] paired = {{0, 0, 0, -1, 2}}, int64[4] flat = {{0, 0, 0, -1}},
         int64[2] lengths = {{{rotary}, {WIDTH - rotary}}}>
        {{ {body} }}"""

    def feeds() -> dict[str, np.ndarray]:
        x, cos, sin = rotation((BATCH, HEADS, LENGTH, WIDTH), layout, full=full, axes=[rotary])()
        return {"x": x.numpy(), "cos": cos[0, 0].numpy(), "sin": sin[0, 0].numpy()}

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
    rotary=64,
)
