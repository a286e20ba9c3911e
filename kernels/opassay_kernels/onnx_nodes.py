"""Fused ONNX nodes on our kernels, for the `torch` backend. `NotImplementedError` hands a node back to it."""

from collections.abc import Mapping
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from opassay_kernels.glu.op import glu, glu_apart
from opassay_kernels.library import FLOATS
from opassay_kernels.rope.op import rope

_DTYPES = {TensorProto.FLOAT: torch.float32, TensorProto.FLOAT16: torch.float16, TensorProto.BFLOAT16: torch.bfloat16}


def glu_node(attributes: Mapping[str, Any], *inputs: Tensor) -> Tensor:
    result = _DTYPES.get(attributes["to"])
    if result is None or any(x.dtype not in FLOATS or not x.ndim for x in inputs):
        raise NotImplementedError
    # The kernels round to their input's type, so a wider result needs a wider input.
    tensors = [x if all(x.dtype is result for x in inputs) else x.float() for x in inputs]
    if len(tensors) == 2:
        return glu_apart(tensors[0], tensors[1], attributes["activation"]).to(result)
    return glu(tensors[0], attributes["activation"], ("first", "second")[attributes["gate"]]).to(result)


def rope_node(
    attributes: Mapping[str, Any], x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
) -> Tensor:
    if x.dtype not in FLOATS:
        raise NotImplementedError
    tables = [table if positions is None else table[positions] for table in (cos, sin)]
    layout, width = (
        "interleaved" if attributes.get("interleaved") else "half",
        attributes.get("rotary_embedding_dim") or None,
    )
    if x.ndim == 4:
        return rope(x, tables[0], tables[1], layout, width)
    heads = x.unflatten(-1, (attributes["num_heads"], -1))
    return rope(heads, tables[0].unsqueeze(-2), tables[1].unsqueeze(-2), layout, width).flatten(-2)
