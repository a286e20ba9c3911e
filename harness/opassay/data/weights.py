"""Weights in a file beside their model, so that its size has no limit and several models can share them."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, external_data_helper, numpy_helper

# Shape inference reads the values of small tensors, such as axes. Weights need only their shapes.
INLINE_ELEMENTS = 1024


class WeightFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def store(self, array: np.ndarray, name: str) -> TensorProto:
        """A tensor for a model in the same folder."""
        tensor = numpy_helper.from_array(array, name)
        if array.size > INLINE_ELEMENTS and tensor.HasField("raw_data"):
            with self._path.open("ab") as file:
                offset, length = file.tell(), file.write(tensor.raw_data)
            external_data_helper.set_external_data(tensor, self._path.name, offset, length)
            tensor = TensorProto(  # A cleared field keeps its memory.
                name=name,
                dims=tensor.dims,
                data_type=tensor.data_type,
                data_location=tensor.data_location,
                external_data=tensor.external_data,
            )
        return tensor
