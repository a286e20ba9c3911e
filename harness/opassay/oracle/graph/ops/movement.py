"""Operators that move values without changing them."""

import math
from typing import Any

import torch
from onnx import numpy_helper
from torch import Tensor

from opassay.oracle.graph.node import Node
from opassay.oracle.graph.ops.table import ints, operator
from opassay.oracle.graph.types import carrier, to_tensor
from opassay.oracle.steps import Kind


def moves(name: str) -> Any:
    return operator(name, Kind.MOVES, any_width=True)


operator("Concat", Kind.MOVES)(lambda node, *xs: torch.cat(xs, node["axis"]))
moves("Transpose")(lambda node, x: x.permute(node.get("perm") or list(reversed(range(x.ndim)))))
moves("Tile")(lambda node, x, repeats: x.repeat(ints(repeats)) if x.ndim else x)
moves("Expand")(lambda node, x, shape: x.expand(torch.broadcast_shapes(x.shape, ints(shape))))
operator("NonZero", Kind.DECIDES)(lambda node, x: torch.nonzero(x).T)


@moves("Reshape")
def reshape(node: Node, x: Tensor, shape: Tensor | None = None) -> Tensor:
    sizes = ints(shape, node.get("shape"))
    if not node.get("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@moves("Flatten")
def flatten(node: Node, x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[: node["axis"]]), math.prod(x.shape[node["axis"] :]))


@moves("Squeeze")
def squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = ints(axes, node.get("axes"))
    if chosen and any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError(f"cannot squeeze axes {chosen} of shape {list(x.shape)}")
    return x.squeeze() if chosen is None else x.squeeze(chosen)


@moves("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = ints(axes, node.get("axes"))
    for axis in sorted(axis % (x.ndim + len(chosen)) for axis in chosen):
        x = x.unsqueeze(axis)
    return x


@moves("Split")
def split(node: Node, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
    sizes = ints(lengths, node.get("split"))
    if not sizes:
        total, parts = x.shape[node["axis"]], len(node.proto.output)
        each = -(-total // parts)
        sizes = [max(0, min(each, total - i * each)) for i in range(parts)]
    return x.split(sizes, node["axis"])


@moves("Slice")
def slice_(node: Node, x: Tensor, *bounds: Tensor | None) -> Tensor:
    given = zip([*bounds, None, None, None, None], ("starts", "ends", "axes", "steps"), strict=False)
    starts, ends, axes, steps = (ints(tensor, node.get(name)) for tensor, name in given)
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = x.shape[axis]
        start, end = (i + size if i < 0 else i for i in (start, end))
        if step < 0:  # torch slices only forward, so mirror the axis and the bounds.
            x, step = x.flip(axis), -step
            start, end = size - 1 - min(max(start, 0), size - 1), size - 1 - min(max(end, -1), size - 1)
        span = slice(max(start, 0), max(end, 0), min(step, max(size, 1)))
        x = x[(slice(None),) * (axis % x.ndim) + (span,)]
    return x


def _wrapped(indices: Tensor, size: int) -> Tensor:
    indices = indices.long()
    if indices.numel() and not indices.is_meta:
        low, high = int(indices.min()), int(indices.max())
        if low < -size or high >= size:
            raise IndexError(f"index {high if high >= size else low} is out of range for a table of {size}")
    return torch.where(indices < 0, indices + size, indices)


@moves("Gather")
def gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node["axis"] % x.ndim
    picked = x.index_select(axis, _wrapped(indices, x.shape[axis]).flatten())
    return picked.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@moves("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(node["axis"], _wrapped(indices, x.shape[node["axis"]]))


@moves("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    if not indices.shape[-1]:
        raise NotImplementedError
    batch = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - axis - 2))
        for axis, size in enumerate(indices.shape[: node.get("batch_dims", 0)])
    ]
    return x[(*batch, *indices.long().unbind(-1))]


@operator("ScatterND", Kind.MOVES)
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if node.get("reduction", "none") != "none" or not indices.shape[-1]:
        raise NotImplementedError
    return x.index_put(indices.long().unbind(-1), updates)


@operator("Scatter", Kind.MOVES)
@operator("ScatterElements", Kind.MOVES)
def scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if node.get("reduction", "none") != "none":
        raise NotImplementedError
    return x.scatter(node["axis"], _wrapped(indices, x.shape[node["axis"]]), updates)


@moves("Trilu")
def trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    return (torch.triu if node["upper"] else torch.tril)(x, ints(k, [0])[0])


@operator("Pad", Kind.MOVES)
def pad(node: Node, x: Tensor, pads: Tensor | None = None, fill: Any = None, axes: Tensor | None = None) -> Tensor:
    widths = ints(pads, node.get("pads") or node.get("paddings"))
    chosen = ints(axes, range(x.ndim))
    for axis, before, after in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        length = x.shape[axis] + before + after
        size = max(x.shape[axis] + min(before, 0) + min(after, 0), 0)
        x = x.narrow(axis, min(max(-before, 0), x.shape[axis]), size)
        before = min(max(before, 0), length)
        after = length - size - before
        if not before and not after:
            continue
        if node["mode"] == "constant":
            value = x.new_tensor(node.get("value", 0)) if fill is None or not fill.numel() else fill.reshape(())
            sides = [
                value.expand([*x.shape[: axis % x.ndim], n, *x.shape[axis % x.ndim + 1 :]]) for n in (before, after)
            ]
            x = torch.cat([sides[0], x, sides[1]], axis)
            continue
        index = torch.arange(-before, size + after, device=x.device)
        if node["mode"] == "reflect" and size > 1:
            index = size - 1 - (index % (2 * size - 2) - (size - 1)).abs()
        x = x.index_select(axis, index % size if node["mode"] == "wrap" else index.clamp(0, size - 1))
    return x


@moves("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    value = node.get("value")
    fill = torch.zeros(()) if value is None else to_tensor(numpy_helper.to_array(value)).reshape(())
    return fill.to(shape.device).expand(ints(shape))


@operator("Range", perturbs=False)
def range_(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = (x.item() for x in (start, limit, delta))
    if start.is_floating_point():
        # The count is decided in the operands' own type, where 0.3 / 0.1 is 3 and not 3.0000001.
        dtype = torch.promote_types(carrier(node.types[0]), torch.float32)
        count = math.ceil(((limit.to(dtype) - start.to(dtype)) / delta.to(dtype)).item())
    else:
        count = int(-((first - last) // step))
    return torch.arange(max(count, 0), dtype=start.dtype, device=start.device) * step + first
