"""The `torch` backend: the graph interpreter in the graph's own types, on the CPU or a GPU."""

from collections.abc import Mapping

import numpy as np
import torch

from opassay.data.errors import NoTruth, UsageError
from opassay.data.model_file import load_model
from opassay.oracle.graph.emulation import Rounding, emulate
from opassay.runners.protocol import Build, Placement, Refusal


class TorchGraph:
    def __init__(self, build: Build) -> None:
        self._device = (build.provider or "cpu").lower()
        if self._device != "cpu" and not (self._device.startswith("cuda") and torch.cuda.is_available()):
            raise Refusal(f"torch has no device '{build.provider}' here. Choose cpu, or cuda on a machine with a GPU.")
        torch.backends.cudnn.allow_tf32 = False
        self._model = load_model(build.model)

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        try:
            outputs = emulate(self._model, feeds, Rounding(self._device))
        except (UsageError, NoTruth) as error:
            raise Refusal(str(error)) from None
        return [outputs[spec.name] for spec in self._model.outputs]

    def placement(self) -> Placement:
        return Placement(self._device)
