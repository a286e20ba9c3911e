"""Transcendental functions on vectors. The coefficients are minimax fits, rounded to fp32."""

import math
from collections.abc import Sequence

from opassay_kernels.simd.values import Floats

LOG2_E = math.log2(math.e)

# 2**f on [-0.5, 0.5], to a relative error of 9e-8.
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151672, 0.00132647366)
# log2 of the normal distribution's tail on [0, 13.2], where it underflows. The tail is right to 3e-8.
_TAIL_END = 13.2
_LOG2_TAIL = (
    *(-1.0, -1.15110683, -0.459189117, -0.0525642782, 0.00716938311, -0.000215382985),
    *(-0.000161106887, 3.87548716e-05, -4.19769776e-06, 2.25474864e-07, -4.81448525e-09),
)
# Adding this rounds to a whole number, and leaves that number's fp32 exponent field in the lowest bits.
_ROUNDER = 1.5 * 2.0**23 + 127


def _polynomial(x: Floats, coefficients: Sequence[float]) -> Floats:
    """In even and odd terms, which halves the chain of dependent instructions."""
    square = x * x

    def horner(terms: Sequence[float]) -> Floats:
        total = square.fma(terms[-1], terms[-2])
        for term in reversed(terms[:-2]):
            total = total.fma(square, term)
        return total

    return horner(coefficients[1::2]).fma(x, horner(coefficients[0::2]))


def exp2(x: Floats) -> Floats:
    """0 below -126.5, and infinite from 127.5."""
    x = x.at_least(-127.0).at_most(128.0)
    whole = x + _ROUNDER
    return _polynomial(x - (whole - _ROUNDER), _EXP2) * whole.shift_bits(23)


def normal_cdf(x: Floats) -> Floats:
    """(1 + erf(x / sqrt 2)) / 2, without that form's cancellation below zero."""
    tail = exp2(_polynomial(abs(x).at_most(_TAIL_END), _LOG2_TAIL))
    return x.where("<", 0.0, tail, 1.0 - tail)
