"""Wrong simplifiers of shape chains. Each puts its own idea of the chain in place of a graph that is one chain."""

from collections.abc import Callable, Sequence
from functools import wraps

from onnx import ModelProto

from opassay_fusions.chains import Dims, Step
from opassay_suites.graphs import Rewrite, chain, steps_of


def _simplifier(idea: Callable[[Dims, Dims, list[Step]], Sequence[Step] | None]) -> Rewrite:
    @wraps(idea)
    def simplify(model: ModelProto) -> ModelProto:
        before, after = (
            tuple(d.dim_value for d in x[0].type.tensor_type.shape.dim) for x in (model.graph.input, model.graph.output)
        )
        steps = idea(before, after, steps_of(model))
        return model if steps is None else chain(before, steps)

    return simplify


@_simplifier
def drops_what_keeps_the_shape(before: Dims, after: Dims, steps: list[Step]) -> list[Step] | None:
    return [] if before == after else None


@_simplifier
def transpose_as_reshape(before: Dims, after: Dims, steps: list[Step]) -> list[Step] | None:
    return [Step("Reshape", after)]


@_simplifier
def composes_backward(before: Dims, after: Dims, steps: list[Step]) -> list[Step] | None:
    if len(steps) != 2:
        return None
    return [Step("Transpose", tuple(steps[1].numbers[axis] for axis in steps[0].numbers))]


@_simplifier
def never_settles(before: Dims, after: Dims, steps: list[Step]) -> list[Step] | None:
    return [*steps, Step("Reshape", after)]


def _spread(before: Dims, after: Dims, axes: Dims, tiled: bool) -> list[Step]:
    batch, groups, _ = before
    times = after[-1] // groups
    return [
        Step("Unsqueeze", axes),
        Step("Expand", (batch, 1, 1, times, groups, 1) if tiled else (batch, 1, 1, groups, 1, times)),
        Step("Reshape", (batch, 1, 1, after[-1])),
        Step("Expand", after),
    ]


@_simplifier
def tiles_for_repeats(before: Dims, after: Dims, steps: list[Step]) -> list[Step] | None:
    return _spread(before, after, (1, 2, 3), tiled=True)


@_simplifier
def forgets_the_permutation(before: Dims, after: Dims, steps: list[Step]) -> list[Step] | None:
    """Its values are right."""
    return _spread(before, after, (1, 2, 5), tiled=False)
