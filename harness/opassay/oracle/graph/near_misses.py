"""Graphs that differ from a given one in one respect. A pass that matches too much takes them for the original."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from opassay.oracle.graph.node import domain_of, label, schema_of, with_defaults
from opassay.oracle.graph.types import FORMATS, numpy_dtype, type_name

Change = Callable[[GraphProto], None]

_SIBLINGS = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "Min": "Max",
    "Max": "Min",
    "Cos": "Sin",
    "Sin": "Cos",
    "Sigmoid": "Tanh",
    "Tanh": "Erf",
    "Erf": "Tanh",
    "Neg": "Identity",
    "ReduceMean": "ReduceSum",
    "ReduceSum": "ReduceMean",
}
_OTHER_WORDS = {b"none": b"tanh", b"tanh": b"none", b"constant": b"edge", b"nearest": b"linear"}
_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)
# Far more than any rounding of a constant, and less than the tolerance with which matchers often compare.
_SLIGHTLY = 1.001
# Longer lists of integers are data, and not axes or sizes.
_FEW = 8


@dataclass(frozen=True)
class NearMiss:
    kind: str
    """"attribute", "constant", "operands", "operator", "consumer", "dtype" or "shape"."""
    means: str
    change: Change

    def applied_to(self, model: ModelProto) -> ModelProto | None:
        """With the types of its outputs worked out anew. None if that is not valid ONNX."""
        changed = ModelProto()
        changed.CopyFrom(model)
        self.change(changed.graph)
        changed.graph.ClearField("value_info")
        for output in changed.graph.output:
            output.ClearField("type")
        try:
            changed = onnx.shape_inference.infer_shapes(changed, check_type=True, strict_mode=True, data_prop=True)
            for output, before in zip(changed.graph.output, model.graph.output, strict=False):
                if not output.type.tensor_type.HasField("shape"):  # The checker wants a rank.
                    rank = len(before.type.tensor_type.shape.dim)
                    output.type.tensor_type.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * rank)
            onnx.checker.check_model(changed)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return None
        return changed


def near_misses(model: ModelProto) -> list[NearMiss]:
    """Many are not valid, which `applied_to` finds out."""
    graph, opsets = model.graph, {domain_of(entry): entry.version for entry in model.opset_import}
    constants = dict(_constants(graph))
    found = [*_of_types(graph), *_of_shapes(graph)]
    for i, node in enumerate(graph.node):
        if node.op_type != "Constant":
            found += _of_attributes(i, node, with_defaults(node, schema_of(node, opsets)))
            found += _of_constants(i, node, constants)
            found += _of_wiring(i, node, graph)
    return found


def _constants(graph: GraphProto) -> Iterator[tuple[str, np.ndarray]]:
    yield from ((tensor.name, numpy_helper.to_array(tensor)) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and (attribute := node.attribute[0]).name == "value":
            yield node.output[0], numpy_helper.to_array(attribute.t)
        elif node.op_type == "Constant" and attribute.name.startswith(("value_int", "value_float")):
            dtype = np.int64 if "int" in attribute.name else np.float32
            yield node.output[0], np.array(helper.get_attribute_value(attribute), dtype)


def _of_attributes(i: int, node: NodeProto, attributes: dict[str, AttributeProto]) -> Iterator[NearMiss]:
    def change(name: str, value: object, graph: GraphProto) -> None:
        kept = [a for a in graph.node[i].attribute if a.name != name]
        graph.node[i].ClearField("attribute")
        graph.node[i].attribute.extend([*kept, helper.make_attribute(name, value)])

    for name, attribute in attributes.items():
        value = helper.get_attribute_value(attribute)
        others: list[Any] = []
        if name == "to":
            others = list(_TYPES)
        elif attribute.type == AttributeProto.INT:
            others = [0, 1, -1, -2, value - 1] if "axis" in name else [int(not value), value + 1][: 1 + (value > 1)]
        elif attribute.type == AttributeProto.FLOAT:
            others = [value * _SLIGHTLY, value * 2, value + 0.5]
        elif attribute.type == AttributeProto.INTS:
            others = [changed.tolist() for changed in _other_integers(np.array(value, np.int64))]
        elif attribute.type == AttributeProto.STRING and value in _OTHER_WORDS:
            others = [_OTHER_WORDS[value]]
        for other in {repr(other): other for other in others if other != value and other != []}.values():
            shown = type_name(other) if name == "to" else other.decode() if isinstance(other, bytes) else other
            yield NearMiss("attribute", f"{label(node)} with {name} = {shown}", partial(change, name, other))


def _other_integers(x: np.ndarray) -> Iterator[np.ndarray]:
    flat = x.ravel()
    for j in range(flat.size) if flat.size <= _FEW else ():
        for number in {int(flat[j]) - 1, int(flat[j]) + 1, 0} - {int(flat[j])}:
            if np.iinfo(x.dtype).min <= number <= np.iinfo(x.dtype).max:
                yield np.where(np.arange(flat.size) == j, x.dtype.type(number), flat).reshape(x.shape)
    for j in range(min(flat.size, _FEW) - 1):
        for shift in (0, 1):  # Swapped, as for a permutation; or with the same sum, as for the lengths of a split.
            changed = flat.copy()
            changed[j : j + 2] = (flat[j] + 1, flat[j + 1] - 1) if shift else (flat[j + 1], flat[j])
            if not np.array_equal(changed, flat):
                yield changed.reshape(x.shape)


def _other_floats(x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    wide = x.astype(np.float64)
    if x.size == 1:
        yield from ((f"{y.item():g}", y) for y in (wide * _SLIGHTLY, wide * 2, wide + 1, -wide))
        yield "five axes of size 1", wide.reshape((1,) * 5)
        return
    yield "its last element changed", wide + (np.arange(x.size) == x.size - 1).reshape(x.shape)
    yield "its sign changed", -wide
    yield "one element left", wide.ravel()[:1]
    yield "one more axis at the end", wide[..., None]
    if x.ndim > 1:
        yield "its last two axes swapped", wide.swapaxes(-1, -2)


def _of_constants(i: int, node: NodeProto, constants: dict[str, np.ndarray]) -> Iterator[NearMiss]:
    def change(position: int, content: np.ndarray, graph: GraphProto) -> None:
        graph.node[i].input[position] = name = f"{node.input[position]}_near_miss"
        graph.initializer.append(numpy_helper.from_array(np.asarray(content), name))

    for position, name in enumerate(node.input):
        x = constants.get(name)
        if x is None or not x.size or x.dtype == np.bool_:
            continue
        if x.dtype.kind in "iu":
            others = [(str(y.tolist()) if y.size <= _FEW else "two swapped or moved", y) for y in _other_integers(x)]
        else:
            others = list(_other_floats(x)) if helper.np_dtype_to_tensor_dtype(x.dtype) in FORMATS else []
        for how, other in others:
            means = f"{label(node)} with {how} for its constant '{name}'"
            yield NearMiss("constant", means, partial(change, position, np.asarray(other).astype(x.dtype)))


def _of_wiring(i: int, node: NodeProto, whole: GraphProto) -> Iterator[NearMiss]:
    def rewire(part: str, names: dict[int, str], graph: GraphProto) -> None:
        for position, name in names.items():
            getattr(graph.node[i], part)[position] = name

    def expose(name: str, consumer: str | None, graph: GraphProto) -> None:
        if consumer:
            graph.node.append(helper.make_node(consumer, [name], [name := f"{name}_near_miss"]))
        graph.output.add(name=name)

    for part, names in (("input", list(node.input)), ("output", list(node.output))):
        for (j, a), (k, b) in combinations(enumerate(names[:3]), 2):
            if a and b and a != b:
                means = f"{label(node)} with its {part}s '{a}' and '{b}' swapped"
                yield NearMiss("operands", means, partial(rewire, part, {j: b, k: a}))
    if len(node.input) == 2 and node.input[0] != node.input[1]:
        for j, name in enumerate(node.input):
            yield NearMiss("operands", f"{label(node)} with '{name}' twice", partial(rewire, "input", {1 - j: name}))
    for j, name in enumerate(node.input):  # As in act(a) * a: another result of the same Split.
        for other in next((maker.output for maker in whole.node if name and name in maker.output), []):
            if other != name:
                yield NearMiss("operands", f"{label(node)} on '{other}'", partial(rewire, "input", {j: other}))
    if sibling := _SIBLINGS.get(node.op_type):
        yield NearMiss("operator", f"{label(node)} as {sibling}", lambda g: setattr(g.node[i], "op_type", sibling))
    for name in filter(None, node.output):
        if name not in {output.name for output in whole.output}:
            yield NearMiss("consumer", f"'{name}' as an output too", partial(expose, name, None))
            yield NearMiss("consumer", f"'{name}' with a second consumer", partial(expose, name, "Abs"))


def _of_types(whole: GraphProto) -> Iterator[NearMiss]:
    def change(old: int, new: int, graph: GraphProto) -> None:
        for name, content in list(_constants(graph)):
            if content.dtype == numpy_dtype(old):
                with np.errstate(all="ignore"):
                    tensor = numpy_helper.from_array(content.astype(numpy_dtype(new)), name)
                _put(graph, tensor)
        for info in graph.input:
            if info.type.tensor_type.elem_type == old:
                info.type.tensor_type.elem_type = new
        for attribute in (a for node in graph.node for a in node.attribute if a.name == "to" and a.i == old):
            attribute.i = new

    for old in dict.fromkeys(t for x in whole.input if (t := x.type.tensor_type.elem_type) in FORMATS):
        for new in (new for new in _TYPES if new != old):
            yield NearMiss("dtype", f"{type_name(new)} in place of {type_name(old)}", partial(change, old, new))


def _put(graph: GraphProto, tensor: TensorProto) -> None:
    for stored in graph.initializer:
        if stored.name == tensor.name:
            stored.CopyFrom(tensor)
    for node in graph.node:
        if node.op_type == "Constant" and node.output[0] == tensor.name:
            node.attribute[0].CopyFrom(helper.make_attribute("value", tensor))


def _of_shapes(whole: GraphProto) -> Iterator[NearMiss]:
    def change(i: int, dims: list[onnx.TensorShapeProto.Dimension], graph: GraphProto) -> None:
        graph.input[i].type.tensor_type.shape.CopyFrom(onnx.TensorShapeProto(dim=dims))

    one, stored = onnx.TensorShapeProto.Dimension(dim_value=1), {tensor.name for tensor in whole.initializer}
    for i, info in enumerate(whole.input):
        dims = [] if info.name in stored else list(info.type.tensor_type.shape.dim)
        others = {f"size 1 along axis {j}": [*dims[:j], one, *dims[j + 1 :]] for j, d in enumerate(dims) if d != one}
        if len(dims) > 1:
            others |= {"only its last axis": dims[-1:], "only its last axis but one": dims[-2:-1]}
            others |= {"its first axis left out": dims[1:]} if len(dims) > 2 else {}
        others |= {"its first axis twice": [dims[0], *dims]} if dims else {}
        yield from (NearMiss("shape", f"'{info.name}' with {how}", partial(change, i, d)) for how, d in others.items())
