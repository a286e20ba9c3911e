"""The budget of a graph that runs partly on a device with a format of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnx import NodeProto

from opassay.data.regions import Region
from opassay.oracle.ensemble import Ensemble
from opassay.oracle.formats import BY_NAME, FP16, FP32, DeviceFormat, Format
from opassay.oracle.graph.control import Typed
from opassay.oracle.graph.interpreter import Interpreter, Scope
from opassay.oracle.graph.node import label
from opassay.oracle.graph.types import FORMATS
from opassay.oracle.steps import Kind, Step


@dataclass(kw_only=True)
class Mixed(Interpreter):
    """Only the nodes of the region get the device's rounding, so the rest are held to their own precision."""

    region: Region | None

    def format_of(self, name: str, element: int) -> Format | None:
        declared = FORMATS.get(element)
        return self._device if declared is FP32 and self.region and name in self.region.values else declared

    @property
    def _device(self) -> DeviceFormat:
        assert self.region is not None
        fmt = BY_NAME[self.region.format]
        assert isinstance(fmt, DeviceFormat)
        return fmt

    def run_node(self, proto: NodeProto, inputs: list[Any], scope: Scope, opsets: Mapping[str, int]) -> Sequence[Any]:
        ensemble = self.arithmetic
        assert isinstance(ensemble, Ensemble)
        if self.region is None or ensemble.device or self.region.values.isdisjoint(proto.output):
            return super().run_node(proto, inputs, scope, opsets)
        ensemble.device = self._device
        try:
            converted = [
                replace(x, value=ensemble.converted(x.value))
                if isinstance(x, Typed) and x.element in FORMATS and name not in self.region.values
                else x
                for name, x in zip(proto.input, inputs, strict=True)
            ]
            results = super().run_node(proto, converted, scope, opsets)
        finally:
            ensemble.device = None
        # fp16 has more bits than the device, but less range, so the way back can overflow.
        back = Step(label(proto), lambda y: [y], [FP16], Kind.ROUNDS)
        return [
            replace(y, value=ensemble.apply(back, [y.value])[0])
            if isinstance(y, Typed) and FORMATS.get(y.element) is FP16
            else y
            for y in results
        ]
