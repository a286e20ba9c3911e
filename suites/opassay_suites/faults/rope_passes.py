"""Wrong RoPE fusions, and wrong ways to keep their tables in fp32."""

from collections.abc import Callable, Iterable

import numpy as np
from onnx import ModelProto, NodeProto

from opassay.data.model_file import KEEP_FP32
from opassay_fusions import rope, rope_tables_fp32
from opassay_suites.faults.editing import after, blind, change_constant, constant_behind, nodes, set_attribute
from opassay_suites.graphs import count, in_turn


def _change_tables(model: ModelProto, change: Callable[[np.ndarray], np.ndarray], which: slice = slice(1, 3)) -> None:
    for name in {constant_behind(model, x) for node in nodes(model, "RotaryEmbedding") for x in node.input[which]}:
        change_constant(model, name, change)


@after(rope)
def wrong_pairing(model: ModelProto) -> None:
    for node in nodes(model, "RotaryEmbedding"):
        set_attribute(node, "interleaved", 1)


@after(rope)
def flipped_sine(model: ModelProto) -> None:
    _change_tables(model, np.negative, slice(2, 3))


@after(rope)
def swapped_tables(model: ModelProto) -> None:
    for node in nodes(model, "RotaryEmbedding"):
        node.input[1:3] = node.input[2:0:-1]


@after(rope)
def reordered_axes(model: ModelProto) -> None:
    _change_tables(model, lambda table: np.roll(table, 2, -1))


@after(rope)
def table_at_an_offset(model: ModelProto) -> None:
    _change_tables(model, lambda table: np.roll(table.ravel(), -table.shape[-1]).reshape(table.shape))


@after(rope)
def rotated_pass_through(model: ModelProto) -> None:
    _change_tables(model, lambda table: np.tile(table, 2))
    for node in nodes(model, "RotaryEmbedding"):
        set_attribute(node, "rotary_embedding_dim", 0)
    for node in nodes(model, "Expand"):
        change_constant(model, node.input[1], lambda shape: [*shape[:-1], 1])


@blind(rope)
def any_order_of_split_outputs(model: ModelProto) -> None:
    for node in nodes(model, "Split"):
        node.output[:] = sorted(node.output)


@blind(rope)
def folds_any_table(model: ModelProto) -> None:
    def folded(table: np.ndarray) -> np.ndarray:
        return np.tile(table[:, : table.shape[1] // 2], 2) if table.ndim == 2 else table

    for node in nodes(model, "Mul"):
        change_constant(model, node.input[1], folded)


def only_the_last_pattern(model: ModelProto) -> ModelProto:
    """Each pattern overwrote the one before it."""
    result, account = rope.accounted(model)
    return result if set(account.fired) == {rope.patterns[-1]} else model


def _mark(model: ModelProto, starts: Iterable[str], stops: tuple[str, ...] = ("Constant", "Shape")) -> None:
    makers: dict[str, NodeProto] = {name: node for node in model.graph.node for name in node.output}
    waiting = list(starts)
    while waiting:
        node = makers.get(waiting.pop())
        if node is not None and node.op_type not in stops and not node.metadata_props:
            node.metadata_props.add(key=KEEP_FP32, value="planted")
            waiting += node.input


@after(rope)
def only_cos_marked(model: ModelProto) -> None:
    _mark(model, (node.input[1] for node in nodes(model, "RotaryEmbedding")))


@after(rope)
def marks_every_cos_and_sin(model: ModelProto) -> None:
    _mark(model, (node.output[0] for node in model.graph.node if node.op_type in ("Cos", "Sin")))
    _mark(model, (name for node in nodes(model, "RotaryEmbedding") for name in node.input[1:3]))


@after(rope)
def walks_through_shape(model: ModelProto) -> None:
    _mark(model, (name for node in nodes(model, "RotaryEmbedding") for name in node.input[1:3]), ("Constant",))


def marks_before_fusing(model: ModelProto) -> ModelProto:
    return model if count(model, "RotaryEmbedding") else rope(rope_tables_fp32(model))


angles_in_fp16 = in_turn(rope, name="angles_in_fp16")
