"""Turns a 16-bit model back into fp32, so that it can be narrowed again in other ways."""

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from opassay.data.model_file import KEEP_FP32, Model, graphs_of
from opassay.oracle.graph.narrowing import element_types, typed_skeleton

_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def widened(model: Model) -> Model:
    """The nodes that were in fp32 already are marked to stay so."""
    types = element_types(typed_skeleton(model.proto))
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for graph in graphs_of(proto.graph):
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.type.tensor_type.elem_type in _NARROW:
                info.type.tensor_type.elem_type = TensorProto.FLOAT
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type in _NARROW:
                tensor.CopyFrom(numpy_helper.from_array(model.array(tensor).astype(np.float32), tensor.name))
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i in _NARROW:
                attribute.i = TensorProto.FLOAT
        for node in graph.node:
            kinds = {types.get(name) for name in (*node.input, *node.output)}
            if TensorProto.FLOAT in kinds and kinds.isdisjoint(_NARROW):
                node.metadata_props.add(key=KEEP_FP32, value="1")
    return Model(model.path, proto)
