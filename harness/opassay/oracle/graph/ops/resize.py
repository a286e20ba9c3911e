"""Resize and Upsample, one axis at a time. `onnx.reference` takes minutes on an image."""

import math
from typing import Any

import torch
from torch import Tensor

from opassay.oracle.formats import FP32
from opassay.oracle.graph.node import Node
from opassay.oracle.graph.ops.table import ints, operator
from opassay.oracle.noise import Site, Term


def _plan(node: Node, x: Tensor, rest: tuple[Tensor | None, ...]) -> list[tuple[int, float, float]]:
    """For each axis: its index, its scale, and its new length before that is rounded down."""
    if (
        node.get("antialias")
        or node.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        or node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        or not (x.is_floating_point() or node["mode"] == "nearest")
    ):
        raise NotImplementedError
    scales, sizes = ([*rest, None, None] if node.opset < 11 else [*rest[1:], None, None])[:2]
    axes = node.get("axes") or range(x.ndim)
    if sizes is not None and sizes.numel():
        return [(axis, n / x.shape[axis], n) for axis, n in zip(axes, ints(sizes), strict=True)]
    factors = node["scales"] if scales is None else scales.tolist()
    lengths = [
        FP32.round(torch.tensor(f * x.shape[a], dtype=torch.float64)) for a, f in zip(axes, factors, strict=True)
    ]
    return list(zip(axes, factors, map(float, lengths), strict=True))


def _sources(node: Node, size: int, scale: float, length: float) -> Tensor:
    count = math.floor(length)
    i = torch.arange(count, dtype=torch.float64)
    centred = (i + 0.5) / scale - 0.5
    match node.get("coordinate_transformation_mode", "asymmetric"):
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred if count > 1 else i
        case "half_pixel_symmetric":
            return centred + size / 2 * (1 - count / length)
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "align_corners":
            return i * (size - 1) / (count - 1) if count > 1 else i
        case _:
            return i / scale


def _nearest(node: Node, source: Tensor, scale: float) -> Tensor:
    source = FP32.round(source)
    match node.get("nearest_mode", "floor" if scale >= 1 else "ceil"):
        case "round_prefer_floor":
            return (source - 0.5).ceil()
        case "round_prefer_ceil":
            return (source + 0.5).floor()
        case "floor":
            return source.floor()
        case _:
            return source.ceil()


def _taps(node: Node, source: Tensor, size: int) -> tuple[Tensor, Tensor]:
    cubic = node["mode"] == "cubic"
    index = source.floor() + torch.arange(-1 if cubic else 0, 3 if cubic else 2)[:, None]
    d = (index - source).abs()
    if cubic:
        a = node["cubic_coeff_a"]
        weights = torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)
    else:
        weights = 1 - d
    if node.get("exclude_outside"):
        weights = weights * ((index >= 0) & (index < size))
        weights = weights / weights.sum(0)
    return index, weights


def _coordinate_noise(site: Site, node: Node, x: Tensor, *rest: Tensor | None) -> list[Term]:
    """A source coordinate near n is computed in fp32, so it is off by n roundings times the local slope."""
    if node["mode"] == "nearest":
        return []
    moved = [axis for axis, scale, _ in _plan(node, x, rest) if scale != 1 and x.shape[axis] > 1]
    slopes = [x.diff(dim=axis).square().mean().sqrt() * x.shape[axis] for axis in moved]
    level = x.square().mean().sqrt() * (8 if node["mode"] == "cubic" else 1)  # Cubic weights cancel.
    return [Term(((sum(slopes) + level) * site.unit + level * site.inner).expand_as(site.result))]


@operator("Upsample", noise=_coordinate_noise, perturbs=False)
@operator("Resize", noise=_coordinate_noise, perturbs=False)
def resize(node: Node, x: Tensor, *rest: Any) -> Tensor:
    for axis, scale, length in _plan(node, x, rest):
        if scale == 1:
            continue
        size = x.shape[axis]
        source = _sources(node, size, scale, length)
        if node["mode"] == "nearest":
            x = x.index_select(axis, _nearest(node, source, scale).clamp(0, size - 1).long().to(x.device))
            continue
        index, weights = _taps(node, source, size)
        rows = x.movedim(axis, -1)
        taps = zip(index.clamp(0, size - 1).long().to(x.device), weights.to(x), strict=True)
        x = torch.stack([rows[..., i] * w for i, w in taps]).sum(0).movedim(-1, axis)
    return x
