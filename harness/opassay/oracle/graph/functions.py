"""Function bodies: a model's own, and those by which the standard defines its composite operators."""

from collections.abc import Mapping, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema

from opassay.oracle.graph.node import Node, domain_of, with_defaults


def local_function(model: ModelProto, node: NodeProto) -> FunctionProto | None:
    key = (node.domain, node.op_type, node.overload)
    return next((f for f in model.functions if (f.domain, f.name, f.overload) == key), None)


def standard_function(node: Node, shapes: Sequence[Sequence[int] | None]) -> FunctionProto | None:
    """Running the body, not `onnx.reference`, keeps every step in float64 and gives each its own noise."""
    schema = node.schema
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= node.opset]:  # type: ignore[attr-defined]
        types = [
            helper.make_tensor_type_proto(t, shape) if t else TypeProto()
            for t, shape in zip(node.types, shapes, strict=True)
        ]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions), node.proto.SerializeToString(), [t.SerializeToString() for t in types]
        )
    elif versions := [v for v in schema.function_opset_versions if v <= node.opset]:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    else:
        return None
    function = FunctionProto.FromString(text)
    return function if function.node else None


def body(
    function: FunctionProto, call: NodeProto, schema: OpSchema | None, opsets: Mapping[str, int]
) -> tuple[GraphProto, dict[str, int]]:
    """The function as a graph, with this call's attributes filled in, and the opsets that it runs under."""
    attributes = {a.name: a for a in function.attribute_proto} | with_defaults(call, schema)
    absent = {name for i, name in enumerate(function.input) if i >= len(call.input) or not call.input[i]}
    # Outputs that the caller does not want may be left out of a standard body.
    outputs = [name if wanted else "" for name, wanted in zip(function.output, call.output, strict=False)]
    inputs, results = ([helper.make_empty_tensor_value_info(n) for n in names] for names in (function.input, outputs))
    graph = helper.make_graph(function.node, function.name, inputs, results)
    _bind(graph, attributes, absent, call.name or call.op_type)
    return graph, {**opsets, **{domain_of(entry): entry.version for entry in function.opset_import}}


def _bind(graph: GraphProto, attributes: Mapping[str, AttributeProto], absent: set[str], caller: str) -> None:
    for node in graph.node:
        node.name = f"{caller}/{node.name or node.op_type}"
        node.input[:] = ["" if name in absent else name for name in node.input]
        for i in reversed(range(len(node.attribute))):
            attribute = node.attribute[i]
            name, source = attribute.name, attribute.ref_attr_name
            if source in attributes:
                attribute.CopyFrom(attributes[source])
                attribute.name = name
            elif source:
                del node.attribute[i]
            elif attribute.type == AttributeProto.GRAPH:
                _bind(attribute.g, attributes, absent, caller)
