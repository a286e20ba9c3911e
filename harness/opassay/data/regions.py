"""The part of a graph that a device computes in a format of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnx import GraphProto, ModelProto, NodeProto

from opassay.data.model_file import reads, subgraphs


@dataclass(frozen=True)
class Region:
    format: str
    values: frozenset[str]
    """The results of its nodes. Their operands are converted on the way in."""


def everywhere(fmt: str, model: ModelProto) -> Region:
    """For a device that does not say what it took."""
    nodes = (node for node in _in_order(model.graph) if node.op_type != "Constant" and not subgraphs(node))
    return Region(fmt, frozenset(name for node in nodes for name in node.output))


def carried_over(region: Region, rewritten: ModelProto, original: ModelProto) -> Region:
    """The region of `original` that answers to a region of a model made from it.

    The values that both have cut them into pieces. A piece is inside if any node of its counterpart is.
    """
    after, before = list(_in_order(rewritten.graph)), list(_in_order(original.graph))
    shared = {name for node in after for name in node.output} & {name for node in before for name in node.output}
    reached = set(region.values)
    for node in after:
        # What happens inside an If or a Loop is settled there, node by node.
        sources = [*node.input, *(y.name for inner in subgraphs(node) for y in inner.output)]
        if any(name in reached and name not in shared for name in sources):
            reached.update(node.output)
    inside = reached & shared
    makers = {name: node for node in before for name in node.output if name and node.op_type != "Constant"}
    for node in reversed(before):
        if inside.intersection(filter(None, node.output)):
            inside.update(node.output, (name for name in reads(node) if name in makers and name not in shared))
    return replace(region, values=frozenset(inside - {""}))


def _in_order(graph: GraphProto) -> Iterator[NodeProto]:
    """A node comes after those of its own subgraphs."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _in_order(inner)
        yield node
