"""The noise models against real arithmetic: loose enough for the worst honest order, and no looser."""

import numpy as np
import pytest
import torch

from opassay.oracle.formats import BF16, FP16, FP32
from opassay.oracle.noise import sum_error


@pytest.mark.parametrize("fmt", [FP32, FP16, BF16], ids=lambda fmt: fmt.name)
def test_unit_and_spacing(fmt):
    x = 2.0 ** torch.linspace(-4, 4, 100_001, dtype=torch.float64)
    error = fmt.round(x) - x
    assert float((error / x).square().mean().sqrt()) == pytest.approx(fmt.unit, rel=0.02)
    assert float((error.abs() / fmt.spacing(x)).max()) == pytest.approx(0.5, rel=0.01)


RANDOM = np.random.default_rng(0)
TERMS = {
    "centred": RANDOM.standard_normal((200, 2000)),
    "positive": RANDOM.random((200, 2000)),
    "sorted": np.sort(RANDOM.standard_normal((200, 2000))),
    "constant": RANDOM.random((200, 1)).repeat(2000, 1),
    "absorbed": np.hstack([np.ones((200, 1)), RANDOM.random((200, 2000)) * 5e-8]),
}


@pytest.mark.parametrize("name", TERMS)
def test_sum_error_predicts_a_serial_sum(name):
    terms = TERMS[name].astype(np.float32)
    error = terms.cumsum(-1)[:, -1] - terms.astype(np.float64).sum(-1)
    sigma = sum_error(torch.from_numpy(terms).double(), [-1], FP32.unit).flatten().numpy()
    assert 0.5 < np.sqrt(np.mean((error / sigma) ** 2)) < 4.1
