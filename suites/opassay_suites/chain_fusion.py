"""The `shape-chains` pass. A chain is written as in `B(2,16) T(1,0)`: broadcast, transpose, reshape, (un)squeeze."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto

import opassay as oa
from opassay_fusions import shape_chains
from opassay_fusions.chains import Dims, Step
from opassay_suites.faults import chain_passes as faults
from opassay_suites.graphs import chain, named, steps_of

_OPERATORS = {"R": "Reshape", "T": "Transpose", "B": "Expand", "U": "Unsqueeze", "S": "Squeeze"}


def parsed(text: str) -> list[Step]:
    found = re.findall(r"(\w)\(([\d,]+)\)", text)
    return [Step(_OPERATORS[letter], tuple(map(int, numbers.split(",")))) for letter, numbers in found]


def declare(
    name: str, shape: Dims, given: str, simple: str, planted: Sequence[Any] = (), near_misses: int = 20
) -> None:
    def verify(model: ModelProto) -> None:
        assert steps_of(model) == parsed(simple), f"the chain became {steps_of(model)}"

    oa.fusion_case(
        shape_chains,
        fires=int(given != simple),
        inputs=lambda: {"x": np.arange(1, 1 + math.prod(shape), dtype=np.float32).reshape(shape)},
        backends=["onnxruntime"],
        near_misses=near_misses,
        verify=verify,
        faults=planted,
    )(named(f"chain_{name}", partial(chain, shape, parsed(given))))


declare(
    "reduction",
    (2, 16, 1),
    "B(2,16,10240) R(2,160,32,32) T(0,2,3,1)",
    "U(3,4) T(0,3,4,1,2) B(2,1,1,16,10) R(2,1,1,160) B(2,32,32,160)",
    [faults.tiles_for_repeats, faults.forgets_the_permutation],
    near_misses=5,
)
declare("transposes", (2, 3, 4), "T(1,2,0) T(0,2,1)", "T(1,0,2)")
declare("transposes_of_a_cube", (3, 3, 3), "T(1,2,0) T(0,2,1)", "T(1,0,2)", [faults.composes_backward])
declare("reshapes", (4, 6), "R(24) R(2,12)", "R(2,12)", [faults.never_settles])
declare("nothing", (4, 3), "U(0,3) T(3,1,2,0) S(0,3)", "")
declare("split_and_merged", (6, 4, 5), "R(3,2,4,5) T(0,1,3,2) R(6,5,4)", "T(0,2,1)")
declare("squeeze", (3, 1, 4, 1), "R(12) R(3,4)", "S(1,3)")
declare("late_broadcast", (1, 3, 4), "B(5,3,4) T(0,2,1) R(5,12)", "T(0,2,1) R(1,12) B(5,12)")
declare("split_broadcast", (2, 4, 1, 1), "B(2,4,36,1) S(3) R(2,4,6,6)", "B(2,4,6,6)")
declare("matrix", (2, 3), "U(0) T(0,2,1) S(0)", "T(1,0)", [faults.transpose_as_reshape])
declare(
    "channel_shuffle",
    (2, 12),
    "R(2,3,2,2) T(0,2,3,1) R(2,12)",
    "R(2,3,4) T(0,2,1) R(2,12)",
    [faults.drops_what_keeps_the_shape],
)
