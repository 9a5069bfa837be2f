"""The model's constants. Times are in cycles, unless they say otherwise."""

from dataclasses import dataclass, replace

from matmul_book.errors import CannotEstimate


@dataclass(frozen=True)
class Rates:
    name: str = "H200"
    multiprocessors: int = 132
    dram: float = 4400
    ghz: float = 1.98
    tensor_ghz: float = 1.85
    power: float = 0.13
    l2_power: float = 0.03
    l2_latency: float = 288
    dram_latency: float = 665
    l2: float = 5400
    l2_capacity: float = 32e6
    drift: float = 16
    sharpness: float = 4
    port: float = 75
    launch: float = 1.8
    block_start: float = 500
    block_registers: float = 1300
    block_rate: float = 150
    tma_issue: float = 60
    tma_latency: float = 300
    tma_line: float = 1
    tma_store: float = 32
    tma_store_latency: float = 150
    tma_cold: float = 0.5
    remote: float = 200
    signal: float = 30
    wake: float = 60
    meet: float = 30
    fence: float = 30
    wgmma_latency: float = 80
    wgmma_gap: float = 8
    wgmma_queue: float = 1000
    wgmma_issue: float = 8
    mma_rate: float = 2700
    own: float = 2
    own_special: float = 6
    own_shared: float = 8
    own_mma: float = 1
    issue: float = 1.1
    address: float = 8
    shared_address: float = 1
    store_line: float = 2.5
    partial_sector: float = 100
    atomic: float = 1
    load_wait: float = 1.2


CARDS = {"H200": Rates()}
CARDS["H100"] = replace(CARDS["H200"], name="H100", dram=3100)


def rates_of(card: str) -> Rates:
    if not isinstance(card, str) or card not in CARDS:
        raise CannotEstimate(
            f"there is no estimate for {card!r}: only the H100 and the H200, in their SXM form, "
            'have been measured. Pass card="H100" or card="H200"'
        )
    return CARDS[card]
