"""Makes the nodes that take the place of an operator: stick, compute, unstick, and any reshaping around them."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from opassay_fusions.analysis.sizes import Shape, Size
from opassay_fusions.analysis.structure import inputs_of
from opassay_fusions.nnpa import dialect
from opassay_fusions.nnpa.dialect import DOMAIN

STUCK = "_stuck"
"""Added to a value's name for its form on the device."""


class Builder:
    """Nodes go in before `anchor`, and are named after it."""

    anchor: ir.Node

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.computing: list[ir.Node] = []
        """The operators that were made for the device since this was last cleared."""
        self._taken = {node.name for node in model.graph.all_nodes()}
        for graph in model.graphs():
            values = (*graph.inputs, *graph.initializers.values(), *(y for node in graph for y in node.outputs))
            self._taken.update(value.name for value in values)
        self._stacks: dict[tuple[object, ir.Value], tuple[ir.Value, ir.Value]] = {}

    def unique(self, name: str) -> str:
        free = next(n for i in count() if (n := f"{name}_{i}" if i else name) not in self._taken)
        self._taken.add(free)
        return free

    def node(
        self, domain: str, op_type: str, inputs: Sequence[ir.Value | None], names: Sequence[str], **attributes: Any
    ) -> ir.Node:
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = [ir.Value(name=self.unique(name)) for name in names]
        name = self.unique(f"{outputs[0].name}_{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)
        if domain:
            dialect.define(self.model, node)
        dialect.stand_for(node)
        self.anchor.prepend(node)
        return node

    def cpu(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.node("", op_type, inputs, [f"{self._base}_{op_type.lower()}"], **attributes).outputs[0]

    def constant(self, content: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        return self.cpu("Constant", value=ir.tensor(np.asarray(content, dtype.numpy() if dtype else None)))

    def stick(self, value: ir.Value, layout: str) -> ir.Value:
        return self.node(DOMAIN, "Stick", [value], [f"{value.name}_{layout}"], layout=layout).outputs[0]

    def unstick(self, value: ir.Value, layout: str) -> ir.Value:
        return self.node(DOMAIN, "Unstick", [value], [(value.name or "").removesuffix(STUCK)], layout=layout).outputs[0]

    def device(
        self, op_type: str, operands: Sequence[tuple[ir.Value | None, str]], layouts: Sequence[str], **attributes: Any
    ) -> list[ir.Value]:
        """Each operand comes with the layout that it is stuck in, and `layouts` are those of the results."""
        stuck = [None if value is None else self.stick(value, layout) for value, layout in operands]
        node = self.node(DOMAIN, op_type, stuck, [self._base + STUCK] * len(layouts), **attributes)
        self.computing.append(node)
        return list(map(self.unstick, node.outputs, layouts))

    def on_cpu(self, value: ir.Value, layout: str) -> ir.Value:
        """A stuck value as the CPU has it, from a new unstick only if it has to be."""
        maker = value.producer()
        if maker is not None and dialect.is_op(maker, *dialect.STICKS):
            return inputs_of(maker)[0]
        return self.unstick(value, layout)

    def replace(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        """Each result takes over the name, the type and the uses of one of the node's."""
        assert node.graph is not None
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                new.name, new.type, new.shape = old.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)

    def stacked(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Products and softmax take one batch axis, so two are merged on the CPU."""
        return self._stack(value, shape)[0] if len(shape) == 4 else value

    def unstacked(self, value: ir.Value, shape: Shape, like: ir.Value, like_shape: Shape) -> ir.Value:
        """To `shape`, whose batch axes are those of `like`. The next product can take `value` as it is."""
        if len(shape) != 4:
            return value
        batch = self._stack(like, like_shape)[1]
        result = self.cpu("Reshape", value, self.cpu("Concat", batch, self._sizes(value, shape[2:], 1), axis=0))
        self._stacks[self.anchor.graph, result] = value, batch
        return result

    def _stack(self, value: ir.Value, shape: Shape) -> tuple[ir.Value, ir.Value]:
        key = self.anchor.graph, value
        if key not in self._stacks:
            target = self.cpu("Concat", self.constant([-1]), self._sizes(value, shape[2:], 2), axis=0)
            self._stacks[key] = self.cpu("Reshape", value, target), self._sizes(value, shape[:2], 0)
        return self._stacks[key]

    def _sizes(self, value: ir.Value, known: Sequence[Size], start: int) -> ir.Value:
        if all(isinstance(size, int) for size in known):
            return self.constant(known)
        return self.cpu("Gather", self.cpu("Shape", value), self.constant([start, start + 1]))

    @property
    def _base(self) -> str:
        return next((y.name for y in self.anchor.outputs if y.name), "result")
