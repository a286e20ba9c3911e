"""DLFloat16, bit for bit: a sign, six bits of exponent with a bias of 31, and nine of fraction."""

import numpy as np

NINF = 0x7FFF
"""With either sign, the one code for NaN, infinity and overflow."""
_SIGN = 0x8000
# fp32 has 14 more bits of fraction, and a bias that is 96 higher.
_DROPPED, _REBIAS = 14, (127 - 31) << 9


def encode(x: np.ndarray, saturate: bool = False) -> np.ndarray:
    """To nearest, ties away from zero. With `saturate`, what is too large gives the largest number, infinity too."""
    with np.errstate(over="ignore"):
        x = np.asarray(x, np.float32)
    bits = (np.asarray(np.clip(x, -LARGEST, LARGEST)) if saturate else x).view(np.uint32)
    # A carry out of the fraction raises the exponent, as it should.
    rounded = ((bits & 0x7FFF_FFFF) + (1 << _DROPPED - 1)) >> _DROPPED
    codes = np.clip(rounded.astype(np.int32) - _REBIAS, 0, NINF)
    return codes.astype(np.uint16) | (bits >> 16).astype(np.uint16) & _SIGN


def decode(codes: np.ndarray) -> np.ndarray:
    return _VALUES[codes]


def _values() -> np.ndarray:
    sizes = ((np.arange(_SIGN, dtype=np.uint32) + _REBIAS) << _DROPPED).view(np.float32)
    sizes[0], sizes[NINF] = 0.0, np.nan
    return np.concatenate([sizes, -sizes])


_VALUES = _values()
LARGEST = _VALUES[NINF - 1]
