"""Floating-point formats, and how much rounding to each of them errs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """A format whose rounding is noise. Rounding to fp8 or an integer is part of the function instead."""

    name: str
    dtype: torch.dtype
    bits: int
    """Of the significand, the hidden one included."""
    largest: float
    finest: float
    """The least step that every honest implementation resolves. Only fp16 is relied on for subnormals."""

    @property
    def unit(self) -> float:
        """The RMS relative error of one rounding: ulp/sqrt(12), averaged over log-uniform values."""
        return 0.425 * 2.0**-self.bits

    @property
    def accumulator(self) -> "Format":
        """The format that an honest implementation sums and evaluates functions in."""
        return self if self.bits > FP32.bits else FP32

    def round(self, x: Tensor) -> Tensor:
        return x if self is FP64 else x.to(self.dtype).to(x.dtype)

    def spacing(self, x: Tensor) -> Tensor:
        """The ulp at each element of a float64 tensor."""
        power = (x.contiguous().view(torch.int64) & (0x7FF << 52)).view(torch.float64)
        return (power * 2.0 ** (1 - self.bits)).clamp_(min=self.finest)


class DeviceFormat(Format):
    """One that torch lacks, and that a device converts to. It rides in `dtype`.

    Ties round away from zero. There are no subnormals and no infinity: underflow gives zero, and overflow NaN.
    """

    def round(self, x: Tensor) -> Tensor:
        fraction, exponent = torch.frexp(x.double())
        steps = (fraction.abs() * 2.0**self.bits + 0.5).floor().copysign(fraction)
        rounded = torch.ldexp(steps, (exponent - self.bits).double())
        return self.saturate(rounded).masked_fill(self.overflows(x), math.nan).to(x.dtype)

    def overflows(self, x: Tensor) -> Tensor:
        half_step = 2.0 ** (math.frexp(self.largest)[1] - self.bits - 1)
        return x.abs() >= self.largest + half_step

    def saturate(self, x: Tensor) -> Tensor:
        """Brings a value into range without rounding it, as the conversion does with what it is given."""
        return (x * (x.abs() > self.finest)).clamp(-self.largest, self.largest)


# The truth is no better than a float64 candidate, and noise below its last bit is lost: give up two bits.
FP64 = Format("fp64", torch.float64, 51, math.inf, 2.0**-500)
FP32 = Format("fp32", torch.float32, 24, torch.finfo(torch.float32).max, 2.0**-126)
FP16 = Format("fp16", torch.float16, 11, 65504.0, 2.0**-24)
BF16 = Format("bf16", torch.bfloat16, 8, torch.finfo(torch.bfloat16).max, 2.0**-126)
# Six bits of exponent and nine of fraction. The lowest code is zero, and the highest stands for NaN.
DLFLOAT16 = DeviceFormat("dlfloat16", torch.float32, 10, 2.0**32 * (2 - 2.0**-8), 2.0**-31)

_IEEE = (FP64, FP32, FP16, BF16)
BY_NAME = {fmt.name: fmt for fmt in (*_IEEE, DLFLOAT16)}
# Only the precision check treats these as formats.
FP8 = {
    "e4m3": Format("e4m3", torch.float8_e4m3fn, 4, 448.0, 2.0**-9),
    "e5m2": Format("e5m2", torch.float8_e5m2, 3, 57344.0, 2.0**-16),
}
_BY_DTYPE = {fmt.dtype: fmt for fmt in _IEEE} | {torch.complex64: FP32, torch.complex128: FP64}


def format_of(dtype: torch.dtype) -> Format | None:
    return _BY_DTYPE.get(dtype)


def coarsest(*formats: Format | None) -> Format | None:
    return min(filter(None, formats), key=lambda fmt: fmt.bits, default=None)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point:
        return torch.float64
    return torch.complex128 if dtype.is_complex else dtype


def widen(x: Tensor) -> Tensor:
    """Floats in float64; integers as they are."""
    return x.to(wide_dtype(x.dtype))


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
