import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from opassay.oracle.formats import DLFLOAT16
from opassay_fusions.nnpa.dlfloat16 import LARGEST, NINF, decode, encode
from opassay_fusions.nnpa.sticks import LAYOUTS, bytes_of, rank_of, stick, unstick

CODES = np.arange(2**16, dtype=np.uint16)
# What onnx-mlir's converter gives.
VECTORS = {1: 0x3E00, -2.5: 0xC080, 0.1: 0x3733, 1 + 2**-10: 0x3E01}
VECTORS |= {65504: 0x5E00, 8573157376: 0x7FFE, 2**33: 0x7FFF, 2**-31: 0x0000}


def rounded(x):
    """By the harness, which works on numbers where the simulator works on bits."""
    return DLFLOAT16.round(torch.from_numpy(x)).numpy()


def test_the_known_vectors():
    assert encode(np.float32(list(VECTORS))).tolist() == list(VECTORS.values())


def test_every_code_means_what_the_formula_says_and_encodes_to_itself():
    sign, exponent, fraction = (CODES >> 15).astype(int), (CODES >> 9 & 63).astype(int), CODES & 511
    formula = (-1.0) ** sign * 2.0 ** (exponent - 31) * (1 + fraction / 512) * (CODES & NINF != 0)
    formula[CODES & NINF == NINF] = np.nan
    np.testing.assert_array_equal(decode(CODES), formula)
    np.testing.assert_array_equal(encode(decode(CODES)), CODES)
    np.testing.assert_array_equal(rounded(decode(CODES)), formula)


@pytest.mark.parametrize("sign", [1, -1])
def test_every_tie_goes_away_from_zero_and_anything_less_does_not(sign):
    lower = CODES[1:NINF] | np.uint16(0x8000 * (sign < 0))
    ties = (decode(lower).view(np.uint32) + 2**13).view(np.float32)
    below = np.nextafter(ties, np.float32(0))
    assert (encode(ties) == lower + 1).all() and (encode(below) == lower).all()
    np.testing.assert_array_equal(rounded(np.concatenate([ties, below])), decode(np.concatenate([lower + 1, lower])))


def test_saturation_clamps_all_but_nan():
    x = np.float32([np.inf, -3e38, 2**33, np.nan])
    np.testing.assert_array_equal(decode(encode(x, saturate=True)), [LARGEST, -LARGEST, LARGEST, np.nan])
    assert np.isnan(decode(encode(x))).all() and LARGEST == DLFLOAT16.largest == 8_573_157_376


@st.composite
def tensors(draw):
    layout = draw(st.sampled_from(list(LAYOUTS)))
    sizes = draw(st.permutations([1, 2, 33, 65]) | st.permutations([3, 1, 32, 64]))
    return draw(arrays(np.float32, tuple(sizes[: rank_of(layout)]), elements=st.floats(width=32))), layout


@given(tensors())
def test_unsticking_a_stick_gives_the_rounded_tensor(drawn):
    x, layout = drawn
    z = stick(x, layout, saturate=False)
    assert z.pages.nbytes == bytes_of(x.shape, layout)
    np.testing.assert_array_equal(unstick(z), rounded(x))
    np.testing.assert_array_equal(unstick(stick(x, layout)), rounded(x.clip(-LARGEST, LARGEST)))


@pytest.mark.parametrize(
    ("layout", "shape", "size", "offsets"),
    [
        ("4D", (1, 1, 33, 65), 16_384, {(0, 0, 1, 1): 130, (0, 0, 32, 0): 4096, (0, 0, 0, 64): 8192}),
        ("3D", (2, 1, 65), 16_384, {(1, 0, 0): 4096, (0, 0, 64): 8192}),
        ("3DS", (2, 1, 65), 16_384, {(1, 0, 0): 8192, (0, 0, 64): 4096}),
        ("NHWC", (1, 65, 2, 3), 16_384, {(0, 1, 0, 1): 130, (0, 0, 1, 0): 4096, (0, 64, 0, 0): 8192}),
        (
            "HWCK",
            (65, 2, 2, 3),
            49_152,
            {(1, 1, 0, 0): 130, (0, 0, 0, 1): 4096, (0, 0, 1, 0): 12_288, (64, 0, 0, 0): 24_576},
        ),
    ],
)
def test_where_an_element_lies(layout, shape, size, offsets):
    assert bytes_of(shape, layout) == size
    for index, offset in offsets.items():
        x = np.zeros(shape, np.float32)
        x[index] = 1
        assert (2 * np.flatnonzero(stick(x, layout).pages)).tolist() == [offset]
