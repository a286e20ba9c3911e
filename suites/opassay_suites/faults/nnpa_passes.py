"""Wrong placements on NNPA. Each is the real pass with one of its parts exchanged."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import onnx_ir as ir

from opassay.data.passes import Account, Pass
from opassay_fusions import onnx_to_zhigh, zhigh_to_onnx
from opassay_fusions.analysis.dimensions import DimAnalysis
from opassay_fusions.nnpa import conversions, dialect, limits, lowering, planning
from opassay_fusions.nnpa.dialect import DOMAIN, STICKS, is_op
from opassay_fusions.passes import onnx_to_zhigh as lowering_pass
from opassay_fusions.passes import zhigh_to_onnx as return_pass
from opassay_fusions.rewriting import Refused, nodes_of

Change = Callable[[ir.Model], AbstractContextManager[Any]]


def in_both_passes(name: str, inputs: int = 1) -> Pass:
    def run(model: ir.Model) -> Account:
        first, second = onnx_to_zhigh.run(model, **onnx_to_zhigh.options), zhigh_to_onnx.run(model, inputs=inputs)
        return Account(first.fired + second.fired, first.refused + second.refused)

    return replace(onnx_to_zhigh, name=name, run=run, patterns=(), options={})


def _changed(right: Pass) -> Callable[[Change], Pass]:
    def decorate(change: Change) -> Pass:
        def run(model: ir.Model, **options: float) -> Account:
            with change(model):
                return right.run(model, **options)

        return replace(right, name=change.__name__, run=run, patterns=())

    return decorate


_lowering, _returning = _changed(onnx_to_zhigh), _changed(in_both_passes("placing"))


@_lowering
def analysis_before_fusing(model: ir.Model) -> Any:
    """As upstream's did, it answers from the graph as it was, and so knows nothing of the fused values."""
    early = DimAnalysis(model)
    with early.held():
        shapes = {y: early.shape(y) for node in nodes_of(model) for y in (*node.inputs, *node.outputs) if y is not None}

    class Stale(DimAnalysis):
        def same_dim(self, a: ir.Value, i: int, b: ir.Value, j: int) -> bool:
            left, right = shapes.get(a), shapes.get(b)
            return left is not None and right is not None and left[i] == right[j]

    return patch.object(lowering_pass, "DimAnalysis", Stale)


@_lowering
def unknowns_are_equal(model: ir.Model) -> Any:
    class Credulous(DimAnalysis):
        def same_dim(self, a: ir.Value, i: int, b: ir.Value, j: int) -> bool:
            sizes = (self.shape(a) or ())[i], (self.shape(b) or ())[j]
            return sizes[0] == sizes[1] or not any(isinstance(size, int) for size in sizes)

    return patch.object(lowering_pass, "DimAnalysis", Credulous)


@_lowering
def offloads_a_broadcast(model: ir.Model) -> Any:
    class Broadcasting(DimAnalysis):
        def same_dim(self, a: ir.Value, i: int, b: ir.Value, j: int) -> bool:
            return super().same_dim(a, i, b, j) or 1 in ((self.shape(a) or ())[i], (self.shape(b) or ())[j])

    return patch.object(lowering_pass, "DimAnalysis", Broadcasting)


@_lowering
def offloads_rank_5(model: ir.Model) -> Any:
    """It sees only the last four axes."""
    shape = DimAnalysis.shape
    return patch.object(DimAnalysis, "shape", lambda dims, value: (found := shape(dims, value)) and found[-4:])


@_lowering
def offloads_32769(model: ir.Model) -> Any:
    return patch.dict(limits.MACHINES, z16=replace(limits.MACHINES["z16"], longest=(32_769,) * 4))


@_lowering
def cancels_across_layouts(model: ir.Model) -> Any:
    return patch.object(
        conversions,
        "undoes",
        lambda later, earlier: (
            is_op(earlier, "Unstick") != is_op(later, "Unstick") and is_op(earlier, *dialect.CONVERSIONS)
        ),
    )


@_lowering
def follows_hash_order(model: ir.Model) -> Any:
    """It stops halfway through a set of names. Within one process it always does the same."""
    names = list({node.name for node in nodes_of(model)})

    def unless_late(node: ir.Node, survey: planning.Survey) -> planning.Plan:
        if node.name in names[len(names) // 2 :]:
            raise Refused("the device is full")
        return rule(node, survey)

    rule = lowering.SINGLE["Tanh"]
    return patch.dict(lowering.SINGLE, Tanh=unless_late)


def _calls_sub_for_add(model: ir.Model, **options: float) -> Account:
    """Its function still means Add, so only the device's result shows it."""
    account = onnx_to_zhigh.run(model, **options)
    if function := model.functions.pop((DOMAIN, "Add", ""), None):
        function.name = "Sub"
        model.functions[function.identifier()] = function
    for node in nodes_of(model):
        node.op_type = "Sub" if is_op(node, "Add") else node.op_type
    return account


calls_sub_for_add = replace(onnx_to_zhigh, name="calls_sub_for_add", run=_calls_sub_for_add, patterns=())


@_returning
def takes_back_div(model: ir.Model) -> Any:
    return patch.object(return_pass, "LIGHT", (*return_pass.LIGHT, "Div"))


def _overlooking(overlooked: Callable[[ir.Value], bool]) -> Any:
    objection = return_pass.objection_to
    return patch.object(return_pass, "objection_to", lambda value: None if overlooked(value) else objection(value))


@_returning
def takes_back_for_a_shared_stick(model: ir.Model) -> Any:
    return _overlooking(lambda value: is_op(value.producer(), *STICKS) and len(value.uses()) > 1)


@_returning
def takes_back_for_a_constant(model: ir.Model) -> Any:
    return _overlooking(lambda value: is_op(value.producer(), "StickifiedConstant"))
