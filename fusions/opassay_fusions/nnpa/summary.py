"""Says where each node of a placed model runs and why, and what is converted on the way."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opassay_fusions.analysis.dimensions import DimAnalysis
from opassay_fusions.analysis.structure import graphs_in, inputs_of
from opassay_fusions.nnpa.dialect import CONVERSIONS, DOMAIN, REASON, is_op, layout_of, origins
from opassay_fusions.nnpa.sticks import bytes_of
from opassay_fusions.rewriting import nodes_of


def summarise(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Evidence for a finding. Bytes and work are for inputs of these shapes, and a loop's body counts once."""
    placement = [
        {"node": name, "op": op_type, "device": "nnpa" if node.domain == DOMAIN else "cpu", "reason": _reason(node)}
        for node in nodes_of(model)
        for name, op_type in origins(node)
    ]
    dims = DimAnalysis(model, shapes)
    with dims.held():
        conversions, share = _conversions(model, dims), _matmul_share(model, dims)
    placed = Counter(entry["op"] for entry in placement if entry["device"] == "nnpa")
    where = f"{placed.total()} of {len(placement)} nodes run on NNPA"
    where += f" ({', '.join(f'{count} {op}' for op, count in placed.most_common())})" if placed else ""
    where += f", with {share:.1%} of the MatMul work" if placed and share is not None else ""
    notes = [where if placed else "no node runs on NNPA"]
    if placed:
        moved = f"{'at least ' * bool(conversions['unsized'])}{conversions['bytes']:,} bytes"
        notes.append(
            f"{conversions['count']} layout conversions a run ({conversions['stick']} stick, {conversions['unstick']} "
            f"unstick) hold {moved} of sticks; constants stuck at compile time: {conversions['constants']}"
        )
    return {"placement": placement, "conversions": conversions, "matmul_share": share, "notes": notes}


def _reason(node: ir.Node) -> str:
    if REASON in node.metadata_props:
        return node.metadata_props[REASON]
    if node.domain == DOMAIN:
        return "the model places it there"
    if graphs_in(node):
        return "it is control flow; the nodes inside are placed one by one"
    return "it is a constant" if node.op_type == "Constant" else f"there is no lowering of {node.op_type}"


def _fixed(dims: DimAnalysis, value: ir.Value) -> Any:
    shape = dims.shape(value)
    return shape if shape is not None and all(isinstance(size, int) for size in shape) else None


def _conversions(model: ir.Model, dims: DimAnalysis) -> dict[str, int]:
    nodes = [node for node in nodes_of(model) if is_op(node, *CONVERSIONS)]
    counts = Counter(node.op_type for node in nodes)
    paid = [(_fixed(dims, node.outputs[0]), layout_of(node)) for node in nodes if node.op_type != "StickifiedConstant"]
    return {
        "count": len(paid),
        "stick": counts["Stick"],
        "unstick": counts["Unstick"],
        "constants": counts["StickifiedConstant"],
        "bytes": sum(bytes_of(shape, layout) for shape, layout in paid if shape),
        "unsized": sum(shape is None for shape, _ in paid),
    }


def _matmul_share(model: ir.Model, dims: DimAnalysis) -> float | None:
    """Of the multiplications in MatMul and Gemm nodes. None if there are none, or if a size depends on data."""
    work = Counter[str]()
    for node in nodes_of(model):
        if node.op_type in ("MatMul", "Gemm") and node.domain in ("", DOMAIN):
            left, result = _fixed(dims, inputs_of(node)[0]), _fixed(dims, node.outputs[0])
            if not left or result is None:
                return None
            work[node.domain] += math.prod(result) * left[0 if node.attributes.get_int("transA") else -1]
    return work[DOMAIN] / work.total() if work.total() else None
