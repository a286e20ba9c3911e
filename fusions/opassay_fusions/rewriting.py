"""Runs a pass on onnxscript's rewriter, and keeps its account."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from onnxscript import rewriter, version_converter

from opassay.data.passes import Account
from opassay_fusions.analysis.facts import declare, fact, stored
from opassay_fusions.analysis.structure import inputs_of, name_of

DOMAIN, ZHIGH = "opassay", "zhigh"
# The first with overloaded functions and with metadata on nodes. Opset 23 asks for 11.
_IR_VERSION = 10


class Refused(Exception):
    """A near miss. `about` is what several nodes of one near miss have in common, so that it is reported once."""

    def __init__(self, reason: str, about: object = None) -> None:
        super().__init__(reason)
        self.about = about


class Match(Protocol):
    @property
    def pattern(self) -> str: ...


M = TypeVar("M", bound=Match)


def nodes_of(model: ir.Model) -> Iterator[ir.Node]:
    """Those inside If and Loop too."""
    return iter(model.graph.all_nodes())


def prepare(model: ir.Model) -> None:
    """Puts the model in the form that the passes rely on. Its meaning stays as it was."""
    if model.ir_version < 4:  # Until then every constant had to be listed as an input.
        for value in [x for x in model.graph.inputs if x.is_initializer()]:
            model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if "ai.onnx" in model.opset_imports:  # The other name of the standard domain.
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    if any(function.domain not in (DOMAIN, ZHIGH) for function in model.functions.values()):
        InlinePass(lambda function: function.domain not in (DOMAIN, ZHIGH))(model)
    for graph in model.graph.subgraphs():
        graph.opset_imports.update(model.opset_imports)


def rewrite_each(
    model: ir.Model,
    roots: Sequence[str],
    match: Callable[[ir.Node], M | None],
    build: Callable[[Any, M], ir.Value],
    opset: int = 0,
) -> Account:
    """Replaces the result of each node of a type in `roots` that `match` accepts, in one sweep.

    `match` returns None for what is plainly something else, and raises `Refused` for a near miss. If anything
    matches, the model is first raised to `opset`.
    """
    prepare(model)
    blocked = (
        model.opset_imports.get("", 0) < opset and _any_match(model, roots, match) and not raise_opset(model, opset)
    )
    account, graphs = Account(), {model.graph, *model.graph.subgraphs()}
    refusals: dict[object, tuple[ir.Node, str]] = {}
    found: list[tuple[ir.Node, M]] = []
    loosened: list[ir.Value] = []

    def condition(context: Any, **_: Any) -> bool:
        node = context.root
        try:
            matched = match(node) if node.graph in graphs else None
            if matched and blocked:
                raise Refused(f"it needs opset {opset}, to which the model cannot be converted")
        except Refused as refusal:
            refusals.setdefault(refusal.about or node, (node, str(refusal)))
            return False
        found[:] = [(node, matched)] if matched else []
        return bool(found)

    def replacement(op: Any, **_: Any) -> ir.Value:
        ((node, matched),) = found
        account.fired[matched.pattern] += 1
        loosened.extend(inputs_of(node))
        result = build(op, matched)
        if (made := result.producer()) is not None:
            made.name = node.name and f"{node.name}_{made.op_type}"
        declare(result, fact(node.outputs[0]))
        return result

    rules = [_Rule(root, replacement, condition) for root in roots]
    rewriter.RewriteRuleSet(rules).apply_to_model(model)
    remove_unused(loosened)
    account.refused = [
        {"node": name_of(node), "reason": why} for node, why in refusals.values() if node.graph is not None
    ]
    return account


class _Rule(rewriter.RewriteRule):
    """Its pattern is any node of one type."""

    def __init__(self, op_type: str, replacement: Callable[..., ir.Value], condition: Callable[..., bool]) -> None:
        def pattern(op: Any, x: Any) -> Any:
            return getattr(op, op_type)(x, _allow_other_inputs=True, _allow_other_attributes=True)

        super().__init__(pattern, replacement, condition)
        self._op_type = op_type

    def try_rewrite(self, model: ir.Model, graph_or_function: Any, node: ir.Node, **options: Any) -> Any:
        # The matcher takes as long to reject another operator as all the rest of a pass.
        if node.op_type != self._op_type:
            return None
        return super().try_rewrite(model, graph_or_function, node, **options)


def _any_match(model: ir.Model, roots: Sequence[str], match: Callable[[ir.Node], object]) -> bool:
    for node in nodes_of(model):
        try:
            if node.op_type in roots and not node.domain and match(node):
                return True
        except Refused:
            continue
    return False


def raise_opset(model: ir.Model, opset: int) -> bool:
    """Our own functions are held back, since the converter would inline them. They are valid from opset 13 on."""
    functions = dict(model.functions)
    model.functions.clear()
    logger = logging.getLogger(version_converter.__name__)
    level = logger.level
    try:
        logger.setLevel(logging.CRITICAL)  # It warns of turning to ONNX's own converter, which is no trouble.
        with suppress(RuntimeError, ValueError):
            version_converter.convert_version(model, opset, fallback=True)
    finally:
        logger.setLevel(level)
        model.functions.update(functions)
    for function in functions.values():
        function.opset_imports[""] = model.opset_imports[""]
        model.opset_imports.setdefault(function.domain, 1)
    model.ir_version = max(model.ir_version, 11 if opset >= 23 else _IR_VERSION)
    prepare(model)
    return model.opset_imports[""] >= opset


def remove_unused(values: Sequence[ir.Value]) -> None:
    """Removes whatever served only to make these values, if nothing needs them any more."""
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        node, graph = value.producer(), value.graph
        if graph is None or any(y.uses() or y.is_graph_output() for y in ([value] if node is None else node.outputs)):
            continue
        if node is not None and node.graph is not None:
            waiting += inputs_of(node)
            node.graph.remove(node, safe=True)
        elif node is None and stored(value) is not None and value.is_initializer():
            del graph.initializers[value.name or ""]


def literal(op: Any, content: Any, dtype: ir.DataType | None = None) -> ir.Value:
    """A Constant node; of int64 unless `dtype` is given."""
    return op.Constant(value=ir.tensor(np.asarray(content).astype((dtype or ir.DataType.INT64).numpy())))
