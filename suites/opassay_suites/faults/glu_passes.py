"""Wrong GLU fusions, and wrong scalings of activations."""

from dataclasses import replace

import numpy as np
from onnx import ModelProto, TensorProto

from opassay_fusions import activation_scaling, glu
from opassay_suites.faults.editing import after, blind, change_constant, nodes, set_attribute
from opassay_suites.graphs import in_turn


def _in_body(model: ModelProto, output: str, *inputs: str, op_type: str | None = None) -> None:
    for node in (node for function in model.functions for node in function.node if node.output[0] == output):
        node.input[:], node.op_type = inputs, op_type or node.op_type


@after(glu)
def swapped_halves(model: ModelProto) -> None:
    for node in (node for function in model.functions for node in function.node if node.op_type == "Split"):
        node.output.reverse()


@after(glu)
def swapped_gelus(model: ModelProto) -> None:
    for node in (node for function in model.functions for node in function.node if node.op_type == "Gelu"):
        set_attribute(node, "approximate", "none" if node.attribute else "tanh")


@after(glu)
def changed_output_type(model: ModelProto) -> None:
    for node in nodes(model, "Glu"):
        set_attribute(node, "to", TensorProto.FLOAT16)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT16


@blind(glu)
def any_axis(model: ModelProto) -> None:
    for node in nodes(model, "Split"):
        set_attribute(node, "axis", -1)


@blind(glu)
def any_lengths(model: ModelProto) -> None:
    for node in nodes(model, "Split"):
        del node.input[1:]
        set_attribute(node, "num_outputs", 2)


@blind(glu)
def any_second_factor(model: ModelProto) -> None:
    for node in nodes(model, "Mul"):
        if list(node.input) == ["act", "g"]:
            node.input[1] = "up"


@blind(glu)
def any_beta(model: ModelProto) -> None:
    for node in nodes(model, "Mul"):
        change_constant(model, node.input[1], np.ones_like)


def drops_what_others_use(model: ModelProto) -> ModelProto:
    """It fuses as if only the first output needed the pattern's values."""
    outputs = list(model.graph.output[1:])
    if not outputs:
        return glu(model)
    users = [node for node in model.graph.node if node.op_type == "Abs"]
    cut = ModelProto.FromString(model.SerializeToString())
    del cut.graph.output[1:], cut.graph.node[len(cut.graph.node) - len(users) :]
    result = glu(cut)
    result.graph.node.extend(users)
    result.graph.output.extend(outputs)
    return result


@after(glu)
def contiguous_halves(model: ModelProto) -> None:
    for function in model.functions:
        for node in function.node:
            if node.output[0] in ("odd", "two"):
                width = model.graph.output[0].type.tensor_type.shape.dim[-1].dim_value
                set_attribute(node, "value_ints", [width if node.output[0] == "odd" else 1])
    _in_body(model, "g", "x", "even", "odd", "last")


@after(glu)
def alpha_of_one(model: ModelProto) -> None:
    _in_body(model, "z", "capped", "one")


@after(glu)
def no_plus_one(model: ModelProto) -> None:
    _in_body(model, "shifted", "clamped", op_type="Identity")


@after(glu)
def no_clamp(model: ModelProto) -> None:
    _in_body(model, "capped", "g", op_type="Identity")


dead_pattern = replace(glu, name="dead_pattern", patterns=[*glu.patterns, "relu, one tensor"])
scaling_before_fusion = in_turn(activation_scaling, glu, name="scaling_before_fusion")
_FACTOR = activation_scaling.options["factor"]


@after(activation_scaling)
def unscaled_bias(model: ModelProto) -> None:
    for node in nodes(model, "Add"):
        change_constant(model, node.input[1], lambda bias: bias * _FACTOR)


@after(activation_scaling)
def scale_through_the_activation(model: ModelProto) -> None:
    """The activation is given the scaled value."""
    restores = {node.output[0]: node.input[0] for node in nodes(model, "Mul")}
    for node in nodes(model, "Sigmoid"):
        node.input[0] = restores.get(node.input[0], node.input[0])


@after(activation_scaling)
def epsilon_unchanged(model: ModelProto) -> None:
    for node in nodes(model, "RMSNormalization"):
        set_attribute(node, "epsilon", 1e-6)
