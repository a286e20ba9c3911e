"""One ONNX node, as an operator sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx import NodeProto, helper
from onnx.defs import OpSchema


@dataclass(frozen=True)
class Node:
    proto: NodeProto
    opsets: Mapping[str, int]
    schema: OpSchema
    attributes: Mapping[str, Any]
    """With the schema's defaults, and strings decoded."""
    types: tuple[int, ...]
    """The element type of each input; 0 where an optional one is absent."""
    results: tuple[int, ...]
    """The element type of each output; 0 where it is not wanted."""

    @property
    def opset(self) -> int:
        return self.opsets[domain_of(self.proto)]

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)


def domain_of(proto: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def label(proto: NodeProto) -> str:
    return f"'{proto.name or next(iter(proto.output), '')}' ({proto.op_type})"


@cache
def find_schema(op_type: str, version: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(proto: NodeProto, opsets: Mapping[str, int]) -> OpSchema | None:
    domain = domain_of(proto)
    return find_schema(proto.op_type, opsets[domain], domain) if domain in opsets else None


def with_defaults(proto: NodeProto, schema: OpSchema | None) -> dict[str, onnx.AttributeProto]:
    declared = schema.attributes.items() if schema else ()
    defaults = {name: a.default_value for name, a in declared if a.default_value.type}
    return defaults | {a.name: a for a in proto.attribute}


def parameter(parameters: Sequence[OpSchema.FormalParameter], index: int) -> OpSchema.FormalParameter:
    return parameters[min(index, len(parameters) - 1)]  # The last one may be variadic.


def make_node(proto: NodeProto, opsets: Mapping[str, int], schema: OpSchema, types: tuple[int, ...]) -> Node:
    attributes = {name: _decoded(helper.get_attribute_value(a)) for name, a in with_defaults(proto, schema).items()}
    return Node(proto, opsets, schema, attributes, types, _result_types(proto, opsets, schema, types))


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _result_types(
    proto: NodeProto, opsets: Mapping[str, int], schema: OpSchema, types: tuple[int, ...]
) -> tuple[int, ...]:
    """From the schema's type variables where they settle it, and from ONNX's own inference otherwise."""
    bound = {parameter(schema.inputs, i).type_str: t for i, t in reversed(list(enumerate(types))) if t}
    results = [bound.get(parameter(schema.outputs, i).type_str, 0) for i in range(len(proto.output))]
    if not all(results):
        known = {name: helper.make_tensor_type_proto(t, None) for name, t in zip(proto.input, types, strict=True) if t}
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, known, opset_imports=imports)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = {}
        for i, name in enumerate(proto.output):
            if not results[i]:
                element = inferred[name].tensor_type.elem_type if name in inferred else 0
                results[i] = element or _declared_type(proto, schema, i)
    return tuple(t if name else 0 for name, t in zip(proto.output, results, strict=True))


def _declared_type(proto: NodeProto, schema: OpSchema, index: int) -> int:
    allowed = sorted(parameter(schema.outputs, index).types)
    for attribute in proto.attribute:
        if attribute.name in ("output_datatype", "output_dtype", "dtype", "to") and attribute.i:
            return attribute.i
    if len(allowed) == 1:
        return onnx.TensorProto.DataType.Value(allowed[0].removeprefix("tensor(").removesuffix(")").upper())
    return onnx.TensorProto.FLOAT
