"""Recognises act(gate) * up by its algebra, whatever the order and the grouping of its factors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.polynomial import polynomial as poly

from opassay_fusions.analysis.facts import fact, scalar
from opassay_fusions.analysis.structure import inputs_of, maker, uncast

# Gelu's tanh form is g * sigmoid(LINEAR * g + CUBIC * g**3).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR

_CORES = ("Sigmoid", "Erf", "Tanh", "Exp", "Gelu", "Swish")
_POLYNOMIAL = ("Add", "Sub", "Mul", "Div", "Neg", "Pow")
# No spelling of an activation is deeper, and the bound keeps the search linear in the size of the graph.
_DEPTH = 6


@dataclass(frozen=True)
class Gating:
    """factor * gate * curve(argument(gate)) * up, where the curve rises from 0 to 1."""

    core: ir.Node
    gate: ir.Value
    up: ir.Value
    curve: str
    """"sigmoid", or "normal" for (1 + erf(x / sqrt 2)) / 2."""
    argument: Sequence[float]
    """The coefficients of a polynomial, from the constant upward."""
    factor: float


def gatings(root: ir.Node) -> Iterator[Gating]:
    """The ways to read a product as a gating."""
    for core, (offset, slope), divides, others in _shares(root.outputs[0], _DEPTH):
        source = uncast(inputs_of(core)[0])
        if core.op_type in ("Gelu", "Swish"):
            readings = [(source, [0.0, 1.0], others)]
        else:
            readings = [
                (gate, list(argument), [*others[:i], *rest, *others[i + 1 :]])
                for gate in dict.fromkeys(_variables(source, _DEPTH))
                if (argument := polynomial(source, gate)) is not None
                for i, other in enumerate(others)
                if (rest := _without(other, gate, 2)) is not None
            ]
        for gate, coefficients, rest in readings:
            ups = [x for x in rest if not isinstance(x, float)]
            curve = _curve(core, offset, slope, divides, np.array(coefficients))
            if curve and len(ups) == 1:
                factor = math.prod(x for x in rest if isinstance(x, float)) * curve[2]
                yield Gating(core, gate, ups[0], curve[0], list(curve[1]), factor)


def _curve(
    core: ir.Node, offset: float, slope: float, divides: bool, argument: np.ndarray
) -> tuple[str, np.ndarray, float] | None:
    """`offset + slope * core(argument)`, or its reciprocal, as a multiple of a curve."""
    kind = core.op_type
    if divides != (kind == "Exp") or not slope or offset != (slope if kind in ("Erf", "Tanh", "Exp") else 0):
        return None
    if kind == "Gelu":
        by_tanh = core.attributes.get_string("approximate") == "tanh"
        return ("sigmoid", np.array([0, LINEAR, 0, CUBIC]), slope) if by_tanh else ("normal", argument, slope)
    if kind == "Erf":
        return "normal", argument * math.sqrt(2), 2 * slope
    stretch, factor = {"Tanh": (2.0, 2 * slope), "Exp": (-1.0, 1 / slope)}.get(kind, (1.0, slope))
    return "sigmoid", argument * stretch * core.attributes.get_float("alpha", 1.0), factor


Factor = ir.Value | float


def _factor(value: ir.Value) -> Factor:
    return uncast(value) if (number := scalar(value)) is None else number


def _shares(value: ir.Value, depth: int) -> Iterator[tuple[ir.Node, tuple[float, float], bool, list[Factor]]]:
    """Each factor that is a + b * core(...), with (a, b), whether it divides, and all the other factors."""
    value = uncast(value)
    node = maker(value, "Mul", "Div", "Reciprocal")
    if node is None:
        yield from ((core, line, False, []) for core, line in _lines(value))
        return
    *numerator, last = inputs_of(node)
    if node.op_type == "Mul":
        pairs = [(numerator[0], _factor(last)), (last, _factor(numerator[0]))]
    else:
        yield from ((core, line, True, list(map(_factor, numerator))) for core, line in _lines(uncast(last)))
        pairs = [(numerator[0], 1 / divisor)] if numerator and (divisor := scalar(last)) else []
    for inner, other in pairs if depth else ():
        yield from ((*share, [*others, other]) for *share, others in _shares(inner, depth - 1))  # type: ignore[misc]


def _lines(value: ir.Value) -> Iterator[tuple[ir.Node, tuple[float, float]]]:
    for variable in _variables(value, 2):
        core = maker(variable, *_CORES)
        if core is not None and (line := polynomial(value, variable)) is not None and len(line) == 2:
            yield core, (float(line[0]), float(line[1]))


def _without(product: Factor, gate: ir.Value, depth: int) -> list[Factor] | None:
    """The other factors of a product, if `gate` is one."""
    if product is gate:
        return []
    node = None if isinstance(product, float) else maker(product, "Mul", "Div")
    if node is None or not depth:
        return None
    left, right = map(_factor, inputs_of(node))
    pairs = [(left, right), (right, left)]
    if node.op_type == "Div":
        pairs = [(left, 1 / right)] if isinstance(right, float) and right else []
    return next(([*rest, b] for a, b in pairs if (rest := _without(a, gate, depth - 1)) is not None), None)


def _variables(value: ir.Value, depth: int) -> Iterator[ir.Value]:
    """The values of which this one might be a polynomial, nearest first."""
    if fact(value).content is None:
        yield value
        if depth and (node := maker(value, *_POLYNOMIAL)) is not None:
            for operand in inputs_of(node):
                yield from _variables(uncast(operand), depth - 1)


def polynomial(value: ir.Value, variable: ir.Value, depth: int = _DEPTH) -> np.ndarray | None:
    """Its coefficients, if a value is computed from `variable` and scalar constants alone."""
    if (number := scalar(value)) is not None:
        return np.array([number]) if math.isfinite(number) else None
    if (value := uncast(value)) is variable:
        return np.array([0.0, 1.0])
    node = maker(value, *_POLYNOMIAL)
    if node is None or not depth:
        return None
    terms = []
    for operand in inputs_of(node):
        if (term := polynomial(operand, variable, depth - 1)) is None:
            return None
        terms.append(term)
    a, b = terms[0], terms[-1]
    if node.op_type == "Div":
        return a / b[0] if len(b) == 1 and b[0] else None
    if node.op_type == "Pow":
        return poly.polypow(a, int(b[0])) if len(b) == 1 and b[0] in (1, 2, 3) else None
    return (
        -a
        if node.op_type == "Neg"
        else {"Add": poly.polyadd, "Sub": poly.polysub, "Mul": poly.polymul}[node.op_type](a, b)
    )


def clamp_of(value: ir.Value) -> tuple[ir.Value, float, float]:
    """The value before any Clip, Min and Max by constants, and the bounds that they set."""
    low, high = -math.inf, math.inf
    while (node := maker(value, "Clip", "Min", "Max")) is not None:
        if node.op_type == "Clip":
            source, *given = [*node.inputs, None, None][:3]
            defaults = node.attributes.get_float("min", -math.inf), node.attributes.get_float("max", math.inf)
            floor, ceiling = (default if x is None else scalar(x) for x, default in zip(given, defaults, strict=True))
        elif len(node.inputs) == 2:
            source, bound = sorted(inputs_of(node), key=lambda x: scalar(x) is not None)
            floor, ceiling = (-math.inf, scalar(bound)) if node.op_type == "Min" else (scalar(bound), math.inf)
        else:
            break
        if source is None or floor is None or ceiling is None or not max(low, floor) <= min(high, ceiling):
            break
        value, low, high = uncast(source), max(low, floor), min(high, ceiling)
    return value, low, high
