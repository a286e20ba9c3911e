"""A kernel under opassay. Run it with `pytest examples` or `opassay run examples`."""

import torch
import torch.nn.functional as F

import opassay as oa


def fused_swiglu(gate, up):
    g = gate.float()
    return (g / (1 + torch.exp(-g)) * up).to(gate.dtype)


@oa.case(fused_swiglu, dtypes=["fp32", "fp16", "bf16"], inputs=lambda: (torch.randn(77, 256), torch.randn(77, 256)))
def swiglu(gate, up):
    return F.silu(gate) * up
