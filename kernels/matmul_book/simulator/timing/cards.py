"""The estimate's constants. Times are in cycles, and rates in bytes a cycle, unless they say."""

from dataclasses import dataclass, replace

from matmul_book.errors import CannotEstimate


@dataclass(frozen=True)
class Measured:
    """Each is read off the study that is named beside it."""

    dram: float = 4400  # GB/s. tma_rates
    ghz: float = 1.98  # wgmma's power brings the clock down from this. instruction_rates
    tensor_ghz: float = 1.81  # to this, or less. loaded_clocks
    launch: float = 0.8  # µs, in a CUDA graph. empty_launches
    block_start: float = 345  # from a block's end to the next one's first step. empty_launches
    block_rate: float = 157  # between the starts of blocks on one multiprocessor. empty_launches
    l2_latency: float = 288  # latencies
    l2_reads: float = 4670  # for the whole card. tma_rates
    l2_writes: float = 2520  # tma_store_rates
    store_port: float = 32  # out of one multiprocessor. tma_store_rates
    tma_store_latency: float = 43  # tma_store_rates
    wgmma_latency: float = 64  # of starting a product and waiting for it. wgmma_rates
    signal: float = 28  # to arrive on a barrier, or to wake from a wait. barrier_latency
    meet: float = 13  # for `syncthreads`, and two more for each warp. instruction_rates
    issue: float = 1.2  # of a scheduler, for an instruction. instruction_rates
    function: float = 58.5  # for a division, whose branch lets nothing overlap. instruction_rates
    atomic: float = 3.5  # between atomics on one cache line. atomic_rates


@dataclass(frozen=True)
class Fitted:
    """`python -m matmul_book accuracy --fit` prints these, from `fitted_launches` and `groups`."""

    # The whole card
    throttle: float = 0.105  # the share of the clock that is lost at full power
    sharpness: float = 2.06  # of the bend where DRAM takes over as the limit
    l2_sharpness: float = 4.06  # and of that where L2 does
    straggling: float = 0.0808  # the share more that a full last wave takes, for its slowest block
    # L2
    l2_capacity: float = 4.06e7  # a panel is as likely gone as not, after so many other bytes
    l2_edge: float = 1.18  # the odds that it is gone grow as this power of those bytes
    waves_to_drift: float = 39.4  # until blocks are as far apart in time as in their numbers
    waves_in_step: float = 23  # until half the blocks no longer wait for a panel together
    # L2 serves as one a share `merging / (1 + d / merging_distance)` of the loads of blocks d apart
    merging: float = 0.92
    merging_distance: float = 3.92
    straddle_merging: float = 0.508  # the share of that which is left if lines straddle cache lines
    write_share: float = 0.541  # of a store's time in L2, during which loads wait too
    # TMA
    first_start: float = 1830  # for a launch to fetch its tensor maps, and open DRAM's first pages
    tma_issue: float = 59.2  # for a thread to start a box
    tma_latency: float = 24  # after its last line has left L2
    tma_cold: float = 818  # more, if it comes from DRAM
    cold_spread: float = 0.207  # how much that differs from one box to the next, as a share of it
    cold_or_not: float = 0.422  # how far some boxes bear the whole wait, and others none of it
    port_line: float = 1.28  # for 128 bytes to enter a multiprocessor. A shorter line takes 1
    slowest_line: float = 0.335  # a box waits for its last line: this power of the cold share
    promotion: float = 0.432  # of that wait is saved if the box before brought its lines into L2
    narrow_line: float = 29.1  # bytes more in L2 for a line of under 128, or half that if merged
    zeros: float = 988  # for the whole card, to fill what lies outside a matrix
    landing: float = 0.568  # that a line takes from wgmma, as it is written to shared memory
    remote: float = 19.2  # for a signal to reach another block of the cluster
    wgmma_queue: float = 5.09  # wgmmas can be started before a thread has to wait
    # Threads
    own: float = 0.325  # for a warp's counted instruction, if it is alone
    own_special: float = 10.9  # for such as `exp2`
    own_shared: float = 13.4  # for an access to shared memory
    issue_beside_wgmma: float = 2.18  # in place of `issue`, in a kernel with wgmma
    stride: float = 188  # instructions, before a loop whose step is not a constant
    index: float = 8.76  # instructions, for an index
    address: float = 3.67  # instructions, for an address in global memory
    mma_rate: float = 2870  # a multiprocessor's operations in a cycle, with `mma.sync`
    # Ordinary loads and stores
    load_cold: float = 826  # more than `l2_latency`, from DRAM while it is busy
    load_port: float = 41.7  # into one multiprocessor
    l1_line: float = 0.631  # for each cache line that a warp's load touches
    store_line: float = 2.66  # and its store
    partial_sector: float = 0.871  # sectors more, for one that is only partly written
    store_drain: float = 28.5  # from a block's last store to its end
    copies_early: float = 0.0996  # `cp.async` starts this share of a burst's work before its end


@dataclass(frozen=True)
class Rates(Measured, Fitted):
    name: str = "H200"
    multiprocessors: int = 132


_LESS_L2 = 0.9  # an H100's L2 against an H200's. Fitted to the chapters' sweeps
CARDS = {"H200": Rates()}
CARDS["H100"] = replace(
    CARDS["H200"],
    name="H100",
    dram=3140,  # in the ratio of their `ceilings`
    l2_reads=_LESS_L2 * Rates.l2_reads,
    l2_capacity=_LESS_L2 * Rates.l2_capacity,
)


def rates_of(card: str) -> Rates:
    if not isinstance(card, str) or card not in CARDS:
        raise CannotEstimate(
            f"there is no estimate for {card!r}: only the H100 and the H200, in their SXM form, "
            'have been measured. Pass card="H100" or card="H200"'
        )
    return CARDS[card]
