"""Fails while the kernel has the fault that README.txt describes."""

import opassay as oa
from opassay.repro import load


def test_scaled_sine_tail_fp32_1():
    stored = load(__file__)  # Shapes: [17, 1]
    oa.assert_matches(stored.candidate, stored.reference, *stored.args, regimes=["given"])
