"""Tensors with their strides, as a safetensors file. That format alone would make them dense."""

import json
from collections.abc import Sequence

import torch
from safetensors.torch import load, save
from torch import Tensor


def packed(tensors: Sequence[Tensor]) -> bytes:
    """Each is stored as the bytes from its first element to its last, and `layout` says how to read them."""
    spans, layout = {}, []
    for i, x in enumerate(tensors):
        length = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
        spans[str(i)] = x.detach().resolve_conj().as_strided((length,), (1,)).cpu().clone().view(torch.uint8)
        layout.append({"dtype": str(x.dtype).removeprefix("torch."), "shape": list(x.shape), "strides": x.stride()})
    return save(spans | {"layout": torch.tensor(list(json.dumps(layout).encode()), dtype=torch.uint8)})


def unpacked(content: bytes, device: str) -> list[Tensor]:
    spans = load(content)
    return [
        spans[str(i)].view(getattr(torch, row["dtype"])).to(device).as_strided(row["shape"], row["strides"])
        for i, row in enumerate(json.loads(bytes(spans["layout"].tolist())))
    ]
