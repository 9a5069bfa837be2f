"""Swizzles: how TMA and wgmma shuffle 16-byte chunks to spread a column over the banks."""

from collections.abc import Iterable
from typing import Any

CHUNK = 16
SWIZZLES = (128, 64, 32, 0)  # bytes in a line; 0 is no swizzle
BANKS = 32
BANK_BYTES = 4


def swizzled(address: Any, swizzle: int) -> Any:
    """Where the byte meant for `address` really goes: bits 7 and up are XORed into 4 and up."""
    if not swizzle:
        return address
    return address ^ ((address >> 7) & (swizzle // CHUNK - 1)) << 4


def alignment(swizzle: int) -> int:
    """A tile starts where the pattern does, every 8 lines. Unswizzled, TMA asks for 128 bytes."""
    return 8 * swizzle or 128


def describe(swizzle: int) -> str:
    return f"the {swizzle}-byte swizzle" if swizzle else "no swizzle"


def bank(address: Any) -> Any:
    return address // BANK_BYTES % BANKS


def turns(addresses: Iterable[int]) -> int:
    """How many turns shared memory needs to serve `addresses`. A bank serves one word a turn."""
    words_in_bank = [0] * BANKS
    for word in {address // BANK_BYTES for address in addresses}:
        words_in_bank[word % BANKS] += 1
    return max(words_in_bank)
