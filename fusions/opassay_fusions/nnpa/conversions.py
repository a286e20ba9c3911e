"""Removes the conversions that a graph does not need."""

import onnx_ir as ir

from opassay_fusions.analysis.facts import stored
from opassay_fusions.analysis.structure import graphs_in, inputs_of
from opassay_fusions.nnpa import dialect
from opassay_fusions.nnpa.dialect import DOMAIN, STICKS, is_op, layout_of
from opassay_fusions.rewriting import nodes_of, remove_unused

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


def constants_of(model: ir.Model) -> set[ir.Value]:
    """The values that a compiler works out once."""
    known = {x for graph in model.graphs() for x in graph.initializers.values() if stored(x) is not None}
    for node in nodes_of(model):
        foldable = node.domain != DOMAIN and not node.op_type.startswith(_RANDOM) and not graphs_in(node)
        if foldable and known.issuperset(inputs_of(node)):
            known.update(node.outputs)
    return known


def undoes(later: ir.Node, earlier: ir.Node) -> bool:
    """To unstick what was stuck gives the value back, less its rounding. The other way, the layouts must agree."""
    if is_op(later, "Unstick"):
        return is_op(earlier, *STICKS)
    return is_op(earlier, "Unstick") and layout_of(later) == layout_of(earlier)


def tidy(model: ir.Model) -> None:
    """Cancels adjacent conversions, shares equal ones, and marks those of constants as done at compile time."""
    constants = constants_of(model)
    first: dict[object, ir.Value] = {}
    loosened = []
    for node in [node for node in nodes_of(model) if is_op(node, *dialect.CONVERSIONS)]:
        (source,), (result,) = inputs_of(node), node.outputs
        loosened.append(result)
        if node.op_type == "Stick" and source in constants:
            node.op_type = "StickifiedConstant"
            dialect.define(model, node)
        earlier = source.producer()
        if earlier is not None and undoes(node, earlier):
            same = inputs_of(earlier)[0]
        else:
            same = first.setdefault((node.graph, source, layout_of(node)), result)
        if same is not result and not result.is_graph_output():
            result.replace_all_uses_with(same)
        elif same is not result:  # An output keeps its name.
            node.domain, node.op_type = "", "Identity"
            node.attributes.clear()
            node.replace_input_with(0, same)
            loosened.append(source)
    remove_unused(loosened)
    dialect.drop_unused_functions(model)
