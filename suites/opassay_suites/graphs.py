"""Small graphs for the fusion cases, in ONNX's text form."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import ModelProto, numpy_helper

from opassay_fusions.chains import Dims, Step, shape_after

Rewrite = Callable[[ModelProto], ModelProto]

ACTIVATIONS = {
    "silu": "s = Sigmoid(g)  act = Mul(g, s)",
    "gelu": "act = Gelu(g)",
    "gelu_tanh": 'act = Gelu<approximate = "tanh">(g)',
    "gelu_by_erf": "z = Div(g, root2)  e = Erf(z)  p = Add(e, one)  q = Mul(g, p)  act = Mul(q, half)",
    "gelu_by_tanh": """c = Pow(g, three)  b = Mul(cubic, c)  i = Add(g, b)  z = Mul(i, root)  t = Tanh(z)
        p = Add(one, t)  h = Mul(half, g)  act = Mul(h, p)""",
}
_SHARED: dict[str, ArrayLike] = {
    **{"one": 1.0, "half": 0.5, "three": 3.0, "root2": 2**0.5, "cubic": 0.044715, "root": (2 / np.pi) ** 0.5},
    **{"alpha": 1.702, "high": 7.0, "low": -7.0, "last": [-1], "end": [2**62], "i0": [0], "i1": [1], "i2": [2]},
}


def graph(signature: str, body: str, opset: int = 20, **constants: ArrayLike) -> ModelProto:
    """Python's floats become fp32. Common constants, such as `one` and `last`, need not be given."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> case {signature} {{ {body} }}')
    for node in model.graph.node:
        node.name = node.output[0]
    used = {name for node in model.graph.node for name in node.input}
    for name, value in (_SHARED | constants).items():
        array = np.asarray(value)
        if name in used:
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def weights(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape) / shape[0] ** 0.5


def angles(length: int, width: int) -> np.ndarray:
    """Position 0 rotates nothing and hides every fault, so the positions start later."""
    return np.outer(np.arange(100, 100 + length), 10_000.0 ** -(np.arange(0, width, 2) / width))


def in_turn(*passes: Rewrite, name: str) -> Rewrite:
    def run(model: ModelProto) -> ModelProto:
        for each in passes:
            model = each(model)
        return model

    run.__name__ = name
    return run


def count(model: ModelProto, op_type: str) -> int:
    return sum(node.op_type == op_type for node in model.graph.node)


def chain(shape: Dims, steps: Sequence[Step]) -> ModelProto:
    lines, result = [], shape
    for i, step in enumerate(steps):
        result, source = shape_after(result, step), f"v{i - 1}" if i else "x"
        call = (
            f"Transpose<perm = {list(step.numbers)}>({source})"
            if step.op == "Transpose"
            else f"{step.op}({source}, c{i})"
        )
        lines.append(f"{'y' if i == len(steps) - 1 else f'v{i}'} = {call}")
    constants: dict[str, Any] = {f"c{i}": np.array(step.numbers, np.int64) for i, step in enumerate(steps)}
    return graph(
        f"(float{list(shape)} x) => (float{list(result)} y)", "  ".join(lines) or "y = Identity(x)", **constants
    )


def steps_of(model: ModelProto) -> list[Step]:
    """Of a graph that is one chain."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    return [
        Step(
            n.op_type,
            tuple(
                n.attribute[0].ints if n.op_type == "Transpose" else numpy_helper.to_array(stored[n.input[1]]).tolist()
            ),
        )
        for n in model.graph.node
        if n.op_type not in ("Constant", "Identity")
    ]


def named(name: str, build: Callable[[], ModelProto]) -> Callable[[], ModelProto]:
    """For a case that is declared in a loop."""

    def model() -> ModelProto:
        return build()

    model.__name__ = name
    return model
