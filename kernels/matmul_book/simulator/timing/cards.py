"""The model's constants. Times are in cycles, unless they say otherwise."""

from dataclasses import dataclass, replace

from matmul_book.errors import CannotEstimate


@dataclass(frozen=True)
class Rates:
    name: str = "H200"
    multiprocessors: int = 132
    dram: float = 4400
    dram_write: float = 1.0
    ghz: float = 1.98
    tensor_ghz: float = 1.81
    throttle: float = 0.0889
    load_power: float = 0.0735
    l2_latency: float = 288
    load_cold: float = 600
    l2_reads: float = 4670
    l2_writes: float = 2520
    l2_capacity: float = 31.8e6
    waves_to_drift: float = 16
    merging: float = 0.581
    merging_distance: float = 26.6
    sharpness: float = 3.02
    load_port: float = 64
    store_port: float = 32
    store_line: float = 3.11
    partial_sector: float = 0.646
    store_drain: float = 300
    launch: float = 0.8
    block_start: float = 345
    tma_start: float = 1080
    block_rate: float = 157
    tma_issue: float = 112
    tma_latency: float = 400
    tma_store: float = 32
    tma_store_latency: float = 50
    tma_cold: float = 386
    narrow_line: float = 22.3
    zeros: float = 1470
    turn: float = 8
    stride: float = 100
    index: float = 10
    l1_line: float = 0.7
    copies_early: float = 0.2
    narrow_port: float = 1.28
    remote: float = 200
    signal: float = 35.4
    wake: float = 36
    meet: float = 13
    fence: float = 30
    wgmma_latency: float = 56
    wgmma_queue: float = 808
    wgmma_issue: float = 8
    mma_rate: float = 2700
    own: float = 2.32
    own_special: float = 9.43
    own_shared: float = 8
    own_mma: float = 1
    issue: float = 2.07
    address: float = 3
    atomic: float = 3.5


CARDS = {"H200": Rates()}
CARDS["H100"] = replace(CARDS["H200"], name="H100", dram=3100)


def rates_of(card: str) -> Rates:
    if not isinstance(card, str) or card not in CARDS:
        raise CannotEstimate(
            f"there is no estimate for {card!r}: only the H100 and the H200, in their SXM form, "
            'have been measured. Pass card="H100" or card="H200"'
        )
    return CARDS[card]
