"""Matrix descriptors: the 64-bit numbers that tell wgmma where an operand is."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmul_book.layouts.swizzle import CHUNK, swizzled
from matmul_book.layouts.tiles import TileLayout

_FIELD = 0x3FFF  # addresses and strides are 14 bits wide, in units of 16 bytes
_SWIZZLE_OF_CODE = (0, 128, 64, 32)  # the reverse of a tensor map's codes


@dataclass(frozen=True)
class Descriptor:
    """The fields of a descriptor, all in bytes."""

    address: int
    leading: int
    stride: int
    swizzle: int

    @classmethod
    def of(cls, layout: TileLayout, k_major: bool) -> "Descriptor":
        """For a tile at address 0. It is K-major when its lines run along K."""
        eight_lines = 8 * layout.line_bytes
        if layout.swizzle or k_major:
            return cls(0, layout.panel_bytes, eight_lines, layout.swizzle)
        return cls(0, eight_lines, layout.panel_bytes, 0)  # here the two fields trade places

    @classmethod
    def decode(cls, bits: int) -> "Descriptor":
        address, leading, stride = ((bits >> at & _FIELD) * CHUNK for at in (0, 16, 32))
        return cls(address, leading, stride, _SWIZZLE_OF_CODE[bits >> 62 & 3])

    def encode(self) -> int:
        return (
            address_field(self.address)
            | address_field(self.leading) << 16
            | address_field(self.stride) << 32
            | _SWIZZLE_OF_CODE.index(self.swizzle) << 62
        )


def address_field(address: int) -> int:
    return (address >> 4) & _FIELD


@lru_cache(maxsize=512)
def operand_addresses(
    bits: int, size: int, depth: int, itemsize: int, k_major: bool
) -> NDArray[Any]:
    """The address of each element that wgmma reads through a descriptor, as (M or N, K)."""
    fields = Descriptor.decode(bits)
    next_panel, next_eight = fields.leading, fields.stride
    if not (fields.swizzle or k_major):
        next_panel, next_eight = next_eight, next_panel
    line_bytes = fields.swizzle or CHUNK
    mn, k = np.indices((size, depth))
    along, across = (k, mn) if k_major else (mn, k)
    panel, inside = divmod(along * itemsize, line_bytes)
    offset = panel * next_panel + across // 8 * next_eight + across % 8 * line_bytes + inside
    addresses: NDArray[Any] = swizzled(fields.address + offset, fields.swizzle)
    addresses.flags.writeable = False  # the cache hands the same array to every caller
    return addresses
