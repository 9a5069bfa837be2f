"""A trace in a few lines: what its accesses cost, how full it keeps a card, and its roofline."""

from dataclasses import dataclass
from typing import NamedTuple

from matmul_book.layouts.cards import Card, Occupancy
from matmul_book.layouts.hardware import SECTOR_BYTES
from matmul_book.simulator.requests import Cost
from matmul_book.simulator.source import Line

_CODE_WIDTH = 56


class Traffic(NamedTuple):
    """Bytes read and written together. No cache is modelled, so two of these are bounds.

    `dram` counts each byte read once and each byte written once, as with a perfect cache. `l2`
    counts every sector of every request and every TMA box, as with no L1.
    """

    dram: int
    l2: int
    shared: int


@dataclass(frozen=True, repr=False)
class Report:
    """What `Trace.report` returns. It holds counts and bounds, and predicts no time.

    Attributes:
        sectors: As from `Trace.sectors`.
        turns: The same for shared memory, by line.
        traffic: Bytes at each level.
        occupancy: The `blocks` and `warps` on one multiprocessor, and the resources that are its
            `limits`.
    """

    card: Card
    sectors: dict[tuple[Line, str], Cost]
    turns: dict[Line, Cost]
    traffic: Traffic
    occupancy: Occupancy
    ordinary_operations: int
    tensor_operations: int
    tensor_bits: int  # of the narrowest numbers that the tensor cores were given

    @property
    def operations(self) -> int:
        return self.ordinary_operations + self.tensor_operations

    def bound(self, nbytes: int) -> tuple[float, str]:
        """The most TFLOP/s if DRAM moves these bytes, and the roof that says so."""
        peak = self.card.tensor_cores * 16 / self.tensor_bits
        loads = {
            "memory": nbytes / self.card.tb_per_s,
            "the float32 units": self.ordinary_operations / self.card.float32,
            "the tensor cores": self.tensor_operations / peak,
        }
        roof = max(loads, key=loads.__getitem__)
        return self.operations / loads[roof], roof

    def __repr__(self) -> str:
        sections = self._requests(), self._bytes(), self._occupancy(), self._roofline()
        return "\n".join(row for section in sections for row in section)

    def _requests(self) -> list[str]:
        by_array = [(f"{what}: {line.text}", x) for (line, what), x in self.sectors.items()]
        by_line = [(line.text, x) for line, x in self.turns.items()]
        return [
            *_table(f"Global memory: {SECTOR_BYTES}-byte sectors for each request", by_array),
            *_table("Shared memory: turns for each request", by_line),
        ]

    def _bytes(self) -> list[str]:
        dram, l2, shared = self.traffic
        return ["Bytes", f"  DRAM at least {dram:,}; L2 at most {l2:,}; shared memory {shared:,}"]

    def _occupancy(self) -> list[str]:
        fit = self.occupancy
        most, note = (
            ("", "") if "registers" in fit.room else ("at most ", "; registers not counted")
        )
        blocks = f"{fit.blocks} block{'' if fit.blocks == 1 else 's'}"
        return [
            f"Occupancy of a multiprocessor, by the {self.card.name}'s data sheet",
            f"  {most}{fit.warps} of {fit.most_warps} warps in {blocks}, "
            f"limited by {' and '.join(fit.limits)}{note}",
        ]

    def _roofline(self) -> list[str]:
        if not (self.operations and self.traffic.dram):
            return ["Roofline", "  no bound: it needs arithmetic on floats, and global memory"]
        rows = [f"Roofline, for {self.operations:,} operations"]
        for cache, nbytes in ("no cache", self.traffic.l2), ("a perfect cache", self.traffic.dram):
            speed, roof = self.bound(nbytes)
            rows.append(
                f"  with {cache}: {self.operations / nbytes:.3g} a byte, so at most "
                f"{float(f'{speed:.3g}'):g} TFLOP/s, set by {roof}"
            )
        return rows


def _table(title: str, costs: list[tuple[str, Cost]]) -> list[str]:
    rows = [title] if costs else []
    for code, (requests, taken, fewest) in costs:
        short = code if len(code) <= _CODE_WIDTH else code[: _CODE_WIDTH - 1] + "…"
        waste = f"({fewest / requests:.3g} would do)" if taken > fewest else ""
        rows.append(f"  {taken / requests:4.3g} {waste:14} {short}")
    return rows
