"""Fuses act(gate) * up into one `Glu` node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from opassay.data.passes import Account, Pass
from opassay_fusions import glu_function
from opassay_fusions.analysis.facts import FLOATS, fact, stored
from opassay_fusions.analysis.gating import CUBIC, LINEAR, Gating, clamp_of, gatings, polynomial
from opassay_fusions.analysis.structure import Part, between, inputs_of, maker, outside_use, part_of, uncast
from opassay_fusions.glu_function import GPT_OSS_ALPHA, GPT_OSS_LIMIT
from opassay_fusions.rewriting import DOMAIN, Refused, rewrite_each

_ACTIVATIONS = {
    "silu": ("sigmoid", (0, 1)),
    "gelu": ("normal", (0, 1)),
    "gelu_tanh": ("sigmoid", (0, LINEAR, 0, CUBIC)),
    "gpt_oss": ("sigmoid", (0, GPT_OSS_ALPHA)),
}
_BITS = {ir.DataType.BFLOAT16: 8, ir.DataType.FLOAT16: 11, ir.DataType.FLOAT: 23, ir.DataType.DOUBLE: 51}
_PATTERNS = [f"{activation}, {source}" for activation in _ACTIVATIONS for source in ("one tensor", "two tensors")]


@dataclass(frozen=True)
class _Glu:
    activation: str
    inputs: Sequence[ir.Value]
    """The tensor that holds both halves, or the gate and what it multiplies."""
    gate: int
    compute: ir.DataType
    result: ir.DataType

    @property
    def pattern(self) -> str:
        return f"{self.activation}, {'one tensor' if len(self.inputs) == 1 else 'two tensors'}"


def _match(root: ir.Node) -> _Glu | None:
    refusal = None
    for gating in gatings(root) if fact(root.outputs[0]).dtype in FLOATS else ():
        if stored(gating.up) is not None:
            continue
        try:
            return _conditions(root, gating)
        except Refused as reason:
            refusal = refusal or Refused(str(reason), about=gating.core)
    if refusal:
        raise refusal
    return None


def _conditions(root: ir.Node, gating: Gating) -> _Glu:
    gate, up = gating.gate, gating.up
    types = {fact(x).dtype or ir.DataType.FLOAT for x in (*between(root, [gate, up]), root.outputs[0])}
    activation = _activation(gating, types)
    if activation == "gpt_oss":
        gate, up = _unclamped(gate, up)
    if gate is up:
        raise Refused("the activation multiplies its own input, and not another half")
    parts = part_of(gate), part_of(up)
    inputs, position = _halves(*parts, interleaved=activation == "gpt_oss") if any(parts) else ([gate, up], 0)
    shapes = [fact(x).shape for x in (gate, up, root.outputs[0])]
    if shapes[0] is None or len(set(shapes)) > 1:
        known = " and ".join("an unknown shape" if shape is None else str(list(shape)) for shape in shapes[:2])
        raise Refused(f"the factors, of {known}, cannot be proved to have the shape of their product")
    if use := outside_use([*between(root, [gate, up]), *([gate, up] if any(parts) else [])], root):
        raise Refused(use)
    # No step may become less precise. fp16 and bf16 have only fp32 in common.
    compute = (
        types.pop() if len(types) == 1 else ir.DataType.DOUBLE if ir.DataType.DOUBLE in types else ir.DataType.FLOAT
    )
    return _Glu(activation, inputs, position, compute, fact(root.outputs[0]).dtype or compute)


def _activation(gating: Gating, types: set[ir.DataType]) -> str:
    # A coefficient may be the product of two constants, each rounded to the narrowest type.
    bits = min(_BITS.get(dtype, 23) for dtype in types)

    def agree(found: Sequence[float], wanted: Sequence[float]) -> bool:
        # Whole numbers are exact in every type.
        return len(found) == len(wanted) and all(
            math.isclose(a, b, rel_tol=2.0 ** (1 - bits)) if b % 1 or gating.curve == "normal" else a == b
            for a, b in zip(found, wanted, strict=True)
        )

    for name, (curve, argument) in _ACTIVATIONS.items():
        if gating.curve == curve and agree(gating.argument, argument):
            if gating.factor != 1:
                raise Refused(f"the product is scaled by {gating.factor:.7g}")
            return name
    terms = " + ".join(f"{c:.7g}{['', ' g'][i] if i < 2 else f' g^{i}'}" for i, c in enumerate(gating.argument) if c)
    curve = "sigmoid" if gating.curve == "sigmoid" else "the normal distribution"
    raise Refused(f"the gate g is weighted by {curve} at {terms or 0}, which is neither SiLU nor a Gelu")


def _unclamped(gate: ir.Value, up: ir.Value) -> tuple[ir.Value, ir.Value]:
    """GPT-OSS caps the gate, clamps the other half on both sides, and adds 1 to it."""
    gate, *gate_bounds = clamp_of(gate)
    if gate_bounds != [-math.inf, GPT_OSS_LIMIT]:
        raise Refused(f"Swish has a beta of {GPT_OSS_ALPHA}, without GPT-OSS's one-sided clamp of the gate at 7")
    for clamped in map(uncast, inputs_of(node) if (node := maker(up, "Add", "Sub")) is not None else []):
        source, *bounds = clamp_of(clamped)
        line = polynomial(up, clamped)
        if bounds == [-GPT_OSS_LIMIT, GPT_OSS_LIMIT] and line is not None and list(line) == [1, 1]:
            return gate, source
    raise Refused("the gate is GPT-OSS's, and the other factor is not its clamp(up, -7, 7) + 1")


def _halves(gate: Part | None, up: Part | None, interleaved: bool) -> tuple[list[ir.Value], int]:
    if gate is None or up is None or gate.whole is not up.whole:
        raise Refused("the two factors are not cut from one tensor")
    shape = fact(gate.whole).shape
    if shape is None or gate.axis is None or up.axis is None:
        raise Refused("it cannot be proved that only the last axis is split")
    for axis in {gate.axis, up.axis} - {len(shape) - 1}:
        raise Refused(f"it splits axis {axis}; only the last axis can be fused")
    width = shape[-1]
    if not isinstance(width, int):
        raise Refused("the last axis has no static size")
    if gate.taken is None or up.taken is None:
        raise Refused("the lengths of the split are computed at run time, and cannot be proved to be halves")
    whole = range(width)
    halves = [whole[0::2], whole[1::2]] if interleaved else [whole[: width // 2], whole[width // 2 :]]
    if width % 2 or [gate.taken, up.taken] not in (halves, halves[::-1]):
        found = " and ".join(f"{r.start}:{r.stop}{f':{r.step}' * (r.step != 1)}" for r in (gate.taken, up.taken))
        raise Refused(
            f"it takes {found} of {width}, which are not the {'interleaved' if interleaved else 'two'} halves"
        )
    return [gate.whole], halves.index(gate.taken)


def _build(model: ir.Model, op: Any, match: _Glu) -> ir.Value:
    casts = len({match.compute, match.result, *(fact(x).dtype for x in match.inputs)}) > 1
    function = glu_function.define(model, match.activation, match.gate, len(match.inputs), casts)
    attributes = {
        "activation": match.activation,
        "gate": match.gate,
        "compute": int(match.compute),
        "to": int(match.result),
    }
    if len(match.inputs) == 1:
        attributes["lengths"] = [fact(match.inputs[0]).dims[-1] // 2] * 2  # type: ignore[operator]
    result = op.Glu(*match.inputs, **attributes, _domain=DOMAIN, _version=1)
    result.producer().overload = function.overload
    return result


def _run(model: ir.Model) -> Account:
    return rewrite_each(model, ["Mul", "Div"], _match, partial(_build, model), opset=13)


glu = Pass("glu", _run, _PATTERNS)
