"""Shape rules for the operators that carry sizes about, and for the commonest others, for which ONNX's are slow."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opassay_fusions.analysis.folding import ARITHMETIC, Fact, folded
from opassay_fusions.analysis.sizes import Shape, Size, at_most, broadcast_shapes, divided, fresh, is_natural, named

Rule = Callable[..., Fact | list[Fact]]
RULES: dict[str, Rule] = {}

UNARY = ("Cos", "Erf", "Exp", "Gelu", "Log", "Relu", "Sigmoid", "Sin", "Swish", "Tanh")
# Exporters write "to the end" as the largest int64 or int32.
_END = 2**31 - 1


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def listed(node: ir.Node, given: Fact | None, attribute: str) -> list[Any] | None:
    """From an input, or from the attribute that held it in older opsets."""
    if given is not None:
        return given.sizes
    return list(node.attributes[attribute].as_ints()) if attribute in node.attributes else None


@_rule(*UNARY, "Clip", "Softmax", "RotaryEmbedding")
def _like_the_first(node: ir.Node, x: Fact, *_: Fact) -> Fact:
    return Fact(x.dtype, x.shape)


@_rule(*ARITHMETIC)
def _arithmetic(node: ir.Node, *inputs: Fact) -> Fact:
    if node.attributes.get_int("fmod"):
        raise ValueError("this remainder has the sign of the dividend")
    dtype = ir.DataType.BOOL if node.op_type == "Equal" else inputs[-1].dtype
    return folded(dtype, broadcast_shapes(*(x.dims for x in inputs)), ARITHMETIC[node.op_type], *inputs)


@_rule("Max", "Min", "Pow")
def _broadcasting(node: ir.Node, *inputs: Fact) -> Fact:
    return Fact(inputs[0].dtype, broadcast_shapes(*(x.dims for x in inputs)))


@_rule("GreaterOrEqual", "LessOrEqual")
def _comparison(node: ir.Node, a: Fact, b: Fact) -> Fact:
    """ONNX has no rule for them before opset 16."""
    return Fact(ir.DataType.BOOL, broadcast_shapes(a.dims, b.dims))


@_rule("Cast", "CastLike")
def _cast(node: ir.Node, x: Fact, like: Fact | None = None) -> Fact:
    dtype = like.dtype if like else ir.DataType(node.attributes["to"].as_int())
    unknown = x.content is not None and x.content.dtype == object
    if x.shape is None or dtype is None or dtype.bitwidth < 16 or (unknown and x.dtype is ir.DataType.BOOL):
        return Fact(dtype, x.shape)
    return folded(dtype, x.shape, lambda content: content, x)


@_rule("MatMul")
def _matmul(node: ir.Node, a: Fact, b: Fact) -> Fact:
    columns = b.dims[-1:] if len(b.dims) > 1 else ()
    return Fact(a.dtype, (*broadcast_shapes(a.dims[:-2], b.dims[:-2]), *a.dims[-2:-1], *columns))


@_rule("Einsum")
def _einsum(node: ir.Node, *inputs: Fact) -> Fact:
    """ONNX's rule takes each size from the first operand that has it, although that one may be broadcast."""
    left, arrow, right = node.attributes["equation"].as_string().replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Shape] = {".": ()}
    for term, x in zip(left.split(","), inputs, strict=True):
        start = 0
        for letter in term:
            end = start + (len(x.dims) - len(term) + 1 if letter == "." else 1)
            sizes[letter], start = broadcast_shapes(sizes.get(letter, ()), x.dims[start:end]), end
    letters = right if arrow else sorted(letter for letter in sizes if letter == "." or left.count(letter) == 1)
    return Fact(inputs[0].dtype, tuple(size for letter in letters for size in sizes[letter]))


@_rule("Conv", "AveragePool", "MaxPool")
def _windowed(node: ir.Node, x: Fact, weight: Fact | None = None, *_: Fact) -> list[Fact]:
    get, rank = node.attributes.get_ints, len(x.dims) - 2
    kernel: Any = weight.dims[2:] if weight else get("kernel_shape")
    strides, dilations, pads = (
        get("strides") or [1] * rank,
        get("dilations") or [1] * rank,
        get("pads") or [0] * 2 * rank,
    )
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    if node.attributes.get_int("ceil_mode") or len(node.outputs) > 1:
        raise ValueError("ONNX knows the rest")
    sizes = []
    for i, size in enumerate(x.dims[2:]):
        padding = pads[i] + pads[rank + i] if mode == "NOTSET" else 0
        last = size - 1 if mode.startswith("SAME") else size + padding - (kernel[i] - 1) * dilations[i] - 1
        sizes.append(divided(last + strides[i], strides[i]))
    return [Fact(x.dtype, (x.dims[0], weight.dims[0] if weight else x.dims[1], *sizes))]


@_rule("Shape")
def _shape(node: ir.Node, x: Fact) -> Fact:
    sizes = x.dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return folded(ir.DataType.INT64, (len(sizes),), lambda: np.array(sizes, object))


@_rule("Reshape")
def _reshape(node: ir.Node, x: Fact, target: Fact) -> Fact:
    copies = not node.attributes.get_int("allowzero")
    sizes = [x.dims[i] if size == 0 and copies else size for i, size in enumerate(target.sizes)]
    # A size of unknown sign may be -1, and so says nothing.
    sizes = [size if size == -1 or is_natural(size) else fresh() for size in sizes]
    if -1 in sizes:
        rest = math.prod(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = fresh() if x.shape is None else divided(math.prod(x.shape), rest)
    return _reshaped(x, sizes)


def _reshaped(x: Fact, shape: Sequence[Size]) -> Fact:
    return folded(x.dtype, tuple(shape), lambda content: content, x)


@_rule("Flatten")
def _flatten(node: ir.Node, x: Fact) -> Fact:
    axis = node.attributes.get_int("axis", 1)
    return _reshaped(x, [math.prod(x.dims[:axis]), math.prod(x.dims[axis:])])


@_rule("Unsqueeze")
def _unsqueeze(node: ir.Node, x: Fact, given: Fact | None = None) -> Fact:
    axes, shape = listed(node, given, "axes") or [], list(x.dims)
    for axis in sorted(axis % (len(x.dims) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _reshaped(x, shape)


@_rule("Squeeze")
def _squeeze(node: ir.Node, x: Fact, given: Fact | None = None) -> Fact:
    axes = listed(node, given, "axes")
    if axes is None:  # The comparison raises for an unknown size, which might be 1.
        axes = [i for i, size in enumerate(x.dims) if 0 < size < 2]  # type: ignore[operator]
    gone = {axis % len(x.dims) for axis in axes}
    return _reshaped(x, [size for i, size in enumerate(x.dims) if i not in gone])


@_rule("Transpose")
def _transpose(node: ir.Node, x: Fact) -> Fact:
    order = node.attributes.get_ints("perm") or range(len(x.dims))[::-1]
    return folded(x.dtype, tuple(x.dims[axis] for axis in order), lambda content: content.transpose(order), x)


@_rule("Expand")
def _expand(node: ir.Node, x: Fact, target: Fact) -> Fact:
    shape: Any = broadcast_shapes(x.dims, tuple(target.sizes))
    return folded(x.dtype, shape, lambda content: np.broadcast_to(content, shape), x)


@_rule("Tile")
def _tile(node: ir.Node, x: Fact, repeats: Fact) -> Fact:
    shape = tuple(size * times for size, times in zip(x.dims, repeats.sizes, strict=True))
    return folded(x.dtype, shape, np.tile, x, repeats)


@_rule("ConstantOfShape")
def _filled(node: ir.Node, target: Fact) -> Fact:
    fill = node.attributes.get_tensor("value") or ir.tensor(np.zeros(1, np.float32))
    shape: Any = tuple(target.sizes)
    return folded(fill.dtype, shape, lambda: np.full(shape, fill.numpy().item()))


@_rule("OneHot")
def _one_hot(node: ir.Node, indices: Fact, depth: Fact, values: Fact) -> Fact:
    """TorchScript builds the repeats of a `repeat_interleave` with it."""
    (count,) = depth.sizes
    if node.attributes.get_int("axis", -1) not in (-1, len(indices.dims)) or min(indices.sizes) < 0:  # type: ignore
        raise ValueError("ONNX knows the rest")
    shape: Any = (*indices.dims, operator.index(count))  # type: ignore[arg-type]
    return folded(values.dtype, shape, lambda at, pair: pair[(at[..., None] == range(shape[-1])) * 1], indices, values)


@_rule("Range")
def _range(node: ir.Node, start: Fact, end: Fact, step: Fact) -> Fact:
    (first,), (last,), (by,) = start.sizes, end.sizes, step.sizes
    if all(isinstance(size, int) for size in (first, last, by)):
        values = range(first, last, by)  # type: ignore[arg-type]
        return folded(start.dtype, (len(values),), lambda: np.array(values))
    if by != 1 or start.dtype is not ir.DataType.INT64 or not is_natural(last - first):
        raise ValueError("the length is not known")
    return Fact(start.dtype, (last - first,))


@_rule("Concat")
def _concat(node: ir.Node, *inputs: Fact) -> Fact:
    axis = node.attributes["axis"].as_int() % len(inputs[0].dims)
    columns = zip(*(x.dims for x in inputs), strict=True)
    shape = tuple(
        sum(sizes) if i == axis else next((n for n in sizes if isinstance(n, int)), sizes[0])
        for i, sizes in enumerate(columns)
    )
    if len(shape) == 1 and inputs[0].dtype is ir.DataType.INT64:  # One unknown size must not hide the others.
        return folded(inputs[0].dtype, shape, lambda: np.array([size for x in inputs for size in x.sizes], object))
    return folded(inputs[0].dtype, shape, lambda *contents: np.concatenate(contents, axis), *inputs)


@_rule("Gather")
def _gather(node: ir.Node, x: Fact, indices: Fact) -> Fact:
    axis = node.attributes.get_int("axis", 0) % len(x.dims)
    shape = (*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :])
    return folded(x.dtype, shape, lambda content, at: np.take(content, at, axis), x, indices)


def slices_of(node: ir.Node, x: Fact, *rest: Fact | None) -> dict[int, slice]:
    """Of a Slice node, by axis. Those that take everything are left out."""
    given = [*rest, None, None, None, None]
    starts, ends, axes, steps = (
        listed(node, f, n) for f, n in zip(given, ("starts", "ends", "axes", "steps"), strict=False)
    )
    assert starts is not None and ends is not None
    found = {}
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = x.dims[axis]
        reaches_the_end = end == size or (isinstance(end, int) and end >= (size if isinstance(size, int) else _END))
        if not (start == 0 and step == 1 and reaches_the_end):
            found[axis % len(x.dims)] = slice(start, end, step)
    return found


@_rule("Slice")
def _slice(node: ir.Node, x: Fact, *rest: Fact | None) -> Fact:
    slices = slices_of(node, x, *rest)
    shape = tuple(_length(size, slices[i]) if i in slices else size for i, size in enumerate(x.dims))
    index = tuple(slices.get(i, slice(None)) for i in range(len(shape)))
    return folded(x.dtype, shape, lambda content: content[index], x)


def _length(size: Size, cut: slice) -> Size:
    if isinstance(size, int) and all(isinstance(bound, int) for bound in (cut.start, cut.stop, cut.step)):
        return len(range(size)[cut])
    if cut.start == 0 and cut.step == 1 and is_natural(cut.stop):
        return at_most(cut.stop, size)
    return named(("slice", size, cut.start, cut.stop, cut.step))


def lengths_of(node: ir.Node, x: Fact, given: Fact | None = None) -> tuple[int, list[Size]]:
    """The axis of a Split or SplitToSequence node, and the length of each part."""
    axis = node.attributes.get_int("axis", 0) % len(x.dims)
    size: Any = x.dims[axis]
    lengths = listed(node, given, "split")
    if node.op_type == "SplitToSequence" and (given is None or not given.dims):
        (step,) = lengths or [1]
        return axis, [min(step, size - start) for start in range(0, size, step)]
    if lengths is None:
        count = len(node.outputs)
        each = -(-size // count) if isinstance(size, int) else divided(size + (count - 1), count)
        lengths = [each] * (count - 1) + [-1]
    return axis, [size - (sum(lengths) + 1) if length == -1 else length for length in lengths]


def _with_length(x: Fact, axis: int, length: Size) -> Fact:
    shape: Shape = (*x.dims[:axis], length, *x.dims[axis + 1 :])
    return Fact(x.dtype, shape)


@_rule("Split")
def _split(node: ir.Node, x: Fact, given: Fact | None = None) -> list[Fact]:
    axis, lengths = lengths_of(node, x, given)
    return [_with_length(x, axis, length) for length, _ in zip(lengths, node.outputs, strict=True)]


@_rule("SplitToSequence")
def _split_to_sequence(node: ir.Node, x: Fact, given: Fact | None = None) -> Fact:
    axis, lengths = lengths_of(node, x, given)
    if given is None and not node.attributes.get_int("keepdims", 1):
        raise ValueError("the parts lose their axis")
    return Fact(x.dtype, parts=[_with_length(x, axis, length) for length in lengths])


@_rule("SequenceAt")
def _sequence_at(node: ir.Node, sequence: Fact, position: Fact) -> Fact:
    (index,) = position.sizes
    return sequence.parts[index]  # type: ignore[index]
