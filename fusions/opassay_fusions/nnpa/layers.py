"""The rules for convolution, pooling, batch normalisation and recurrent layers. Each gives a plan, or refuses."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opassay_fusions.analysis.facts import constant
from opassay_fusions.analysis.sizes import Shape, Size
from opassay_fusions.nnpa.arithmetic import WITHIN
from opassay_fusions.nnpa.building import Builder
from opassay_fusions.nnpa.limits import objection_to_state, objection_to_window
from opassay_fusions.nnpa.planning import Plan, Survey, operand, optional, require
from opassay_fusions.rewriting import Refused

_POOLS = {"MaxPool": "MaxPool2D", "AveragePool": "AvgPool2D"}
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}
# By the position of the input. The lengths of the sequences and the peepholes have none.
_RECURRENT_LAYOUTS = {0: "3DS", 1: "3DS", 2: "3DS", 3: "2DS", 5: "3DS", 6: "3DS"}
# From this opset on, Pad takes its widths as an input.
_PAD_INPUT = 11


def _image(node: ir.Node, survey: Survey) -> Shape:
    if any(y.name for y in node.outputs[1:]):
        raise Refused("the device gives only its first output")
    shape = survey.shape(operand(node, 0), 4)
    survey.admit(shape, "NHWC")
    survey.admit(survey.shape(node.outputs[0], 4), "NHWC")
    return shape


def _window(node: ir.Node, op_type: str, image: Shape, kernel: Sequence[Size]) -> tuple[dict[str, Any], list[int]]:
    """The device's attributes, and the padding that it cannot do itself. It pads as SAME_UPPER does, or not at all."""
    strides = list(node.attributes.get_ints("strides") or (1, 1))
    if set(node.attributes.get_ints("dilations") or ()) - {1}:
        raise Refused("it is dilated")
    require(objection_to_window(op_type, image, kernel, strides))
    mode, pads = node.attributes.get_string("auto_pad", "NOTSET"), list(node.attributes.get_ints("pads") or ())
    same = _same_pads(image, kernel, strides)
    if mode == "SAME_LOWER":
        if same is None:
            raise Refused("its padding depends on a dynamic size")
        pads = same[2:] + same[:2]
    if mode == "VALID" or (mode != "SAME_UPPER" and not any(pads)):
        return {"auto_pad": "VALID", "strides": strides}, []
    if mode == "SAME_UPPER" or pads == same:
        return {"auto_pad": "SAME_UPPER", "strides": strides}, []
    return {"auto_pad": "VALID", "strides": strides}, pads


def _same_pads(image: Shape, kernel: Sequence[Any], strides: Sequence[int]) -> list[int] | None:
    if any(stride > 1 and not isinstance(size, int) for size, stride in zip(image, strides, strict=True)):
        return None
    sizes = [size if isinstance(size, int) else 1 for size in image]
    totals = [max(k - ((size - 1) % stride + 1), 0) for size, k, stride in zip(sizes, kernel, strides, strict=True)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def conv(node: ir.Node, survey: Survey, relu: bool = False) -> Plan:
    shape, weights = _image(node, survey), survey.shape(operand(node, 1), 4)
    if (groups := node.attributes.get_int("group", 1)) != 1:
        raise Refused(f"it has {groups} groups, and the device takes one")
    survey.admit(weights, "HWCK")
    attributes, pads = _window(node, "Conv2D", shape[2:], weights[2:])
    if pads:
        survey.admit((*shape[:2], shape[2] + pads[0] + pads[2], shape[3] + pads[1] + pads[3]), "NHWC")
    attributes |= {"activation": "relu"} if relu else {}

    def build(b: Builder) -> list[ir.Value]:
        x, widths = operand(node, 0), [0, 0, *pads[:2], 0, 0, *pads[2:]]
        if pads:
            as_input = b.model.opset_imports[""] >= _PAD_INPUT
            x = b.cpu("Pad", x, b.constant(widths)) if as_input else b.cpu("Pad", x, pads=widths)
        operands = [(x, "NHWC"), (operand(node, 1), "HWCK"), (optional(node, 2), "1D")]
        return b.device("Conv2D", operands, ["NHWC"], **attributes)

    return Plan("Conv", f"{WITHIN}, once the CPU has padded its input" if pads else WITHIN, build, "NHWC")


def pool(node: ir.Node, survey: Survey) -> Plan:
    image, op_type = _image(node, survey)[2:], _POOLS.get(node.op_type, "MeanReduce2d")
    attributes: dict[str, Any] = {}
    if node.op_type in _POOLS:
        kernel = list(node.attributes.get_ints("kernel_shape", ()))
        attributes, pads = _window(node, op_type, image, kernel)
        if node.attributes.get_int("ceil_mode"):
            raise Refused("it rounds its size up (ceil_mode)")
        if pads:
            raise Refused(f"it pads by {pads}, and the device only as SAME_UPPER does")
        if attributes["auto_pad"] != "VALID" and node.attributes.get_int("count_include_pad"):
            raise Refused("it counts the padding, and the device does not")
        attributes["kernel_shape"] = kernel
    else:
        require(objection_to_window(op_type, image, (), ()))
    return Plan(
        "pooling", WITHIN, lambda b: b.device(op_type, [(operand(node, 0), "NHWC")], ["NHWC"], **attributes), "NHWC"
    )


def mean(node: ir.Node, survey: Survey) -> Plan:
    given = optional(node, 1)
    axes = node.attributes.get_ints("axes") if given is None else constant(given)
    rank = len(survey.shape(operand(node, 0)))
    if axes is None or rank != 4 or {axis % rank for axis in axes} != {2, 3}:
        raise Refused("the device takes the mean only of a whole image")
    return pool(node, survey)


def batch_norm(node: ir.Node, survey: Survey) -> Plan:
    _image(node, survey)
    dtype = survey.dims.dtype(operand(node, 0))
    if node.attributes.get_int("training_mode"):
        raise Refused("it is in training mode")
    for i in range(1, 5):
        survey.shape(operand(node, i), 1)
        if survey.dims.dtype(operand(node, i)) != dtype:
            raise Refused("its parameters are of another type than its input")

    def build(b: Builder) -> list[ir.Value]:
        x, scale, bias, centre, variance = (operand(node, i) for i in range(5))
        epsilon = b.constant(node.attributes.get_float("epsilon", 1e-5), dtype)
        gain = b.cpu("Div", scale, b.cpu("Sqrt", b.cpu("Add", variance, epsilon)))
        shift = b.cpu("Sub", bias, b.cpu("Mul", centre, gain))
        return b.device("BatchNorm", [(x, "NHWC"), (gain, "1D"), (shift, "1D")], ["NHWC"])

    return Plan("BatchNormalization", WITHIN, build, "NHWC")


def recurrent(node: ir.Node, survey: Survey) -> Plan:
    get, usual = node.attributes, _ACTIVATIONS[node.op_type]
    if any(x is not None and i not in _RECURRENT_LAYOUTS for i, x in enumerate(node.inputs)):
        raise Refused("the device takes neither sequence lengths nor peepholes")
    if list(get.get_strings("activations") or usual) not in (usual, usual * 2) or "clip" in get:
        raise Refused("the device has only the usual activations, and does not clip")
    wanted = {"layout": 0, "input_forget": 0, "linear_before_reset": int(node.op_type == "GRU")}
    for name, value in wanted.items():
        if get.get_int(name, 0) != value:
            raise Refused(f"the device needs {name} = {value}")
    hidden = survey.shape(operand(node, 2), 3)[2]
    require(objection_to_state(node.op_type, hidden))
    layouts = dict(list(_RECURRENT_LAYOUTS.items())[: 3 + len(usual)])
    for i, layout in layouts.items():
        if (x := optional(node, i)) is not None:
            survey.admit(survey.shape(x), layout)
    survey.admit((*survey.shape(operand(node, 0), 3)[:2], hidden), "3DS")

    def build(b: Builder) -> list[ir.Value]:
        operands = [(optional(node, i), layout) for i, layout in layouts.items()]
        results = ["4D", "3DS", "3DS"][: len(usual)]
        direction = get.get_string("direction", "forward")
        return b.device(node.op_type, operands, results, direction=direction, hidden_size=hidden)

    return Plan("recurrent", WITHIN, build)
