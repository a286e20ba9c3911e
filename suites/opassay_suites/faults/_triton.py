"""The kernel behind the memory faults. It stands apart, since Triton may not be installed."""

import triton
import triton.language as tl


@triton.jit
def swiglu(
    x: tl.tensor, y: tl.tensor, count: tl.tensor, width: tl.tensor, MASK_STORE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates = x + i + i // width * width
    gate, up = tl.load(gates, i < count, 0.0).to(tl.float32), tl.load(gates + width, i < count, 0.0).to(tl.float32)
    tl.store(y + i, gate * tl.sigmoid(gate) * up, i < count if MASK_STORE else None)
