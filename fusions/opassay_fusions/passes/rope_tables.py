"""Keeps the computation of RoPE's tables in fp32 when a model is converted to 16 bits.

From 1,024 on, fp16 angles are a whole radian apart. The finished table may be rounded; the angle may not.
"""

import onnx_ir as ir

from opassay.data.model_file import KEEP_FP32
from opassay.data.passes import Account, Pass
from opassay_fusions.analysis.facts import fact
from opassay_fusions.analysis.structure import graphs_in, inputs_of, name_of
from opassay_fusions.rewriting import nodes_of, prepare

_PATTERN = "computed tables"
_STOPS = ("Constant", "Shape", "Size")


def _run(model: ir.Model) -> Account:
    """It starts only from formed RoPEs: any other MatMul and Cos, such as a timestep's, is left alone."""
    prepare(model)
    account = Account()
    marked: set[ir.Node] = set()
    for rope in nodes_of(model):
        if rope.op_type != "RotaryEmbedding" or rope.domain not in ("", "com.microsoft"):
            continue
        tables = inputs_of(rope)[2:4] if rope.domain else inputs_of(rope)[1:3]
        waiting = list(tables)
        while waiting:
            node = waiting.pop().producer()
            if node is None or node.op_type in _STOPS or KEEP_FP32 in node.metadata_props:
                continue
            node.metadata_props[KEEP_FP32] = "rope-tables-fp32"
            marked.add(node)
            waiting += inputs_of(node)[: 1 if node.op_type == "CastLike" else None]  # It reads only a type.
            for branch in graphs_in(node):
                waiting.extend(branch.outputs)
            if node.op_type in ("Cos", "Sin") and fact(node.outputs[0]).dtype in (
                ir.DataType.FLOAT16,
                ir.DataType.BFLOAT16,
            ):
                reason = "the angles are in 16 bits already; run this pass on the fp32 model, before converting it"
                account.refused.append({"node": name_of(node), "reason": reason})
        if any(table.producer() in marked for table in tables):
            account.fired[_PATTERN] += 1
    return account


rope_tables_fp32 = Pass("rope-tables-fp32", _run, [_PATTERN], after=["rope", "shape-chains"])
