"""Transcendental functions on vectors. The coefficients are minimax fits, rounded to fp32."""

import math
from collections.abc import Sequence

from opassay_kernels.simd.values import Floats

LOG2_E = math.log2(math.e)

# 2**f on [-0.5, 0.5], to a relative error of 9e-8.
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151672, 0.00132647366)
# log2 of the normal distribution's tail, which is then right to 6e-8. At the end it is -127, which `_exp2` makes 0.
_TAIL_END = 13.0
_LOG2_TAIL = (
    *(-1.0, -1.15111041, -0.459150076, -0.0527050123, 0.00739953946, -0.000410220091),
    *(-7.12909678e-05, 1.61685293e-05, -1.21028927e-06, 3.20882947e-08),
)
# Adding this rounds to a whole number, and leaves that number's fp32 exponent field in the lowest bits.
_ROUNDER = 1.5 * 2.0**23 + 127


def _polynomial(x: Floats, coefficients: Sequence[float]) -> Floats:
    """By Estrin's scheme, for an even number of coefficients. Horner's chain of dependent steps is a fifth slower."""
    terms = [x.fma(high, low) for low, high in zip(coefficients[0::2], coefficients[1::2], strict=True)]
    while len(terms) > 1:
        x = x * x
        paired = [high.fma(x, low) for low, high in zip(terms[0::2], terms[1::2], strict=False)]
        terms = paired + terms[2 * len(paired) :]
    return terms[0]


def _exp2(x: Floats) -> Floats:
    whole = x + _ROUNDER
    return _polynomial(x - (whole - _ROUNDER), _EXP2) * whole.shift_bits(23)


def exp2(x: Floats) -> Floats:
    """0 below -126.5, and infinite from 127.5."""
    return _exp2(x.at_least(-127.0).at_most(128.0))


def _tail(distance: Floats) -> Floats:
    return _exp2(_polynomial(distance, _LOG2_TAIL))


def normal_cdf(x: Floats) -> Floats:
    """(1 + erf(x / sqrt 2)) / 2, without that form's cancellation below zero."""
    tail = _tail(abs(x).at_most(_TAIL_END))
    return x.where("<", 0.0, tail, 1.0 - tail)


def gelu(x: Floats) -> Floats:
    """x * normal_cdf(x), in fewer instructions."""
    distance = abs(x).at_most(_TAIL_END)
    return (-distance).fma(_tail(distance), x.at_least(0.0))
