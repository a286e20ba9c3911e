"""GLU with SiLU, both Gelus and GPT-OSS's clamps."""

from functools import partial

from torch import Tensor

import opassay as oa
from opassay_kernels import glu
from opassay_kernels.glu import op, reference
from opassay_suites.candidates import for_triton
from opassay_suites.faults import glu as faults
from opassay_suites.faults import memory
from opassay_suites.inputs import FLOATS, activations

case = partial(oa.case, dtypes=FLOATS, gradients=True, inputs={"odd": activations(3, 5, 109)})


@case(
    glu,
    full_inputs={"llama3_8b": activations(1, 512, 14336), "flux2_klein": activations(1, 1024, 9216)},
    faults=[*faults.OF_SILU, *memory.OF_SILU],
)
def swiglu(x: Tensor) -> Tensor:
    return reference.glu(x)


@case(
    partial(glu, activation="gelu", gate="second"),
    full_inputs={"stable_diffusion": activations(2, 1024, 2560)},
    faults=[faults.tanh_for_erf],
)
def geglu(x: Tensor) -> Tensor:
    return reference.glu(x, "gelu", gate="second")


@case(
    partial(glu, activation="gelu_tanh"),
    full_inputs={"gemma_2b": activations(1, 256, 16384)},
    faults=[faults.erf_for_tanh],
)
def geglu_tanh(x: Tensor) -> Tensor:
    return reference.glu(x, "gelu_tanh")


@case(
    partial(glu, activation="gpt_oss"), full_inputs={"gpt_oss_20b": activations(2048, 2880)}, faults=faults.OF_GPT_OSS
)
def glu_gpt_oss(x: Tensor) -> Tensor:
    return reference.glu(x, "gpt_oss")


swiglu_triton = for_triton(swiglu, "bf16", op.triton)
geglu_triton = for_triton(geglu, "fp32", op.triton, activation="gelu", gate="second")
geglu_tanh_triton = for_triton(geglu_tanh, "fp32", op.triton, activation="gelu_tanh")
glu_gpt_oss_triton = for_triton(glu_gpt_oss, "fp16", op.triton, activation="gpt_oss")
