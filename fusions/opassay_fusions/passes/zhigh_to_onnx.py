"""Takes a light operator back to the CPU, where converting for it costs more than the device saves."""

import onnx_ir as ir

from opassay.data.errors import UsageError
from opassay.data.passes import Account, Pass
from opassay_fusions.analysis.structure import inputs_of, name_of
from opassay_fusions.nnpa import dialect
from opassay_fusions.nnpa.building import Builder
from opassay_fusions.nnpa.conversions import tidy
from opassay_fusions.nnpa.dialect import BACKEND, STICKS, is_op, layout_of
from opassay_fusions.nnpa.summary import summarise
from opassay_fusions.rewriting import nodes_of, remove_unused

# Not Div, which is slower on the CPU.
LIGHT = ("Add", "Sub", "Mul", "Min", "Max", "Relu")


def objection_to(value: ir.Value) -> str | None:
    """Why taking its user back would not save the conversion of this operand."""
    stick = value.producer()
    if stick is None or not is_op(stick, *STICKS):
        return "is on the device already"
    if stick.op_type == "StickifiedConstant":
        return "is a constant, which is stuck for free"
    if len(value.uses()) > 1:
        return "is stuck for another use too"
    return "is an input of the graph" if inputs_of(stick)[0].is_graph_input() else None


def _way_out(node: ir.Node) -> ir.Node | None:
    """Its unstick, if no operator on the device needs its result too."""
    users = node.outputs[0].consumers()
    return users[0] if len(users) == 1 and is_op(users[0], "Unstick") else None


def _why_it_stays(node: ir.Node, needed: int) -> str | None:
    objections = [objection_to(value) for value in inputs_of(node)]
    if node.op_type not in LIGHT:
        return f"{node.op_type} is slower on the CPU"
    if objections.count(None) >= min(needed, len(objections)):
        return None
    names = ["its operand"] if len(objections) == 1 else ["its first operand", "its second operand"]
    return ", and ".join(f"{name} {why}" for name, why in zip(names, objections, strict=True) if why)


def _take_back(builder: Builder, node: ir.Node, unstick: ir.Node) -> None:
    builder.anchor = unstick
    operands = [builder.on_cpu(value, layout_of(unstick)) for value in inputs_of(node)]
    result = builder.cpu(node.op_type, *operands)
    made = result.producer()
    assert made is not None
    dialect.stand_for(made, [node], "taken back, since converting for it costs more than the device saves")
    builder.replace(unstick, [result])
    remove_unused(node.outputs)


def _run(model: ir.Model, inputs: float) -> Account:
    """Later nodes go first, since each that is taken back leaves an unstick after the one before it."""
    if inputs not in (1, 2):
        raise UsageError(f"inputs={inputs:g} is no rule. Write zhigh-to-onnx:inputs=1 or zhigh-to-onnx:inputs=2.")
    builder, account, before = Builder(model), Account(), -1
    while before < (before := account.fired.total()):
        tidy(model)
        account.refused.clear()
        for node in reversed([node for node in nodes_of(model) if is_op(node, *LIGHT, "Div")]):
            if (unstick := _way_out(node)) is None:
                continue
            if why := _why_it_stays(node, int(inputs)):
                name = next((name for name, _ in dialect.origins(node)), name_of(node))
                account.refused.insert(0, {"node": name, "reason": why})
            else:
                _take_back(builder, node, unstick)
                account.fired["Relu" if node.op_type == "Relu" else "binary"] += 1
    return account


zhigh_to_onnx = Pass(
    "zhigh-to-onnx",
    _run,
    ["binary", "Relu"],
    after=["onnx-to-zhigh"],
    by_default=False,
    options={"inputs": 1},
    backend=BACKEND,
    summarise=summarise,
)
