import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import opassay as oa


@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=3, min_side=0), st.sampled_from([np.float16, np.float32]))
def test_agrees_with_numpy(data, shape, dtype):
    a, b = (data.draw(arrays.arrays(dtype, shape)) for _ in range(2))
    stats = oa.error_stats(a.T, b.T)
    both = np.isfinite(a) & np.isfinite(b)
    error = np.abs(a[both].astype(np.float64) - b[both].astype(np.float64))
    assert stats.max_abs == pytest.approx(error.max(initial=0), rel=1e-6, abs=0)
    assert stats.rms == pytest.approx(math.sqrt((error**2).sum() / max(error.size, 1)), rel=1e-5, abs=0)
    assert stats.nonfinite == (~both & (a != b) & ~(np.isnan(a) & np.isnan(b))).sum()


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2]])
def test_one_outlier_and_one_nan_among_many_blocks(layout):
    expected, actual = (layout(torch.ones(1200, 1200)) for _ in range(2))
    actual[1100, 7], actual[3, 3] = 1.5, math.nan
    stats = oa.error_stats(actual, expected)
    assert (stats.max_abs, stats.worst, stats.nonfinite, stats.count) == (0.5, (1100, 7), 1, actual.numel())
    assert stats.rms == pytest.approx(0.5 / math.sqrt(actual.numel() - 1))


def test_mixed_types():
    assert oa.error_stats(torch.tensor([2**60 + 1]), torch.tensor([2**60])).max_abs == 1
    assert oa.error_stats(np.array([1.5], ml_dtypes.bfloat16), torch.ones(1, dtype=torch.float64)).max_abs == 0.5
    assert oa.error_stats(torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2)).worst is None


def test_shapes_do_not_broadcast():
    with pytest.raises(oa.UsageError, match="one shape"):
        oa.error_stats(torch.ones(3), torch.ones(1))
