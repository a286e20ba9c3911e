"""GLU as the ONNX graphs that exporters write, on every installed backend."""

from functools import partial

import numpy as np
import onnx

from opassay.data.cases import GraphCase
from opassay_kernels.glu.reference import GPT_OSS_ALPHA, GPT_OSS_LIMIT
from opassay_suites.inputs import activations

TOKENS, WIDTH = 77, 192


def graph(name: str, body: str) -> GraphCase:
    text = f"""<ir_version: 9, opset_import: ["": 20]>
        {name} (float[{TOKENS}, {WIDTH}] x) => (float[{TOKENS}, {WIDTH // 2}] y)
        <int64[1] even = {{0}}, int64[1] odd = {{1}}, int64[1] end = {{{WIDTH}}}, int64[1] last = {{-1}},
         int64[1] two = {{2}}, float one = {{1}}, float alpha = {{{GPT_OSS_ALPHA}}},
         float high = {{{GPT_OSS_LIMIT}}}, float low = {{{-GPT_OSS_LIMIT}}}>
        {{ {body} }}"""

    def feeds() -> dict[str, np.ndarray]:
        return {"x": activations(TOKENS, WIDTH // 2)()[0].numpy()}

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
