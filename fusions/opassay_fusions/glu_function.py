"""`opassay.Glu` as local functions, so that any ONNX runtime can run it. Each form is one overload."""

import onnx
import onnx_ir as ir

from opassay_fusions.analysis.gating import CUBIC, LINEAR
from opassay_fusions.rewriting import DOMAIN

GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0

_NUMBERS = {
    "one": 1.0,
    "half": 0.5,
    "root2": 2**0.5,
    "linear": LINEAR / 2,
    "cubic": CUBIC / LINEAR,
    "alpha": GPT_OSS_ALPHA,
    "high": GPT_OSS_LIMIT,
    "low": -GPT_OSS_LIMIT,
}
_FROM_CURVE = "sum = Add(curve, one)  doubled = Mul(g, sum)  active = Mul(doubled, half)"
_SPELLED_OUT = {
    "silu": "share = Sigmoid(g)  active = Mul(g, share)",
    "gelu": f"z = Div(g, root2)  curve = Erf(z)  {_FROM_CURVE}",
    "gelu_tanh": f"""square = Mul(g, g)  cube = Mul(square, g)  bend = Mul(cube, cubic)  bent = Add(g, bend)
        z = Mul(bent, linear)  curve = Tanh(z)  {_FROM_CURVE}""",
    "gpt_oss": """capped = Min(g, high)  z = Mul(capped, alpha)  share = Sigmoid(z)  active = Mul(capped, share)
        raised = Max(u, low)  clamped = Min(raised, high)  shifted = Add(clamped, one)""",
}
_ONE_NODE = {"gelu": "active = Gelu(g)", "gelu_tanh": 'active = Gelu<approximate = "tanh">(g)'}
_GELU_OPSET = 20

_HALVED = "sizes = Constant<value_ints: ints = @lengths>()  x0, x1 = Split<axis = -1>(x, sizes)"
_INTERLEAVED = """even = Constant<value_ints = [0]>()  odd = Constant<value_ints = [1]>()
    end = Constant<value_ints = [9223372036854775807]>()  last = Constant<value_ints = [-1]>()
    two = Constant<value_ints = [2]>()  x0 = Slice(x, even, end, last, two)  x1 = Slice(x, odd, end, last, two)"""


def define(model: ir.Model, activation: str, gate: int, inputs: int, casts: bool) -> ir.Function:
    """The function for this form, added to the model if it is new. A runtime may copy for a Cast that does nothing."""
    key = DOMAIN, "Glu", f"{activation}_{('first', 'second')[gate] if inputs == 1 else 'apart'}{'_cast' * casts}"
    if key not in model.functions:
        proto = onnx.parser.parse_function(_text(activation, gate, inputs, casts, model.opset_imports[""]))
        proto.overload = key[2]
        model.functions[key] = ir.serde.deserialize_function(proto)
    return model.functions[key]


def _text(activation: str, gate: int, inputs: int, casts: bool, opset: int) -> str:
    formula = (_ONE_NODE if opset >= _GELU_OPSET else {}).get(activation, _SPELLED_OUT[activation])
    words = formula.replace(")", " ").replace(",", " ").split()
    numbers = " ".join(
        f"{name}_64 = Constant<value = double {{{number!r}}}>()  {name} = Cast<to: int = @compute>({name}_64)"
        for name, number in _NUMBERS.items()
        if name in words
    )
    other = "shifted" if activation == "gpt_oss" else "u"
    body = f"""g = Cast<to: int = @compute>(x{gate})  u = Cast<to: int = @compute>(x{1 - gate})
        {numbers}  {formula}  product = Mul(active, {other})  y = Cast<to: int = @to>(product)"""
    text = f"""<domain: "{DOMAIN}", opset_import: ["": {opset}]>
        Glu <activation, gate, compute, to, lengths> ({"x" if inputs == 1 else "x0, x1"}) => (y) {{
            {"" if inputs == 2 else _INTERLEAVED if activation == "gpt_oss" else _HALVED}
            {body if casts else f"{numbers}  {formula}  y = Mul(active, {other})"}
        }}"""
    return text if casts else text.replace(f"x{gate}", "g").replace(f"x{1 - gate}", "u")
