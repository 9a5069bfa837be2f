"""Where there is no `numba.cuda.random`: the same numbers, under the same names.

The generator is Blackman and Vigna's xoroshiro128+ of 2016, seeded by SplitMix64. Each state starts
2**64 draws after the one before it.
"""

import math
import operator
from functools import cache, reduce
from itertools import accumulate, islice, repeat
from typing import Any

import numpy as np

from matmul_book.simulator.stand_in.arrays import device_array
from matmul_book.simulator.stand_in.dispatcher import jit

xoroshiro128p_dtype = np.dtype([("s0", np.uint64), ("s1", np.uint64)], align=True)

_WORD = 2**64 - 1
_JUMP = 0xD86B048B86AA9922_BEAC0467EBA5FACB  # which of 128 successive states to combine
_TURN = 2 * math.pi


def _step(state: int, _: object = None) -> int:
    """On the host, a state is one number of 128 bits, with s0 as its low half."""
    low, mixed = state & _WORD, (state ^ state >> 64) & _WORD
    low = (low << 55 | low >> 9) ^ mixed ^ mixed << 14
    return low & _WORD | ((mixed << 36 | mixed >> 28) & _WORD) << 64


def _combined(states: Any, bits: int) -> int:
    return reduce(operator.xor, (x for i, x in enumerate(states) if bits >> i & 1), 0)


@cache
def _jumped_bits() -> list[int]:
    """A jump is linear, so it is enough to know where it takes each bit of a state."""
    return [_combined(accumulate(range(127), _step, initial=1 << i), _JUMP) for i in range(128)]


def init_xoroshiro128p_states(
    states: Any, seed: int, subsequence_start: int = 0, stream: Any = 0
) -> None:
    mixed = (int(seed) + 0x9E3779B97F4A7C15) & _WORD
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        mixed = (mixed ^ mixed >> shift) * factor & _WORD
    starts = accumulate(
        repeat(0), lambda state, _: _combined(_jumped_bits(), state), initial=mixed << 64 | mixed
    )
    wanted = islice(starts, subsequence_start, subsequence_start + len(states))
    states.copy_to_device(np.array([(x & _WORD, x >> 64) for x in wanted], states.dtype), stream)


def create_xoroshiro128p_states(
    n: int, seed: int, subsequence_start: int = 0, stream: Any = 0
) -> Any:
    states = device_array(n, xoroshiro128p_dtype, stream=stream)
    init_xoroshiro128p_states(states, seed, subsequence_start, stream)
    return states


@jit(device=True)
def xoroshiro128p_next(states: Any, index: int) -> Any:
    state = states[np.int64(index)]
    low, high = np.uint64(state["s0"]), np.uint64(state["s1"])
    mixed = low ^ high
    state["s0"] = (low << 55 | low >> 9) ^ mixed ^ mixed << 14
    state["s1"] = mixed << 36 | mixed >> 28
    return low + high


@jit(device=True)
def xoroshiro128p_uniform_float64(states: Any, index: int) -> Any:
    return np.float64(xoroshiro128p_next(states, index) >> 11) / 2.0**53


@jit(device=True)
def xoroshiro128p_uniform_float32(states: Any, index: int) -> Any:
    return np.float32(xoroshiro128p_uniform_float64(states, index))


def _normal(kind: Any) -> Any:
    """By the Box-Muller transform. As in Numba, both kinds start from two float32s."""

    def normal(states: Any, index: int) -> Any:
        radius = math.sqrt(kind(-2) * math.log(xoroshiro128p_uniform_float32(states, index)))
        return radius * math.cos(kind(_TURN) * xoroshiro128p_uniform_float32(states, index))

    return jit(normal, device=True)


xoroshiro128p_normal_float32, xoroshiro128p_normal_float64 = map(_normal, (np.float32, np.float64))
