"""Torch programs for `opassay check`: right ones, and ones with a planted fault."""

import ctypes
import time
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

exporting = torch.onnx.is_in_onnx_export


def compiling():
    return torch.compiler.is_compiling() and not exporting()


class Block(nn.Module):
    """It has parameters, a buffer, dropout and an upcast inside. `fault` sees its result and its input."""

    def __init__(self, fault=None):
        super().__init__()
        self.linear, self.dropout, self.fault = nn.Linear(32, 32), nn.Dropout(0.5), fault
        self.register_buffer("gain", torch.rand(32) + 0.5)

    def forward(self, x):
        h = self.dropout(F.silu(self.linear(x))).float()
        y = (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * self.gain
        return self.fault(y, x) if self.fault else y


def block(fault=None):
    return Block(fault), torch.randn(8, 32)


def planted(fault, when):
    return lambda: block(lambda y, x: fault(y, x) if when() else y)


def overwrite(y, x):
    x.mul_(2)
    return y


def left_to_eager(y, x):
    return torch.compiler.disable(torch.tanh)(y)


def only_a_break(y, x):
    torch._dynamo.graph_break()
    return y * 3


scaled_export = planted(lambda y, x: y * 1.001, exporting)
narrowed_export = planted(lambda y, x: y.half().float(), exporting)
half_export = planted(lambda y, x: y.half(), exporting)
longer_export = planted(lambda y, x: (y, y + 1), exporting)
shorter_export = planted(lambda y, x: y[1:], exporting)
hanging_export = planted(lambda y, x: time.sleep(600), exporting)
crashing_export = planted(lambda y, x: ctypes.string_at(0), exporting)
scaled_compile = planted(lambda y, x: y * 1.001, compiling)
half_compile = planted(lambda y, x: y.half(), compiling)
mutating_compile = planted(overwrite, compiling)


def channels_last(fault=lambda y: y):
    """`fault` strikes only the code that is compiled for that layout."""
    conv = nn.Conv2d(3, 4, 3)

    def function(scale, x):
        y = conv(x) * scale
        return fault(y) if compiling() and x.is_contiguous(memory_format=torch.channels_last) else y

    return function, (torch.rand(4, 1, 1), torch.randn(2, 3, 5, 6).to(memory_format=torch.channels_last))


def wrong_in_channels_last():
    return channels_last(lambda y: y * 1.001)


def from_torch_export():
    """As `torch.export.load(file).module()` gives it."""
    module, x = block()
    return torch.export.export(module.eval(), (x,)).module(), x


def partly_compiled():
    return block(left_to_eager)


def not_compiled():
    module, x = block()
    eager = torch.compiler.disable(module.eval().forward)
    return (lambda x: eager(x)), x


def broken_graph():
    return block(only_a_break)


def branching():
    return block(lambda y, x: y if y.sum() > 0 else -y)


def large_scalar():
    """Eager torch divides in fp32, and the exporter rounds the divisor to fp16's infinity."""
    return block(lambda y, x: y * 3e3 / 9e4)


def overflowing():
    return block(lambda y, x: (y * 300).square() / 300)


@dataclass
class Cache:
    keys: list
    length: int


def nested():
    """A plain function with keyword arguments, a weight in its closure, an input that it writes to, and odd outputs."""
    linear = nn.Linear(8, 8)

    def function(add, *, pair, unused, scale):
        y = linear(add) * scale
        pair[1].add_(y)
        return OrderedDict(add=y, same=y, given=pair[0], more=[None, (y.argmax(-1), 3)], cache=Cache([y.exp()], 4))

    x = torch.randn(4, 4, 8)
    return function, {"add": x[0], "pair": (x[1], x[2]), "unused": x[3], "scale": 0.3}


def random_function():
    return (lambda x: F.dropout(x, 0.5)), torch.randn(64)


def stateful():
    total = torch.zeros(64)
    return (lambda x: total.add_(x) * 2), torch.randn(64)


def unseeded():
    weight = torch.from_numpy(np.random.default_rng().standard_normal(8, np.float32))
    return (lambda x: x * weight), torch.randn(8)


def through_python():
    model, (x,) = convolutional()
    model.eval()
    return (lambda x: model(x) / x.abs().max().item()), x


def convolutional():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3)
    model = nn.Sequential(*layers, nn.GroupNorm(4, 16), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 10))
    model(torch.randn(8, 3, 16, 16) + 1)  # For its running statistics.
    return model, (torch.randn(2, 3, 16, 16),)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    padding = torch.arange(12) >= torch.tensor([[12], [9]])
    return nn.TransformerEncoder(layer, 2), {"src": torch.randn(2, 12, 32), "src_key_padding_mask": padding}


def recurrent():
    return nn.LSTM(8, 16, batch_first=True), torch.randn(2, 5, 8)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes)), {"input_ids": torch.randint(100, (2, 12))}
