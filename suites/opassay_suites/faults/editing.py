"""Two ways to make a wrong pass out of a right one."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from opassay_suites.graphs import Rewrite

Edit = Callable[[ModelProto], None]


def after(right: Rewrite) -> Callable[[Edit], Rewrite]:
    """It matches rightly, and rewrites wrongly: the edit is made to each result."""

    def decorate(edit: Edit) -> Rewrite:
        @wraps(edit)
        def wrong(model: ModelProto) -> ModelProto:
            if (result := right(model)) != model:
                edit(result)
                result.graph.ClearField("value_info")
            return result

        return wrong

    return decorate


def blind(right: Rewrite) -> Callable[[Edit], Rewrite]:
    """It matches too much: the edit erases a difference that it should have seen."""

    def decorate(edit: Edit) -> Rewrite:
        @wraps(edit)
        def wrong(model: ModelProto) -> ModelProto:
            seen = ModelProto.FromString(model.SerializeToString())
            edit(seen)
            return result if (result := right(seen)) != seen else model

        return wrong

    return decorate


def nodes(model: ModelProto, op_type: str) -> Iterator[NodeProto]:
    return (node for node in model.graph.node if node.op_type == op_type)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def change_constant(model: ModelProto, name: str, change: Callable[[np.ndarray], Any]) -> None:
    tensors = [tensor for tensor in model.graph.initializer if tensor.name == name]
    tensors += [node.attribute[0].t for node in nodes(model, "Constant") if node.output[0] == name]
    for tensor in tensors:
        before = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(before), before.dtype), tensor.name))


def constant_behind(model: ModelProto, name: str) -> str:
    """Follows first inputs up to a constant."""
    makers = {node.output[0]: node for node in model.graph.node if node.input}
    while name in makers:
        name = makers[name].input[0]
    return name
