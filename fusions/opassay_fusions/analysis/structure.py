"""Reads through the several ways in which exporters spell one thing."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from opassay_fusions.analysis.facts import FLOATS, fact, operands, scalar
from opassay_fusions.analysis.inference import lengths_of, slices_of


def maker(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that produces a value, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and not node.domain else None


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [x for x in node.inputs if x is not None]


def name_of(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or node.op_type


def uncast(value: ir.Value) -> ir.Value:
    """Past Identity, and past casts from one float type to another."""
    while (node := maker(value, "Cast", "CastLike", "Identity")) is not None:
        source = inputs_of(node)[0]
        if fact(value).dtype not in FLOATS or fact(source).dtype not in FLOATS:
            break
        value = source
    return value


@dataclass(frozen=True)
class Part:
    """A value that is cut from another along one axis."""

    whole: ir.Value
    axis: int | None
    """None if it is not known, or if several are cut."""
    taken: range | None
    """None if it cannot be proved."""


def part_of(value: ir.Value) -> Part | None:
    node, index = maker(value, "Slice", "Split", "SequenceAt"), value.index() or 0
    if node is not None and node.op_type == "SequenceAt":
        position, node = scalar(node.inputs[1]), maker(node.inputs[0], "SplitToSequence")
        if position is None or fact(value).shape is None:
            return None
        index = int(position)
    if node is None:
        return None
    whole, axis = inputs_of(node)[0], None
    try:
        if node.op_type == "Slice":
            cuts = slices_of(node, fact(whole), *operands(node)[1:]) or {len(fact(whole).dims) - 1: slice(None)}
            ((axis, cut),) = cuts.items()
        else:
            axis, lengths = lengths_of(node, fact(whole), *operands(node)[1:])
            start = sum(lengths[: index % len(lengths)])
            cut = slice(start, start + lengths[index])
        return Part(whole, axis, range(fact(whole).dims[axis])[cut])  # type: ignore[arg-type]
    except (TypeError, ValueError, LookupError):  # An unknown size is no index.
        return Part(whole, axis, None)


def between(root: ir.Node, leaves: Collection[ir.Value], depth: int = 16) -> list[ir.Value]:
    """The values that are computed from `leaves` on the way to `root`."""
    reached: dict[ir.Value, bool] = dict.fromkeys(leaves, True)

    def reaches(value: ir.Value, left: int) -> bool:
        if value not in reached:
            node = value.producer()
            follows = node is not None and left > 0 and node.op_type != "Shape" and fact(value).content is None
            reached[value] = node is not None and follows and sum(reaches(x, left - 1) for x in inputs_of(node)) > 0
        return reached[value]

    for value in inputs_of(root):
        reaches(value, depth)
    return [value for value, found in reached.items() if found and value not in leaves]


def outside_use(values: Iterable[ir.Value], root: ir.Node) -> str | None:
    """In words, how one of these values is needed other than on the way to `root`. Its shape or type is no use."""
    values = list(values)
    inside = {root, *(value.producer() for value in values)}
    for value in values:
        if value.is_graph_output():
            return f"'{value.name}' is also an output of the graph"
        for user, position in value.uses():
            if user not in inside and (user.op_type, position) not in (("Shape", 0), ("CastLike", 1)):
                return f"'{value.name}' is also used by '{name_of(user)}'"
    return None


def graphs_in(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a loop."""
    return [a.as_graph() for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH and not a.is_ref()]
