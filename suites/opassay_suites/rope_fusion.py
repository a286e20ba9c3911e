"""The `rope` pass in every layout, and `rope-tables-fp32` after it."""

from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto

import opassay as oa
from opassay.data.model_file import KEEP_FP32
from opassay_fusions import rope, rope_tables_fp32
from opassay_suites.faults import rope_passes as faults
from opassay_suites.graphs import angles, graph, in_turn, named, weights

case = partial(oa.fusion_case, rope, makes="RotaryEmbedding")
# Axes of equal size, so that a near miss on another axis is still a valid graph.
SQUARE = "(float[2, 8, 8, 8] x) => (float[2, 8, 8, 8] y)"
PARTIAL = "(float[2, 5, 3, 16] x) => (float[2, 5, 3, 16] y)"
BY_FULL_TABLE = "kept = Mul({x}, cos)  moved = Mul(turned, sin)  {y} = Add(kept, moved)"
BY_HALF_TABLE = """ac = Mul(a, cos)  bs = Mul(b, sin)  bc = Mul(b, cos)  as = Mul(a, sin)
    first = Sub(ac, bs)  second = Add(bc, as)"""
HALVES = "a, b = Split<axis = -1, num_outputs = 2>({x})"
NEIGHBOURS = "a = Slice({x}, i0, end, last, i2)  b = Slice({x}, i1, end, last, i2)"
WOVEN = (
    "p = Unsqueeze({0}, last)  q = Unsqueeze({1}, last)  pairs = Concat<axis = -1>(p, q)  {2} = Reshape(pairs, flat)"
)
BODIES = {
    "llama": f"{HALVES}  minus = Neg(b)  turned = Concat<axis = -1>(minus, a)  {BY_FULL_TABLE}",
    "gpt_oss": f"{HALVES}  {BY_HALF_TABLE}  {{y}} = Concat<axis = -1>(first, second)",
    # FLUX.2 wraps its -1 in a cast.
    "flux": f"""{NEIGHBOURS}  sign = Cast<to = 1>(minus_one)  minus = Mul(b, sign)
        {WOVEN.format("minus", "a", "turned")}  {BY_FULL_TABLE}""",
    "complex": f"{NEIGHBOURS}  {BY_HALF_TABLE}  {WOVEN.format('first', 'second', '{y}')}",
}
PER_FEATURE = {"llama": partial(np.tile, reps=2), "flux": partial(np.repeat, repeats=2, axis=-1)}
CONSTANTS: dict[str, Any] = {"flat": [0, 0, 0, -1], "minus_one": -1, "rotary": [8]}


def stored_tables(layout: str, partly: bool = False, opset: int = 20) -> ModelProto:
    """A partial one is [B, L, H, S], as in GPT-J."""
    table = PER_FEATURE.get(layout, np.asarray)(angles(5, 8)[:, None] if partly else angles(8, 8))
    body = BODIES[layout].format(x="x", y="y")
    if partly:
        body = f"""r = Slice(x, i0, rotary, last)  rest = Slice(x, rotary, end, last)
            {BODIES[layout].format(x="r", y="rotated")}  y = Concat<axis = -1>(rotated, rest)"""
    return graph(PARTIAL if partly else SQUARE, body, opset, cos=np.cos(table), sin=np.sin(table), **CONSTANTS)


def rotation(layout: str, shape: list[int]) -> ModelProto:
    """Of `[B, H, L, S]`, at any size."""
    table = PER_FEATURE.get(layout, np.asarray)(angles(*shape[2:]))
    body = BODIES[layout].format(x="x", y="y")
    return graph(f"(float{shape} x) => (float{shape} y)", body, cos=np.cos(table), sin=np.sin(table), **CONSTANTS)


@case(
    dtypes=["fp32", "fp16"],
    full_models={"llama3_8b": partial(rotation, "llama", [1, 32, 1024, 128])},
    faults=[
        faults.wrong_pairing,
        faults.flipped_sine,
        faults.swapped_tables,
        faults.folds_any_table,
        faults.only_the_last_pattern,
    ],
)
def fuse_rope_llama() -> ModelProto:
    return stored_tables("llama")


@case(
    faults=[faults.any_order_of_split_outputs, faults.table_at_an_offset],
    full_models={"gpt_oss_20b": partial(rotation, "gpt_oss", [1, 64, 1024, 64])},
)
def fuse_rope_gpt_oss() -> ModelProto:
    return stored_tables("gpt_oss")


@case(faults=[faults.reordered_axes], full_models={"flux1": partial(rotation, "flux", [1, 24, 1024, 128])})
def fuse_rope_flux() -> ModelProto:
    return stored_tables("flux")


@case(near_misses=40)
def fuse_rope_complex() -> ModelProto:
    return stored_tables("complex")


@case(near_misses=40, faults=[faults.rotated_pass_through])
def fuse_rope_gptj() -> ModelProto:
    return stored_tables("flux", partly=True, opset=14)


@case(near_misses=40)
def fuse_rope_neox() -> ModelProto:
    return stored_tables("llama", partly=True)


@case(fires=0, backends=[], near_misses=0)
def leave_tables_of_unknown_halves() -> ModelProto:
    signature = "(float[2, 3, 5, 8] x, float[5, 8] cos, float[5, 8] sin) => (float[2, 3, 5, 8] y)"
    return graph(signature, BODIES["llama"].format(x="x", y="y"))


def computed_tables(layout: str) -> ModelProto:
    """Dynamic shapes, and beside the tables a timestep's embedding, which has the same MatMul, Concat, Cos and Sin."""
    doubled = {
        "llama": "angle = Concat<axis = -1>(turn, turn)",
        "flux": "angle = Gather<axis = -1>(turn, twice)",
    }.get(layout, "angle = Identity(turn)")
    body = f"""x = MatMul(hidden, projection)  shape = Shape(x)  length = Gather(shape, two)
        steps = Range(zero, length, step)  row = Add(steps, offset)  wide = Cast<to = 1>(row)
        column = Unsqueeze(wide, last)  turn = MatMul(column, rates)  {doubled}  cos = Cos(angle)  sin = Sin(angle)
        {BODIES[layout].format(x="x", y="y")}
        phase = MatMul(time, rates)  phases = Concat<axis = -1>(phase, phase)
        wave = Cos(phase)  waves = Sin(phases)  embedding = Concat<axis = -1>(wave, waves)"""
    signature = """(float[batch, 1, length, 8] hidden, int64 offset, float[1, 1] time)
        => (float[batch, 1, length, 8] y, float[1, 12] embedding)"""
    numbers: dict[str, Any] = {
        "zero": 0,
        "step": 1,
        "two": 2,
        "twice": np.arange(8) // 2,
        "rates": angles(1, 8) / 100 * 0.9,
    }
    return graph(signature, body, projection=weights(8, 8), **numbers, **CONSTANTS)


def far_positions() -> dict[str, np.ndarray]:
    hidden = np.random.default_rng(0).standard_normal((2, 1, 48, 8), np.float32)
    return {"hidden": hidden, "offset": np.array(2000), "time": np.array([[0.5]], np.float32)}


def marks_exactly_the_tables(model: ModelProto) -> None:
    marked = {node.name for node in model.graph.node if any(entry.key == KEEP_FP32 for entry in node.metadata_props)}
    tables = {"length", "steps", "row", "wide", "column", "turn", "angle", "cos", "sin"}
    others = {"x", "shape", "phase", "phases", "wave", "waves", "embedding"}
    assert tables <= marked, f"{sorted(tables - marked)} would be converted to 16 bits"
    assert not others & marked, f"{sorted(others & marked)} would stay in fp32 for no reason"


rope_and_tables = in_turn(rope, rope_tables_fp32, name="rope_and_tables")
tables_case = partial(oa.fusion_case, rope_and_tables, makes="RotaryEmbedding", inputs=far_positions, dtypes=["fp16"])


@tables_case(
    verify=marks_exactly_the_tables,
    near_misses=60,
    faults=[
        faults.only_cos_marked,
        faults.marks_before_fusing,
        faults.marks_every_cos_and_sin,
        faults.walks_through_shape,
    ],
)
def fp32_tables_llama() -> ModelProto:
    return computed_tables("llama")


for layout in ("gpt_oss", "flux", "complex"):
    declare = tables_case(verify=marks_exactly_the_tables, near_misses=10, backends=["onnxruntime"])
    declare(named(f"fp32_tables_{layout}", partial(computed_tables, layout)))


@tables_case(near_misses=0, backends=["torch"], faults=[faults.angles_in_fp16])
def fp32_tables_by_precision_alone() -> ModelProto:
    return computed_tables("llama")
