"""RoPE in the layouts of Llama, GPT-OSS, FLUX and GPT-J."""

from functools import partial

import torch
from torch import Tensor

import opassay as oa
from opassay_kernels import rope
from opassay_kernels.rope import op, reference
from opassay_suites.candidates import for_triton
from opassay_suites.faults import rope as faults
from opassay_suites.inputs import FLOATS, frequencies, normal, rotation

case = partial(oa.case, dtypes=FLOATS, gradients=True, domains={1: "fixed", 2: "fixed"})


@case(
    rope,
    inputs={"odd": rotation((2, 3, 13, 42), "half", full=True)},
    full_inputs={"llama3_8b": rotation((1, 32, 2048, 128), "half", full=True, base=500_000.0)},
    faults=[faults.neighbours_paired, faults.flipped_sine, faults.swapped_tables, faults.first_batch_table],
)
def rope_llama(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return reference.rope(x, cos, sin)


@case(
    rope,
    inputs={"odd": rotation((1, 3, 13, 64), "half", full=False)},
    full_inputs={"gpt_oss_20b": rotation((1, 64, 2048, 64), "half", full=False, base=150_000.0)},
    faults=[faults.swapped_split_outputs, faults.half_table_at_offset],
)
def rope_gpt_oss(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return reference.rope(x, cos, sin)


@case(
    partial(rope, layout="interleaved"),
    inputs={"odd": rotation((1, 3, 7, 128), "interleaved", full=True, axes=faults.FLUX_AXES)},
    full_inputs={
        "flux1": rotation((1, 24, 4608, 128), "interleaved", full=True, axes=faults.FLUX_AXES),
        "flux2_klein": rotation((1, 24, 1536, 128), "interleaved", full=True, axes=[32] * 4, base=2000.0),
    },
    keep_dtype=[1, 2],  # As in diffusers, the tables stay in fp32.
    faults=[faults.halves_paired, faults.reordered_axes],
)
def rope_flux(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return reference.rope(x, cos, sin, "interleaved")


@case(
    partial(rope, layout="interleaved", rotary_dim=64),
    inputs={"odd": rotation((1, 3, 7, 107), "interleaved", full=False, axes=[64])},
    full_inputs={"gptj_6b": rotation((1, 16, 2048, 256), "interleaved", full=False, axes=[64])},
    faults=[faults.rotated_pass_through],
)
def rope_gptj(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return reference.rope(x, cos, sin, "interleaved", rotary_dim=64)


@oa.case(
    rope,
    inputs=lambda: (normal(1, 2, 5, 8), normal(5, 8, seed=1), normal(5, 8, seed=2)),
    gradients=True,
    faults=[faults.folded_table],
)
def rope_free_tables(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Trained tables: their halves differ, and they have gradients."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def fp32_tables(x: Tensor, positions: Tensor, rates: Tensor) -> Tensor:
    angles = positions[:, None] * rates
    return rope(x, angles.cos(), angles.sin())


@oa.case(
    fp32_tables,
    dtypes=["fp16", "bf16"],
    inputs=lambda: (normal(1, 2, 32, 64), torch.arange(63, 2048, 64), frequencies(64).float()),
    domains={2: "fixed"},
    keep_dtype=[2],
    faults=[faults.fp16_angles],
)
def rope_far_positions(x: Tensor, positions: Tensor, rates: Tensor) -> Tensor:
    angles = positions[:, None] * rates
    return reference.rope(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))


rope_llama_triton = for_triton(rope_llama, "bf16", op.triton, rotation((1, 3, 13, 42), "half", full=True))
rope_gpt_oss_triton = for_triton(rope_gpt_oss, "fp32", op.triton)
rope_flux_triton = for_triton(rope_flux, "bf16", op.triton, layout="interleaved")
rope_gptj_triton = for_triton(rope_gptj, "fp16", op.triton, layout="interleaved", rotary_dim=64)
