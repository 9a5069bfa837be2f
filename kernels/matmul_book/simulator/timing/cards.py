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
    atomic: float = 3.5  # between atomics on one cache line. atomic_rates


@dataclass(frozen=True)
class Fitted:
    """`python -m matmul_book accuracy --fit` prints these, from `fitted_launches` and `groups`."""

    # The whole card
    throttle: float = 0.0939  # the share of the clock that is lost at full power
    load_power: float = 0.1  # L2's power at its full rate, as a share of the tensor cores'
    sharpness: float = 2.14  # of the bend where DRAM takes over as the limit
    # L2
    l2_capacity: float = 3.91e7  # a panel is as likely gone as not, after so many other bytes
    waves_to_drift: float = 14  # until blocks are as far apart in time as in their numbers
    waves_in_step: float = 14.9  # until half the blocks no longer wait for a panel together
    # L2 serves as one a share `merging / (1 + d / merging_distance)` of the loads of blocks d apart
    merging: float = 0.941
    merging_distance: float = 2.54
    # TMA
    first_start: float = 2140  # for a launch to fetch its tensor maps, and open DRAM's first pages
    tma_start: float = 216  # for a block to set up its barriers
    tma_issue: float = 53.1  # for a thread to start a box
    tma_latency: float = 94.1  # after its last line has left L2
    tma_cold: float = 875  # more, if it comes from DRAM
    slowest_line: float = 0.307  # a box waits for its last line: this power of the cold share
    promotion: float = 0.415  # of that wait is saved if the box before brought its lines into L2
    narrow_line: float = 47.7  # bytes more that a line of under 128 costs L2
    zeros: float = 996  # for the whole card, to fill what lies outside a matrix
    landing: float = 0.778  # that a line takes from wgmma, as it is written to shared memory
    remote: float = 223  # for a signal to reach another block of the cluster
    wgmma_queue: float = 676  # of products can be started before a thread has to wait
    # Threads
    own: float = 0.733  # for a warp's counted instruction, if it is alone
    own_special: float = 7.16  # for such as `exp2`
    own_shared: float = 8.57  # for an access to shared memory
    issue_beside_wgmma: float = 2.29  # in place of `issue`, in a kernel with wgmma
    stride: float = 190  # instructions, before a loop whose step is not a constant
    index: float = 8.44  # instructions, for an index
    address: float = 3.99  # instructions, for an address in global memory
    mma_rate: float = 2870  # a multiprocessor's operations in a cycle, with `mma.sync`
    # Ordinary loads and stores
    load_cold: float = 834  # more than `l2_latency`, from DRAM while it is busy
    load_port: float = 36.9  # into one multiprocessor
    l1_line: float = 0.699  # for each cache line that a warp's load touches
    store_line: float = 2.58  # and its store
    partial_sector: float = 0.969  # sectors more, for one that is only partly written
    store_drain: float = 110  # from a block's last store to its end
    copies_early: float = 0.16  # `cp.async` starts this share of a burst's work before its end


@dataclass(frozen=True)
class Rates(Measured, Fitted):
    name: str = "H200"
    multiprocessors: int = 132


CARDS = {"H200": Rates()}
CARDS["H100"] = replace(CARDS["H200"], name="H100", dram=3140)  # in the ratio of their `ceilings`


def rates_of(card: str) -> Rates:
    if not isinstance(card, str) or card not in CARDS:
        raise CannotEstimate(
            f"there is no estimate for {card!r}: only the H100 and the H200, in their SXM form, "
            'have been measured. Pass card="H100" or card="H200"'
        )
    return CARDS[card]
