"""The `nnpa-sim` backend. Nodes of the `zhigh` domain run on sticks of DLFloat16, and the rest as on `torch`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx import NodeProto
from torch import Tensor

from opassay.data.errors import NoTruth, UsageError
from opassay.data.model_file import Model, graphs_of, load_model
from opassay.data.passes import opened
from opassay.data.regions import Region, carried_over
from opassay.oracle.formats import DLFLOAT16
from opassay.oracle.graph.control import Typed
from opassay.oracle.graph.emulation import Rounding
from opassay.oracle.graph.interpreter import Interpreter
from opassay.oracle.graph.node import label
from opassay.oracle.graph.types import FORMATS, to_array, type_name
from opassay.runners.protocol import Build, NoSuchDevice, Placement, Refusal, Rejection
from opassay.runners.torch_graph import attributes_of
from opassay_fusions import onnx_to_zhigh, zhigh_to_onnx
from opassay_fusions.nnpa.device import Illegal, compute, require
from opassay_fusions.nnpa.dialect import DOMAIN, MACHINE, STICKS
from opassay_fusions.nnpa.limits import MACHINES
from opassay_fusions.nnpa.planning import FLOATS
from opassay_fusions.nnpa.sticks import Stuck, stick, unstick
from opassay_fusions.nnpa.summary import summarise
from opassay_fusions.rewriting import nodes_of

_PREFIX = "simulated-"
# Exporters fill a mask with fp32's lowest number or with -inf, and mean it to saturate.
_MASKED = -1e38


class Simulator:
    def __init__(self, build: Build) -> None:
        source = load_model(build.model)
        self._graph = opened(source)
        name = (build.provider or self._graph.metadata_props.get(MACHINE, "z16")).lower().removeprefix(_PREFIX)
        if name not in MACHINES:
            raise NoSuchDevice(f"nnpa-sim has no machine '{name}'. Choose --provider {' or '.join(MACHINES)}.")
        self._machine, self._model = MACHINES[name], source
        # A model that is placed already runs as it is, faults and all.
        if not any(node.domain == DOMAIN for node in nodes_of(self._graph)):
            onnx_to_zhigh.run(self._graph, **{**onnx_to_zhigh.options, "z": float(name[1:])})
            zhigh_to_onnx.run(self._graph, **zhigh_to_onnx.options)
            self._model = Model(source.path, ir.to_proto(self._graph))
        nodes = (node for graph in graphs_of(self._model.proto.graph) for node in graph.node if node.domain == DOMAIN)
        region = Region(DLFLOAT16.name, frozenset(name for node in nodes for name in node.output))
        self._region = carried_over(region, self._model.proto, source.proto)
        self._overflows: dict[str, float] = {}
        self._shapes: dict[str, Sequence[int]] = {}
        self._computed = False

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        self._shapes = {name: x.shape for name, x in feeds.items()}
        try:
            with torch.no_grad():
                outputs = Interpreter(self._model, Rounding(), shortcut=self._on_device).run(feeds)
        except Illegal as error:
            raise Rejection(str(error)) from None
        except (UsageError, NoTruth) as error:
            raise Refusal(str(error)) from None
        for spec, y in zip(self._model.outputs, outputs, strict=True):
            if isinstance(y.value, Stuck):
                raise Rejection(f"the output '{spec.name}' is still in sticks")
        return [to_array(y.value, y.element) for y in outputs]

    def placement(self) -> Placement:
        name = self._machine.name
        if not self._region.values:
            raise Refusal(
                f"{name} took none of the model's nodes, and the CPU ran them all. "
                "See why with `opassay fuse --passes onnx-to-zhigh,zhigh-to-onnx`, or choose another --backend."
            )
        return Placement(
            _PREFIX + name,
            fallback=None if self._computed else f"These inputs reach none of the nodes that are placed on {name}",
            region=self._region,
            overflows=list(self._overflows.items()),
            evidence=summarise(self._graph, self._shapes),
        )

    def _on_device(self, node: NodeProto, inputs: list[Any]) -> list[Typed] | None:
        stuck = [isinstance(x, Typed) and isinstance(x.value, Stuck) for x in inputs if x is not None]
        if node.domain != DOMAIN and not any(stuck):
            return None
        try:
            if node.domain != DOMAIN or node.op_type in STICKS:
                require("it reads sticks as if they were an ordinary tensor" if any(stuck) else None)
            else:
                require(None if all(stuck) else "it is given a tensor that is not in sticks")
            return self._execute(node, inputs)
        except Illegal as error:
            raise Illegal(f"at node {label(node)}, {error}") from None

    def _execute(self, node: NodeProto, inputs: list[Any]) -> list[Typed]:
        attributes = attributes_of(node)
        first, layout = inputs[0], attributes.get("layout", "")
        if node.op_type == "Unstick":
            require(None if layout == first.value.layout else f"it would read {first.value.layout} sticks as {layout}")
            return [Typed(torch.from_numpy(unstick(first.value)).to(FORMATS[first.element].dtype), first.element)]
        if node.op_type in STICKS:
            require(None if first.element in FLOATS else f"{type_name(first.element)} cannot be stuck")
            return [Typed(self._stuck(f"'{node.input[0]}' (Stick)", first.value, layout, saturate=True), first.element)]
        require(self._machine.objection_to_operator(node.op_type))
        self._computed = True
        results = compute(node.op_type, attributes, [x and x.value for x in inputs])
        return [Typed(self._stuck(label(node), y, layout, saturate=False), first.element) for y, layout in results]

    def _stuck(self, name: str, x: Tensor, layout: str, saturate: bool) -> Stuck:
        """Only the conversion saturates. A result that is too large is NINF."""
        require(self._machine.objection_to_tensor(tuple(x.shape), layout))
        array = x.float().numpy()
        if (largest := float(np.abs(array).max(where=array > _MASKED, initial=0))) > DLFLOAT16.largest:
            self._overflows.setdefault(name, largest)
        return stick(array, layout, saturate)
