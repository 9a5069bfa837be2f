"""Parameters and tensor maps that the hardware cannot take are refused, with rule and numbers."""

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.parts import TensorMap


@pytest.mark.parametrize(
    ("version", "parameters", "words"),
    [
        ("v0", {"tile": 33}, "at most 1024 threads.*1089"),
        ("v1", {"tile_m": 96}, "64 rows at a time.*96"),
        ("v1", {"tile_n": 100}, "multiple of 8 from 8 to 256, not 100"),
        ("v1", {"tile_k": 24}, "16 along K.*24"),
        ("v1", {"tile_k": 512}, "at most 256 elements.*128×256×512"),
        ("v2", {"tile_m": 256}, "256 registers a thread.*232"),
        ("v2", {"tile_m": 192, "tile_n": 240, "stages": 2}, "128 in a block of 512 threads"),
        ("v2", {"stages": 5}, "232,448 bytes.*245,840.*5 stages of 49,152"),
        ("v2", {"stages": 0}, "stages must be at least 1"),
        ("v3", {"group": -1}, "group must be at least 1"),
        ("v4", {"tile_n": 24}, "16 columns.*24"),
        ("v4", {"tile_n": 128, "stages": 7}, "32,768 for slices of C"),
    ],
)
def test_impossible_choices(version, parameters, words):
    with pytest.raises(ValueError, match=words):
        mb.configure(version, **parameters)


def test_wrong_kinds_of_parameter():
    with pytest.raises(TypeError, match="v1 has no parameter 'stages'; it has tile_m"):
        mb.configure("v1", stages=2)
    with pytest.raises(TypeError, match=r"stages must be an integer, not 2\.5"):
        mb.configure("v2", stages=2.5)


MATRIX = np.zeros((512, 72), np.float16)


@pytest.mark.parametrize(
    ("matrix", "tile", "swizzle", "words"),
    [
        (MATRIX[:, 1:], (64, 64), None, "starts 2 bytes past a multiple of 16"),
        (MATRIX[:, :65].copy(), (64, 64), None, "130 bytes apart"),
        (MATRIX[:, ::2], (64, 32), None, "neither its rows nor its columns"),
        (MATRIX[:0], (64, 64), None, "empty"),
        (MATRIX, (264, 64), None, "at most 256 elements a side.*264"),
        (MATRIX, (64, 4), None, "multiple of 16 bytes.*8 bytes"),
        (MATRIX, (64, 32), 128, "multiple of 128 bytes.*64 bytes"),
        (MATRIX, (64, 64), 48, "swizzle must be"),
    ],
)
def test_illegal_tensor_maps(matrix, tile, swizzle, words):
    with pytest.raises(ValueError, match=words):
        TensorMap(matrix, tile, swizzle)
