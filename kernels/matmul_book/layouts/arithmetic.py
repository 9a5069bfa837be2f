"""Division, as kernels need it: rounded up, or without a divide instruction."""

import numbers
from typing import Any

MAX_INDEX = 2**31 - 1


def ceil_div(size: int, tile: int) -> int:
    """How many tiles cover `size` elements."""
    return (size - 1) // tile + 1  # size + tile - 1 could overflow 32 bits


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def magic_numbers(divisor: int) -> tuple[int, int]:
    """`(multiplier, shift)` with `n // divisor == n * multiplier >> shift` for n < 2**31.

    The multiplier is 2**shift / divisor, rounded up, and fits in 32 bits. Rounding adds
    less than 1, so the quotient gains less than n / 2**shift, which is below
    1 / divisor: never enough to reach the next whole number.
    """
    if not 1 <= divisor <= MAX_INDEX:
        raise ValueError(f"the divisor must be from 1 to {MAX_INDEX}, not {divisor}")
    shift = 31 + (divisor - 1).bit_length()
    return ceil_div(1 << shift, divisor), shift


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, or an error that says what `name` should have been."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)
