"""What a rule of the lowering may ask about a graph, and what it answers with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from opassay_fusions.analysis.dimensions import DimAnalysis
from opassay_fusions.analysis.sizes import Shape
from opassay_fusions.nnpa.building import Builder
from opassay_fusions.nnpa.dialect import is_op, layout_of
from opassay_fusions.nnpa.limits import Machine
from opassay_fusions.rewriting import Refused

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# The layouts that MatMul takes, so that its neighbours need no conversion.
USUAL = {1: "1D", 2: "2D", 3: "3DS", 4: "4D"}


@dataclass(frozen=True)
class Plan:
    pattern: str
    reason: str
    build: Callable[[Builder], Sequence[ir.Value]]
    """Gives the new results. An earlier plan may have replaced an operand, so it reads them from the node again."""
    layout: str | None = None
    """That of the first result, where a later operator could keep it."""
    absorbs: Sequence[ir.Node] = ()
    """The nodes before this one that it does the work of too."""


@dataclass(frozen=True)
class Survey:
    dims: DimAnalysis
    machine: Machine
    layouts: dict[ir.Value, str] = field(default_factory=dict)
    """Of the results that are planned so far."""

    def shape(self, value: ir.Value | None, *ranks: int) -> Shape:
        """Of a tensor that is to go to the device."""
        assert value is not None
        dtype, shape = self.dims.dtype(value), self.dims.shape(value)
        if dtype not in FLOATS:
            raise Refused(f"it computes in {dtype.name.lower() if dtype else 'an unknown type'}, and not fp32 or fp16")
        if shape is None:
            raise Refused(f"the rank of '{value.name}' is not known")
        if len(shape) not in (ranks := ranks or tuple(USUAL)):
            wanted = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise Refused(f"it has a tensor of rank {len(shape)}, and the device takes rank {wanted} there")
        return shape

    def admit(self, shape: Shape, layout: str) -> None:
        require(self.machine.objection_to_tensor(shape, layout))

    def layout_of(self, value: ir.Value) -> str | None:
        """If it comes from the device."""
        maker = value.producer()
        return layout_of(maker) if maker and is_op(maker, "Unstick") else self.layouts.get(value)


def require(objection: str | None) -> None:
    if objection:
        raise Refused(objection)


def operand(node: ir.Node, index: int) -> ir.Value:
    value = optional(node, index)
    if value is None:
        raise Refused("it lacks an input")
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def stacked(shape: Shape) -> Shape:
    return (shape[0] * shape[1], *shape[2:]) if len(shape) == 4 else shape
