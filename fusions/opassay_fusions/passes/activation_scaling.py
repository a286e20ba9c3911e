"""Scales activations down, so that they stay within fp16's range, and back up where they must be true.

Each value is held as its true self over factor**power. A MatMul, Gemm or Conv starts at power 1. Most operators
just pass the power on. In a normalisation it cancels, once the epsilon is scaled too.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from opassay.data.errors import UsageError
from opassay.data.model_file import KEEP_FP32
from opassay.data.passes import Account, Pass
from opassay_fusions.analysis.facts import FLOATS, constant, declare, fact, scalar
from opassay_fusions.analysis.folding import Fact
from opassay_fusions.analysis.structure import inputs_of, maker, name_of
from opassay_fusions.rewriting import prepare, remove_unused

_DONE = "opassay.activation_scale"
_LINEAR = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_NORMS = ("LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization")
# f(s * x) = s * f(x) for these, in their first input.
_PASSING = (
    *(
        "Abs",
        "AveragePool",
        "Cast",
        "Expand",
        "Flatten",
        "Gather",
        "GlobalAveragePool",
        "Identity",
        "LeakyRelu",
        "MaxPool",
    ),
    *("Neg", "ReduceMax", "ReduceMean", "ReduceSum", "Relu", "Reshape", "RotaryEmbedding", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_ALIKE = ("Add", "Sub", "Sum", "Concat", "Max", "Min")
_FP32 = ir.DataType.FLOAT
# Its square must stay far inside fp32, and itself inside fp16.
_LARGEST_FACTOR = 2**14


class _Scaling:
    def __init__(self, graph: ir.Graph, factor: float) -> None:
        self.graph, self.factor, self.account = graph, factor, Account()
        self.powers: dict[ir.Value, int] = {}
        self.dtypes: dict[ir.Value, ir.DataType] = {}
        """The original types of the values that are now held in fp32."""
        self._made: dict[tuple[ir.Value, int, ir.DataType | None], ir.Value] = {}
        self.replaced: list[ir.Value] = []

    def visit(self, node: ir.Node) -> None:
        wanted, power = self._plan(node)
        # Squares of scaled values are too small for fp16, as their epsilon is.
        wide = 2 in (power, *wanted)
        dtype = fact(node.outputs[0]).dtype
        held = _FP32 if wide and dtype is not ir.DataType.DOUBLE else None
        for i, value in enumerate(node.inputs):
            if value is not None and fact(value).dtype in FLOATS:
                node.replace_input_with(i, self.converted(value, wanted[i] if i < len(wanted) else 0, held, node))
        for inner in (
            n for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH for n in a.as_graph().all_nodes()
        ):
            for i, value in enumerate(inner.inputs):
                if value in self.powers:
                    inner.replace_input_with(i, self.converted(value, 0, None, node))
        if wide:
            node.metadata_props[KEEP_FP32] = "activation-scaling"
        for output in node.outputs:
            if (power or held) and fact(output).dtype in FLOATS:
                self.powers[output] = power
                if held and dtype and dtype is not held and node.op_type != "Cast":
                    self.dtypes[output] = dtype
                    declare(output, Fact(held, fact(output).shape))

    def _plan(self, node: ir.Node) -> tuple[Sequence[int], int]:
        """The power at which the node takes each input (0 for any further ones), and that of its results."""
        kind, inputs = "" if node.domain else node.op_type, inputs_of(node)
        powers = [self.powers.get(x, 0) for x in inputs]
        if kind == "Shape":
            return [min(powers[0], 1)], 0
        if KEEP_FP32 in node.metadata_props or fact(node.outputs[0]).dtype not in FLOATS:
            return [], 0
        if any(fact(x).dtype is None for x in inputs):  # No constant could be made to scale it by.
            reason = "the type of an operand is not known"
            self.account.refused += [{"node": name_of(node), "reason": reason}] * (kind in _LINEAR)
            return [], 0
        if kind in _LINEAR:
            self.account.fired["linear"] += 1
            second = powers[0] != 1 and (
                powers[1] == 1 or (constant(inputs[0]) is not None and constant(inputs[1]) is None)
            )
            return [0, 1, 1] if second else [1, 0, 1], 1
        if not any(powers):
            return [], 0
        if kind in _NORMS and powers[0] == 1 and not any(y.uses() or y.is_graph_output() for y in node.outputs[1:]):
            self.account.fired["normalisation"] += 1
            epsilon = node.attributes.get_float("epsilon", 1e-5) / self.factor**2
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
            return [1], 0
        if kind in _PASSING and powers[0] > 0 and not (kind == "Cast" and powers[0] == 2):
            return powers[:1], powers[0]
        if kind in _ALIKE and (power := max(powers)) > 0 and min(powers) >= 0:
            return [power] * len(inputs), power
        if powers[0] == 1 and (
            (kind == "Pow" and scalar(inputs[1]) == 2) or (kind == "Mul" and inputs[0] is inputs[1])
        ):
            return [1, int(kind == "Mul")], 2
        if kind == "Sqrt" and powers[0] == 2:
            return [2], 1
        if kind == "Pow" and powers[0] == 2 and scalar(inputs[1]) in (0.5, -0.5):
            return [2], int(2 * (scalar(inputs[1]) or 0))
        if kind == "Reciprocal" and powers[0] == 1 and maker(inputs[0], "Sqrt") is not None:
            return [1], -1
        if kind == "Mul" and sorted(powers) in ([-1, 1], [0, 1], [0, 2]):
            return powers, sum(powers)
        if kind == "Mul" and powers == [1, 1]:
            return [0, 1], 1
        if kind == "Div" and powers[0] - powers[1] in (0, 1, 2) and powers[1] >= 0:
            return powers, powers[0] - powers[1]
        if kind == "Div" and powers == [0, 1] and maker(inputs[1], "Sqrt") is not None:
            return powers, -1
        return [], 0

    def converted(self, value: ir.Value, power: int, dtype: ir.DataType | None, before: ir.Node | None) -> ir.Value:
        """`value` at another power, in `dtype` or else in its original type."""
        known, change = fact(value), self.powers.get(value, 0) - power
        dtype = dtype or self.dtypes.get(value, known.dtype)
        assert dtype is not None and known.dtype is not None
        if not change and dtype is known.dtype:
            return value
        if (value, power, dtype) not in self._made:
            tape = ir.tape.Tape()

            def number(content: np.ndarray | float, kind: ir.DataType) -> ir.Value:
                return tape.op("Constant", [], {"value": ir.tensor(np.asarray(content).astype(kind.numpy()))})

            if (content := constant(value)) is not None:
                result = number(content.astype(np.float64) * self.factor**change, dtype)
                self.replaced.append(value)
            else:
                # The scale changes in the wider of the two types.
                middle = max(known.dtype, dtype, key=lambda kind: kind.bitwidth)
                result = value if middle is known.dtype else tape.op("Cast", [value], {"to": int(middle)})
                result = tape.op("Mul", [result, number(self.factor**change, middle)]) if change else result
                result = result if middle is dtype else tape.op("Cast", [result], {"to": int(dtype)})
            for node in tape.nodes:
                if 2 in (power, power + change) and node.op_type != "Constant":
                    node.metadata_props[KEEP_FP32] = "activation-scaling"
            self.graph.extend(tape.nodes) if before is None else self.graph.insert_before(before, tape.nodes)
            declare(result, Fact(dtype, known.shape))
            self._made[value, power, dtype] = result
        return self._made[value, power, dtype]


def _run(model: ir.Model, factor: float) -> Account:
    if not 2 <= factor <= _LARGEST_FACTOR or math.frexp(factor)[0] != 0.5:
        raise UsageError(f"A factor of {factor:g} would round. Choose a power of two from 2 to {_LARGEST_FACTOR}.")
    prepare(model)
    graph = model.graph
    if _DONE in model.metadata_props:
        reason = f"the model is scaled already, by {model.metadata_props[_DONE]}"
        return Account(
            refused=[{"node": name_of(node), "reason": reason} for node in graph if node.op_type in _LINEAR][:1]
        )
    nodes = list(graph)
    for node in nodes:  # Before any type changes.
        fact(node.outputs[0])
    scaling = _Scaling(graph, factor)
    for node in nodes:
        scaling.visit(node)
    for i, output in enumerate(graph.outputs):
        if (true := scaling.converted(output, 0, None, None) if output in scaling.powers else output) is not output:
            if true.name not in {y.name for y in graph.outputs}:
                true.name, true.shape, output.name = output.name, output.shape, f"{output.name}_scaled"
            graph.outputs[i] = true
    if scaling.account.fired:
        model.metadata_props[_DONE] = f"{factor:g}"
        remove_unused(scaling.replaced)
        NameFixPass()(model)
    return scaling.account


# It puts multiplications between the split, the activation and the product, after which no GLU would match.
activation_scaling = Pass(
    "activation-scaling",
    _run,
    ["linear", "normalisation"],
    after=["glu", "rope", "shape-chains", "rope-tables-fp32"],
    by_default=False,
    options={"factor": 64.0},
)
