"""Dimension analysis: which dynamic dimensions of one version of a graph are provably equal.

It applies the rules of `facts` in one sweep, and keeps the results to itself. Only the inputs' shapes are taken on
trust: what a model declares of any other value may be out of date, and gives no more than a type and a rank.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from opassay_fusions.analysis.equalities import Equation, Solution, demanded
from opassay_fusions.analysis.facts import given, inferred
from opassay_fusions.analysis.folding import Fact
from opassay_fusions.analysis.sizes import Shape, Size, Unknown, fresh, is_natural, named, substituted
from opassay_fusions.analysis.structure import graphs_in

Table = dict[ir.Value, Fact]


class StaleAnalysis(RuntimeError):
    """An analysis was asked about a graph that has changed since it was made."""


class DimAnalysis:
    """False means unproven. Every answer assumes that the model runs, and that none of its tensors is empty."""

    def __init__(self, model: ir.Model, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """`shapes` gives the real shapes of inputs, by name, in place of the declared ones."""
        self._model, self._version, self._held = model, _version(model), False
        self._facts: Table = {}
        self._equations: list[Equation] = []
        self._extents: set[Size] = set()
        """The sizes that some tensor has, and that are therefore not 0."""
        for value in model.graph.inputs:
            known = (shapes or {}).get(value.name or "")
            self._facts[value] = given(value) if known is None else Fact(value.dtype, tuple(known))
        self._sweep(model.graph, self._facts, {}, _needed(model.graph))
        self._solved = Solution(self._equations)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._fact(value).dtype

    def shape(self, value: ir.Value) -> Shape | None:
        """Sizes that compare equal are equal at run time. None if not even the rank is known."""
        shape = self._fact(value).shape
        return shape and tuple(map(self._solved, shape))

    def same_dim(self, a: ir.Value, i: int, b: ir.Value, j: int) -> bool:
        with self.held():
            left, right = self.shape(a), self.shape(b)
        return left is not None and right is not None and left[i] == right[j]

    def same_shape(self, a: ir.Value, b: ir.Value) -> bool:
        with self.held():
            left, right = self.shape(a), self.shape(b)
            if left is None or right is None or len(left) != len(right):
                return False
            return a is b or all(self.same_dim(a, i, b, i) for i in range(len(left)))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Each question walks the graph to see that it is unchanged. Those asked in here share a walk at each end."""
        if self._held:
            yield
            return
        self._require_current()
        self._held = True
        try:
            yield
        finally:
            self._held = False
        self._require_current()

    def _fact(self, value: ir.Value) -> Fact:
        if not self._held:
            self._require_current()
        if value not in self._facts:
            raise StaleAnalysis(f"'{value.name}' was not in the graph when it was analysed. Analyse it again.")
        return self._facts[value]

    def _require_current(self) -> None:
        if _version(self._model) != self._version:
            raise StaleAnalysis("The graph has changed since its dimensions were analysed. Analyse it again.")

    def _sweep(self, graph: ir.Graph, table: Table, attributes: Mapping[str, ir.Attr], certain: set[ir.Node]) -> None:
        """Only the nodes in `certain` are sure to run, so only their demands are true."""
        table.update({value: given(value) for value in graph.initializers.values() if value not in table})
        for node in graph:
            inputs = [None if x is None else table.get(x, Fact()) for x in node.inputs]
            bound = _bound(node, attributes)
            self._extents.update(size for x in inputs if x for size in x.shape or ())
            if node.op_type == "Reshape" and not node.domain and not bound.attributes.get_int("allowzero"):
                inputs[1:] = [target and self._without_zeros(target, inputs[0]) for target in inputs[1:]]
            if function := self._model.functions.get(node.op_identifier()):
                found = self._call(function, bound, inputs, node in certain)
            elif node.op_type == "Constant" and not node.domain:
                found = [given(bound.outputs[0])]
            elif graphs_in(node):
                found = self._control(node, table, attributes)
            else:
                found = inferred(bound, inputs, self._model.opset_imports.get(""), trusting=False)
            found = [*found, *[Fact()] * len(node.outputs)]
            table.update({y: _completed(known, y) for y, known in zip(node.outputs, found, strict=False)})
            if node in certain:
                self._equations += demanded(bound, inputs, found)

    def _without_zeros(self, target: Fact, x: Fact | None) -> Fact:
        """A computed size such as n / 2 may come out as 0, which tells a Reshape to keep its operand's size."""
        if target.content is None or target.content.dtype != object:
            return target
        kept, sizes = (x and x.shape) or (), target.sizes
        for i, size in enumerate(sizes):
            least = substituted(size, lambda symbol: int(symbol in self._extents))
            if isinstance(size, Unknown) and is_natural(size) and size not in self._extents and not least:
                sizes[i] = named(("unless zero", size, kept[i])) if i < len(kept) else fresh()
        return replace(target, content=np.array(sizes, object))

    def _call(self, function: ir.Function, call: ir.Node, inputs: list[Fact | None], certain: bool) -> Sequence[Fact]:
        table = {x: known for x, known in zip(function.inputs, inputs, strict=False) if known is not None}
        table |= {x: Fact() for x in function.inputs if x not in table}
        attributes = {name: a for name, a in function.attributes.items() if a.value is not None} | dict(call.attributes)
        self._sweep(function.graph, table, attributes, _needed(function.graph) if certain else set())
        return [table[y] for y in function.outputs]

    def _control(self, node: ir.Node, table: Table, attributes: Mapping[str, ir.Attr]) -> Sequence[Fact]:
        """A loop's own inputs may change from turn to turn, so their sizes are related to nothing outside."""
        graphs = graphs_in(node)
        for graph in graphs:
            for value in graph.inputs:
                shape = given(value).shape
                table[value] = Fact(value.dtype, shape and tuple(n if isinstance(n, int) else fresh() for n in shape))
            self._sweep(graph, table, attributes, set())
        if node.op_type != "If" or node.domain:
            return []
        return [_common(table[a], table[b]) for a, b in zip(*(graph.outputs for graph in graphs), strict=True)]


def _version(model: ir.Model) -> list[object]:
    """All that the analysis reads. Values are equal only to themselves, and this list keeps them alive."""
    state: list[object] = [dict(model.opset_imports)]
    for graph in (*model.graphs(), *(function.graph for function in model.functions.values())):
        state += [(x, x.dtype, str(x.shape)) for x in graph.inputs]
        state += [(x, _Same(x.const_value)) for x in graph.initializers.values()]
        state.append(tuple(graph.outputs))
        for node in graph:
            state.append((node.op_identifier(), node.inputs, node.outputs, *map(_Same, node.attributes.values())))
    return state


class _Same:
    """Compares by identity, where a tensor would compare by content."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.held is self.held


def _needed(graph: ir.Graph) -> set[ir.Node]:
    """A runtime may drop any other node."""
    needed, values = set(), set(graph.outputs)
    for node in reversed(graph):
        if values.intersection(node.outputs):
            needed.add(node)
            values.update(x for x in node.inputs if x is not None)
    return needed


def _bound(node: ir.Node, given_: Mapping[str, ir.Attr]) -> ir.Node:
    """A node of a function's body, with the attributes of the call in place of references to them."""
    if not any(a.is_ref() for a in node.attributes.values()):
        return node
    sources = {name: given_.get(a.ref_attr_name or "") if a.is_ref() else a for name, a in node.attributes.items()}
    attributes = [ir.Attr(name, a.type, a.value) for name, a in sources.items() if a is not None]
    outputs = [ir.Value(name=y.name) for y in node.outputs]
    return ir.Node(node.domain, node.op_type, [], attributes, overload=node.overload, outputs=outputs)


def _completed(found: Fact, value: ir.Value) -> Fact:
    if found.shape is None and value.shape is not None and isinstance(value.type, ir.TensorType):
        found = replace(found, shape=tuple(fresh() for _ in value.shape))
    return found if found.dtype else replace(found, dtype=value.dtype)


def _common(a: Fact, b: Fact) -> Fact:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(a.dtype)
    sizes: list[Size] = [m if m == n else fresh() for m, n in zip(a.shape, b.shape, strict=True)]
    return Fact(a.dtype, tuple(sizes))
