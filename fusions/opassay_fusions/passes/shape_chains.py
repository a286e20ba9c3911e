"""Rewrites each chain of reshapes, transposes and broadcasts in its simplest form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opassay.data.passes import Account, Pass
from opassay_fusions.analysis.facts import fact
from opassay_fusions.analysis.features import RESHAPES
from opassay_fusions.analysis.structure import inputs_of, maker
from opassay_fusions.chains import Dims, Step, shape_after, simplified
from opassay_fusions.rewriting import Refused, literal, nodes_of, rewrite_each

_LINKS = (*RESHAPES, "Transpose", "Expand")


@dataclass(frozen=True)
class _Chain:
    source: ir.Value
    steps: Sequence[Step]
    axes_are_inputs: bool
    pattern: str = "chain"


def _continues(value: ir.Value) -> bool:
    """Whether the next link is all that needs a value."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return False
    ((user, position),) = uses
    return position == 0 and user.op_type in _LINKS and not user.domain and user.graph is value.graph


def _match(last: ir.Node) -> _Chain | None:
    if _continues(last.outputs[0]):
        return None
    nodes, source = [last], inputs_of(last)[0]
    while (node := maker(source, *_LINKS)) is not None and _continues(source):
        nodes.append(node)
        source = inputs_of(node)[0]
    nodes.reverse()
    shapes: list[Any] = [fact(value).shape for value in (source, *(node.outputs[0] for node in nodes))]
    if None in shapes:
        return None
    dynamic = not all(isinstance(size, int) and size > 0 for shape in shapes for size in shape)
    if dynamic and any(node.op_type != "Transpose" for node in nodes):
        return None
    start = (2,) * len(shapes[0]) if dynamic else shapes[0]  # Transposes compose alike whatever the sizes.
    steps = list(map(_step, nodes, shapes[1:]))
    simple = simplified(start, steps)
    if simple is None and len(nodes) > 1:
        raise Refused("a reshape cuts across axes whose lengths it does not divide")
    if simple is None or _plain(start, simple) == steps:
        return None
    assert last.graph is not None
    return _Chain(source, simple, last.graph.opset_imports[""] >= 13)


def _step(node: ir.Node, shape: Dims) -> Step:
    if node.op_type == "Transpose":
        return Step("Transpose", tuple(node.attributes.get_ints("perm") or range(len(shape))[::-1]))
    return Step("Expand" if node.op_type == "Expand" else "Reshape", shape)


def _plain(shape: Dims, steps: Sequence[Step]) -> list[Step]:
    """With Squeeze and Unsqueeze as reshapes, since another name for the same step is no gain."""
    plain = []
    for step in steps:
        shape = shape_after(shape, step)
        plain.append(Step("Reshape", shape) if step.op in RESHAPES else step)
    return plain


def _build(op: Any, chain: _Chain) -> ir.Value:
    value = chain.source if chain.steps else op.Identity(chain.source)
    for name, numbers in chain.steps:
        if name == "Transpose":
            value = op.Transpose(value, perm=list(numbers))
        elif name.endswith("queeze") and not chain.axes_are_inputs:
            value = getattr(op, name)(value, axes=list(numbers))
        else:
            value = getattr(op, name)(value, literal(op, numbers))
    return value


def _run(model: ir.Model) -> Account:
    """A chain that is gone may have been the only other user of a value, so the sweep is repeated."""
    total = Account()
    while True:
        before = {node for node in nodes_of(model) if node.op_type == "Identity"}
        account = rewrite_each(model, _LINKS, _match, _build)
        total.fired.update(account.fired)
        if not account.fired:
            return Account(total.fired, account.refused)
        for node in [node for node in nodes_of(model) if node.op_type == "Identity" and node not in before]:
            if not node.outputs[0].is_graph_output() and node.graph is not None:
                node.outputs[0].replace_all_uses_with(inputs_of(node)[0])
                node.graph.remove(node, safe=True)


shape_chains = Pass("shape-chains", _run, ["chain"], after=["glu", "rope"])
