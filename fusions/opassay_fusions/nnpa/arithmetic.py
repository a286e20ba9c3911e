"""The rules for element-wise operators, softmax and matrix products. Each gives a plan, or refuses."""

from collections.abc import Callable

import onnx_ir as ir

from opassay_fusions.analysis.sizes import Shape
from opassay_fusions.analysis.structure import inputs_of
from opassay_fusions.nnpa.building import Builder
from opassay_fusions.nnpa.dialect import BINARY
from opassay_fusions.nnpa.planning import USUAL, Plan, Survey, operand, optional, require, stacked
from opassay_fusions.rewriting import Refused

WITHIN = "it is within the device's limits"


def elementwise(node: ir.Node, survey: Survey) -> Plan:
    require(survey.machine.objection_to_operator(node.op_type))
    binary, operands = node.op_type in BINARY, inputs_of(node)
    if len(operands) != 1 + binary:
        raise Refused(f"the device takes {1 + binary} operands, and not {len(operands)}")
    shape = survey.shape(node.outputs[0])
    if binary and not survey.dims.same_shape(*operands):
        a, b = (list(survey.dims.shape(x) or ()) for x in operands)
        raise Refused(f"{a} and {b} are not provably one shape, and the device does not broadcast")
    layout = next(filter(None, map(survey.layout_of, operands)), USUAL[len(shape)])
    survey.admit(shape, layout)
    attributes = {"approximate": node.attributes.get_string("approximate", "none")} if node.op_type == "Gelu" else {}

    def build(b: Builder) -> list[ir.Value]:
        return b.device(node.op_type, [(x, layout) for x in node.inputs], [layout], **attributes)

    if binary:
        return Plan("element-wise", f"its operands provably have one shape, {list(shape)}", build, layout)
    return Plan("activation", WITHIN, build, layout)


def softmax(node: ir.Node, survey: Survey, log: bool = False) -> Plan:
    shape = survey.shape(operand(node, 0))
    assert node.graph is not None
    axis = node.attributes.get_int("axis", -1 if node.graph.opset_imports[""] >= 13 else 1)
    if axis not in (-1, len(shape) - 1):
        raise Refused(f"it works along axis {axis}, and the device only along the last")
    rank = len(stacked(shape))
    survey.admit(stacked(shape), layout := USUAL[rank])
    activation = {"activation": "log"} if log or node.op_type == "LogSoftmax" else {}

    def build(b: Builder) -> list[ir.Value]:
        x = operand(node, 0)
        (y,) = b.device("Softmax", [(b.stacked(x, shape), layout)], [layout], axis=rank - 1, **activation)
        return [b.unstacked(y, shape, x, shape)]

    return Plan("Softmax", WITHIN, build)


def is_bias(survey: Survey, value: ir.Value, product: ir.Value) -> bool:
    """Whether it is one row, as wide as the product."""
    row, whole = survey.dims.shape(value), survey.dims.shape(product)
    if not row or not whole or len(row) > len(whole):
        return False
    return all(size == 1 for size in row[:-1]) and isinstance(row[-1], int) and row[-1] == whole[-1]


def matmul(node: ir.Node, survey: Survey, bias: Callable[[], ir.Value] | None = None) -> Plan:
    """`bias` gives a value for which `is_bias` holds."""
    first, second = operand(node, 0), operand(node, 1)
    left, right, result = (survey.shape(x, 2, 3, 4) for x in (first, second, node.outputs[0]))
    batch = range(len(right) - 2)
    if batch and not (len(left) == len(right) and all(survey.dims.same_dim(first, i, second, i) for i in batch)):
        raise Refused(f"{list(left)} and {list(right)} do not provably have one batch, and only a matrix is broadcast")
    if batch and bias:
        raise Refused("only a product with one matrix takes a row as its bias")
    layouts = _admitted(survey, left, right, result)
    row = survey.shape(bias()) if bias else ()

    def build(b: Builder) -> list[ir.Value]:
        x, w = operand(node, 0), operand(node, 1)
        operands = [b.stacked(x, left), b.stacked(w, right), _flat(b, bias(), row) if bias else None]
        (y,) = b.device("MatMul", list(zip(operands, (*layouts[:2], "1D"), strict=True)), layouts[2:])
        return [b.unstacked(y, result, x, left)]

    return Plan("MatMul", f"its operands provably have one batch, {list(left[:-2])}" if batch else WITHIN, build)


def gemm(node: ir.Node, survey: Survey) -> Plan:
    addend = optional(node, 2)
    factors = node.attributes.get_float("alpha", 1.0), node.attributes.get_float("beta", 1.0) if addend else 1.0
    if factors != (1, 1):
        raise Refused(f"its alpha and beta are {factors[0]:g} and {factors[1]:g}, and the device has neither")
    flipped = [bool(node.attributes.get_int(name)) for name in ("transA", "transB")]
    shapes = [survey.shape(operand(node, i), 2)[:: -1 if flip else 1] for i, flip in enumerate(flipped)]
    _admitted(survey, *shapes, survey.shape(node.outputs[0], 2))
    row = survey.shape(addend) if addend and is_bias(survey, addend, node.outputs[0]) else ()
    if addend and not row and not survey.dims.same_shape(addend, node.outputs[0]):
        raise Refused("its C is neither a row nor provably of the result's shape, and the device does not broadcast")

    def build(b: Builder) -> list[ir.Value]:
        x, w = (b.cpu("Transpose", operand(node, i)) if flip else operand(node, i) for i, flip in enumerate(flipped))
        bias = _flat(b, operand(node, 2), row) if row else None
        (y,) = b.device("MatMul", [(x, "2D"), (w, "2D"), (bias, "1D")], ["2D"])
        return b.device("Add", [(y, "2D"), (operand(node, 2), "2D")], ["2D"]) if addend and not row else [y]

    return Plan("MatMul", WITHIN, build)


def _admitted(survey: Survey, *shapes: Shape) -> list[str]:
    layouts = [USUAL[len(stacked(shape))] for shape in shapes]
    for shape, layout in zip(shapes, layouts, strict=True):
        survey.admit(stacked(shape), layout)
    return layouts


def _flat(b: Builder, row: ir.Value, shape: Shape) -> ir.Value:
    return b.cpu("Reshape", row, b.constant([-1])) if len(shape) > 1 else row
