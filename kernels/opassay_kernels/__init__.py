"""RoPE, GLU and the fp8 scaled matmul, as torch custom operators for CPUs and GPUs."""

from opassay_kernels.glu.op import glu
from opassay_kernels.rope.op import rope
from opassay_kernels.scaled_mm.op import scaled_mm

__all__ = ["glu", "rope", "scaled_mm"]
