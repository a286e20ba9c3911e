"""The two phases of the lowering. Each plans on one analysis, and changes the graph only when it has asked all."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx_ir as ir

from opassay.data.model_file import KEEP_FP32
from opassay.data.passes import Account
from opassay_fusions.analysis.dimensions import DimAnalysis
from opassay_fusions.analysis.structure import inputs_of, maker, name_of
from opassay_fusions.nnpa import arithmetic, dialect, layers
from opassay_fusions.nnpa.building import Builder
from opassay_fusions.nnpa.conversions import constants_of
from opassay_fusions.nnpa.dialect import BINARY, REASON, UNARY
from opassay_fusions.nnpa.limits import Machine
from opassay_fusions.nnpa.planning import FLOATS, Plan, Survey, operand
from opassay_fusions.rewriting import Refused, nodes_of, remove_unused

Rule = Callable[[ir.Node, Survey], Plan]
# Before it, an attribute said how an operator broadcasts.
_OLDEST_OPSET = 7


def _absorbed(node: ir.Node, position: int, op_type: str) -> ir.Node:
    """The operator before a node, if nothing else needs its result."""
    value = operand(node, position)
    before = maker(value, op_type)
    if before is None or before.graph is not node.graph or len(value.uses()) > 1 or value.is_graph_output():
        raise Refused(f"it does not follow a {op_type} of its own")
    return before


def _fused(pattern: str, plan: Plan, before: ir.Node) -> Plan:
    return replace(plan, pattern=pattern, reason=f"the device has {pattern} as one operator", absorbs=[before])


def _matmul_add(node: ir.Node, survey: Survey) -> Plan:
    product = int(
        not (maker(node.inputs[0], "MatMul") and arithmetic.is_bias(survey, operand(node, 1), operand(node, 0)))
    )
    before = _absorbed(node, product, "MatMul")
    if not arithmetic.is_bias(survey, operand(node, 1 - product), before.outputs[0]):
        raise Refused("it adds no bias")
    return _fused("MatMul+Add", arithmetic.matmul(before, survey, lambda: operand(node, 1 - product)), before)


def _conv_relu(node: ir.Node, survey: Survey) -> Plan:
    before = _absorbed(node, 0, "Conv")
    return _fused("Conv+Relu", layers.conv(before, survey, relu=True), before)


def _softmax_log(node: ir.Node, survey: Survey) -> Plan:
    before = _absorbed(node, 0, "Softmax")
    return _fused("Softmax+Log", arithmetic.softmax(before, survey, log=True), before)


# By the last operator of each.
SEVERAL: dict[str, Rule] = {"Add": _matmul_add, "Relu": _conv_relu, "Log": _softmax_log}
SINGLE: dict[str, Rule] = {
    **dict.fromkeys((*BINARY, *UNARY), arithmetic.elementwise),
    **dict.fromkeys(("Softmax", "LogSoftmax"), arithmetic.softmax),
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalAveragePool"), layers.pool),
    **dict.fromkeys(("LSTM", "GRU"), layers.recurrent),
    "MatMul": arithmetic.matmul,
    "Gemm": arithmetic.gemm,
    "Conv": layers.conv,
    "ReduceMean": layers.mean,
    "BatchNormalization": layers.batch_norm,
}
PATTERNS = (
    *("MatMul+Add", "Conv+Relu", "Softmax+Log"),
    *("element-wise", "activation", "Softmax", "MatMul", "Conv", "pooling", "BatchNormalization", "recurrent"),
)


def lower(builder: Builder, dims: DimAnalysis, machine: Machine, rules: Mapping[str, Rule]) -> Account:
    """Puts stick, operator and unstick in the place of each node that a rule accepts."""
    account, survey, plans = Account(), Survey(dims, machine), {}
    constants = constants_of(builder.model)
    with dims.held():
        for node in nodes_of(builder.model):
            if node.domain or node.op_type not in rules or not dialect.origins(node):
                continue
            try:
                _require_wanted(node, constants)
                plan = rules[node.op_type](node, survey)
                for before in plan.absorbs:
                    _require_wanted(before, constants)
            except Refused as refusal:
                node.metadata_props[REASON] = str(refusal)
                if dims.dtype(node.outputs[0]) in FLOATS and node.outputs[0] not in constants:
                    account.refused.append({"node": name_of(node), "reason": str(refusal)})
                continue
            plans[node] = plan
            survey.layouts.update({node.outputs[0]: plan.layout} if plan.layout else {})
    for node, plan in plans.items():
        _carry_out(builder, node, plan)
        account.fired[plan.pattern] += 1
    # A node may share a reshaping that an earlier phase made for a later node.
    builder.model.graph.sort()
    return account


def _require_wanted(node: ir.Node, constants: set[ir.Value]) -> None:
    assert node.graph is not None
    if node.graph.opset_imports.get("", 0) < _OLDEST_OPSET:
        raise Refused(f"the model's opset is older than {_OLDEST_OPSET}")
    if KEEP_FP32 in node.metadata_props:
        raise Refused("it is marked to be kept in fp32")
    if constants.issuperset(inputs_of(node)):
        raise Refused("it is worked out at compile time")


def _carry_out(builder: Builder, node: ir.Node, plan: Plan) -> None:
    builder.anchor = node
    builder.computing.clear()
    results, old = plan.build(builder), [*plan.absorbs, node]
    dialect.stand_for(builder.computing[0], old, plan.reason)
    builder.replace(node, results)
    remove_unused([y for each in old[:-1] for y in each.outputs])
