"""A torch program to check: opassay check examples/program.py:mlp"""

import torch
from torch import nn


def mlp():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64))
    return model.eval(), torch.randn(8, 64)
