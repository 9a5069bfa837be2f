"""Rasterization: the order in which blocks take the tiles of C."""

from matmul_book.layouts.arithmetic import magic_numbers, whole_number
from matmul_book.ptx.arithmetic import multiply_shift, select
from matmul_book.ptx.part import Part, part


class Divisor(Part):
    """A divisor that the host has prepared for `fast_divmod`."""

    def __init__(self, value: int) -> None:
        self.value = whole_number("the divisor", value)
        self.multiplier, self.shift = magic_numbers(self.value)


@part
def fast_divmod(n: int, divisor: Divisor) -> tuple[int, int]:
    """`divmod(n, divisor.value)` by a multiply and a shift. Exact for 0 <= n < 2**31."""
    quotient = multiply_shift(n, divisor.multiplier, divisor.shift)
    return quotient, n - quotient * divisor.value


class Raster(Part):
    """Grouped order over `rows` × `cols` tiles. Make it on the host and pass it to a kernel.

    The rows of tiles are taken `group` at a time, and each group is walked column by column.
    """

    def __init__(self, rows: int, cols: int, group: int) -> None:
        height = min(whole_number("group", group), whole_number("rows", rows))
        self.whole_groups, leftover = divmod(rows, height)
        self.tiles_in_group = Divisor(height * whole_number("cols", cols))
        self.height = Divisor(height)
        self.last_height = Divisor(leftover or height)

    def tile(self, block: int) -> tuple[int, int]:
        """The (row, column), counted in tiles, that block number `block` computes."""
        group, inside = fast_divmod(block, self.tiles_in_group)
        col, row = fast_divmod(inside, self.height)
        last_col, last_row = fast_divmod(inside, self.last_height)
        short = group == self.whole_groups  # the rows left over make a shorter last group
        row, col = select(short, last_row, row), select(short, last_col, col)
        return group * self.height.value + row, col
