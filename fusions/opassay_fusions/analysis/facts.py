"""The type, the shape and, where it is small, the content of any value of a graph.

Exports with dynamic axes compute their sizes at run time, from Shape nodes. ONNX's own inference gives up there, so
that arithmetic is followed here on symbols. A fact is worked out when it is first asked for, and kept on its value.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opassay_fusions.analysis.folding import LARGEST, Fact
from opassay_fusions.analysis.inference import RULES
from opassay_fusions.analysis.sizes import Size, Unknown, fresh, named

_KEY = "opassay.fact"
# Exporters write these for sizes that have nothing to do with each other.
_NAMELESS = ("", "?", "None", "-1", "unk")

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


def fact(value: ir.Value) -> Fact:
    waiting = [value]
    while _KEY not in value.meta:
        current = waiting[-1]
        node = current.producer()
        if _KEY in current.meta:
            waiting.pop()
        elif node is None or (node.op_type == "Constant" and not node.domain):
            current.meta[_KEY] = given(current)
        elif missing := [x for x in node.inputs if x is not None and _KEY not in x.meta]:
            waiting += missing
        else:
            opset = None if node.graph is None else node.graph.opset_imports.get("")
            for output, found in zip(node.outputs, inferred(node, operands(node), opset), strict=True):
                output.meta[_KEY] = _completed(found, output)
    return value.meta[_KEY]


def declare(value: ir.Value, known: Fact) -> None:
    """For a value that a pass has made or changed. It is also written into the model, as far as ONNX can say it."""
    value.meta[_KEY] = known
    if known.dtype:
        value.type = ir.TensorType(known.dtype)
    if known.shape is not None and value.shape is None:
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in known.shape])


def stored(value: ir.Value) -> ir.TensorProtocol | None:
    """An initializer that is also an input is only a default."""
    return None if value.is_graph_input() else ir.convenience.get_const_tensor(value)


def constant(value: ir.Value) -> np.ndarray | None:
    content = fact(value).content
    if content is not None:
        return content if content.dtype != object else None
    return None if (tensor := stored(value)) is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    content = None if value is None else fact(value).content
    return float(content.item()) if content is not None and content.size == 1 and content.dtype != object else None


def operands(node: ir.Node) -> list[Fact | None]:
    return [None if x is None else fact(x) for x in node.inputs]


def given(value: ir.Value) -> Fact:
    """Of an input or a constant."""
    if (tensor := stored(value)) is None:
        return _completed(Fact(), value)
    small = tensor.size <= LARGEST and tensor.dtype != ir.DataType.STRING
    return Fact(tensor.dtype, tuple(tensor.shape.numpy()), tensor.numpy() if small else None)


def _completed(found: Fact, value: ir.Value) -> Fact:
    """What the model declares counts only where nothing could be proved, since it may be out of date."""
    if found.shape is None and value.shape is not None and isinstance(value.type, ir.TensorType):
        found = replace(found, shape=tuple(map(_declared, value.shape)))
    return found if found.dtype else replace(found, dtype=value.dtype)


def _declared(size: int | ir.SymbolicDim) -> Size:
    if isinstance(size, int):
        return size if size >= 0 else fresh()
    return fresh() if (size.value or "") in _NAMELESS else named(size.value)


def inferred(node: ir.Node, inputs: Sequence[Fact | None], opset: int | None, trusting: bool = True) -> Sequence[Fact]:
    """With `trusting`, a size that cannot be inferred is taken from what the model declares."""
    if not node.domain and node.op_type in RULES:
        # A rule raises where something that it needs is not known.
        with suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError), np.errstate(all="ignore"):
            found = RULES[node.op_type](node, *inputs)
            return found if isinstance(found, list) else [found]
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError):
        return _by_onnx(node, inputs, opset, trusting)
    return [Fact()] * len(node.outputs)


def _by_onnx(node: ir.Node, inputs: Sequence[Fact | None], opset: int | None, trusting: bool) -> list[Fact]:
    attributes = node.attributes.values()
    if node.domain or not opset or any(a.type is ir.AttributeType.GRAPH or a.is_ref() for a in attributes):
        raise ValueError("ONNX cannot infer this node by itself")
    names: dict[Unknown, str] = {}
    types, contents = {}, {}
    for i, x in enumerate(inputs):
        if x is not None:
            shape: Any = x.shape and [
                n if isinstance(n, int) else names.setdefault(n, f"s{len(names)}") for n in x.shape
            ]
            types[f"x{i}"] = onnx.helper.make_tensor_type_proto(x.dtype or 0, shape)
            if x.content is not None and x.content.dtype == np.int64:
                contents[f"x{i}"] = onnx.numpy_helper.from_array(x.content)
    outputs = [f"y{i}" for i in range(len(node.outputs))]
    proto = onnx.helper.make_node(node.op_type, [f"x{i}" if x else "" for i, x in enumerate(inputs)], outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, attributes))
    found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(node.op_type, opset), proto, types, contents)
    sizes = {name: size for size, name in names.items()}

    def converted(kind: onnx.TypeProto.Tensor, value: ir.Value) -> Fact:
        dims = kind.shape.dim
        usable = trusting and value.shape is not None and len(value.shape) == len(dims)
        declared: Any = value.shape if usable else [-1] * len(dims)
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param) or _declared(said)
            for dim, said in zip(dims, declared, strict=True)
        )
        return Fact(ir.DataType(kind.elem_type) or None, shape if kind.HasField("shape") else None)

    return [
        converted(found.get(n, onnx.TypeProto()).tensor_type, y) for n, y in zip(outputs, node.outputs, strict=True)
    ]
