"""The `zhigh` domain. Each operator is a local function that says what it means in the model's own types.

So any runtime can load a placed model, and the model has a truth. Only the simulator gives the device's result.
"""

import json
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from opassay_fusions.analysis.structure import name_of
from opassay_fusions.rewriting import ZHIGH

DOMAIN, BACKEND = ZHIGH, "nnpa-sim"
BINARY = ("Add", "Sub", "Mul", "Div", "Min", "Max")
UNARY = ("Relu", "Tanh", "Sigmoid", "Exp", "Log", "Gelu", "Sqrt")
STICKS = ("Stick", "StickifiedConstant")
CONVERSIONS = (*STICKS, "Unstick")

# Keys of metadata: the machine that a model was placed for, why a node is where it is, and what it stands for.
MACHINE, REASON, _ORIGINS = "zhigh.machine", "zhigh.reason", "zhigh.origins"

_WINDOW = "auto_pad: string = @auto_pad, strides: ints = @strides"
_POOL = f"<{_WINDOW}, kernel_shape: ints = @kernel_shape>(x)"
_STEPS = "direction: string = @direction, hidden_size: int = @hidden_size"
_CONV = "<auto_pad, strides, activation> (x, w, b) => (y)"
_SOFTMAX = "<axis, activation> (x) => (y)"

# By operator and overload.
_MEANINGS = {
    **{(name, ""): "<layout> (x) => (y) { y = Identity(x) }" for name in CONVERSIONS},
    **{(name, ""): f"(a, b) => (y) {{ y = {name}(a, b) }}" for name in (*BINARY, "MatMul")},
    **{(name, ""): f"(x) => (y) {{ y = {name}(x) }}" for name in UNARY},
    ("Gelu", ""): "<approximate> (x) => (y) { y = Gelu<approximate: string = @approximate>(x) }",
    ("MatMul", "bias"): "(a, b, bias) => (y) { product = MatMul(a, b)  y = Add(product, bias) }",
    ("Softmax", ""): f"{_SOFTMAX} {{ y = Softmax<axis: int = @axis>(x) }}",
    ("Softmax", "log"): f"{_SOFTMAX} {{ y = LogSoftmax<axis: int = @axis>(x) }}",
    ("Conv2D", ""): f"{_CONV} {{ y = Conv<{_WINDOW}>(x, w, b) }}",
    ("Conv2D", "relu"): f"{_CONV} {{ sums = Conv<{_WINDOW}>(x, w, b)  y = Relu(sums) }}",
    ("MaxPool2D", ""): f"<auto_pad, strides, kernel_shape> (x) => (y) {{ y = MaxPool{_POOL} }}",
    ("AvgPool2D", ""): f"<auto_pad, strides, kernel_shape> (x) => (y) {{ y = AveragePool{_POOL} }}",
    ("MeanReduce2d", ""): "(x) => (y) { y = GlobalAveragePool(x) }",
    ("BatchNorm", ""): """(x, gain, shift) => (y) { column = Constant<value = int64[3] {-1, 1, 1}>()
        a = Reshape(gain, column)  b = Reshape(shift, column)  scaled = Mul(x, a)  y = Add(scaled, b) }""",
    ("LSTM", ""): f"""<direction, hidden_size> (x, w, r, b, h0, c0) => (y, h, c) {{
        y, h, c = LSTM<{_STEPS}>(x, w, r, b, "", h0, c0) }}""",
    ("GRU", ""): f"""<direction, hidden_size> (x, w, r, b, h0) => (y, h) {{
        y, h = GRU<{_STEPS}, linear_before_reset = 1>(x, w, r, b, "", h0) }}""",
}


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == DOMAIN and node.op_type in op_types


def layout_of(conversion: ir.Node) -> str:
    return conversion.attributes.get_string("layout", "")


def define(model: ir.Model, node: ir.Node) -> None:
    """Gives a node its overload, and the model that function if it is new."""
    biased = node.op_type == "MatMul" and len(node.inputs) > 2
    node.overload = "bias" if biased else node.attributes.get_string("activation", "")
    if node.op_identifier() not in model.functions:
        imports = f'<domain: "{DOMAIN}", opset_import: ["": {model.opset_imports[""]}]>'
        proto = onnx.parser.parse_function(f"{imports} {node.op_type} {_MEANINGS[node.op_type, node.overload]}")
        proto.overload = node.overload
        model.functions[node.op_identifier()] = ir.serde.deserialize_function(proto)
        model.opset_imports[DOMAIN] = 1


def drop_unused_functions(model: ir.Model) -> None:
    used = {node.op_identifier() for node in model.graph.all_nodes()}
    for key in [key for key in model.functions if key[0] == DOMAIN and key not in used]:
        del model.functions[key]
    if not any(key[0] == DOMAIN for key in used):
        model.opset_imports.pop(DOMAIN, None)


def origins(node: ir.Node) -> list[tuple[str, str]]:
    """The names and types of the user's nodes whose work a node does. Empty for one that only converts or reshapes."""
    if _ORIGINS in node.metadata_props:
        return [(name, op_type) for name, op_type in json.loads(node.metadata_props[_ORIGINS])]
    return [] if is_op(node, *CONVERSIONS) else [(name_of(node), node.op_type)]


def stand_for(node: ir.Node, originals: Sequence[ir.Node] = (), reason: str | None = None) -> None:
    """It takes the name of the first of the nodes that it replaces."""
    node.name = next((each.name for each in originals if each.name), node.name)
    node.metadata_props.update({REASON: reason} if reason else {})
    node.metadata_props[_ORIGINS] = json.dumps([origin for each in originals for origin in origins(each)])
