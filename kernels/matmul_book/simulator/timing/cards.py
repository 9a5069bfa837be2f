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
    """`python -m matmul_book accuracy --fit` fits these to timed launches."""

    # The whole card
    throttle: float = 0.121  # the share of the clock that is lost at full power
    sharpness: float = 1.92  # of the bend where DRAM takes over as the limit
    one_wave_sharpness: float = 2.22  # the same, if no block has to wait for another to end
    l2_sharpness: float = 11.8  # and of that where L2 does
    straggling: float = 0.0683  # the share more that a full last wave takes, for its slowest block
    h100_l2: float = 0.847  # an H100's rate of loads from L2, against an H200's
    h100_clock: float = 1.02  # and its clock under wgmma
    # L2
    l2_capacity: float = 5.65e7  # a panel is as likely gone as not, after so many other bytes
    l2_edge: float = 2.89  # the odds that it is gone grow as this power of those bytes
    near_capacity: float = 3.74e7  # the same for its copy in the reader's half of L2
    near_edge: float = 20.6
    kept: float = 0.538  # of `near_capacity`: an array so small is fetched only once
    wave_crowding: float = 1.61  # times its own bytes, that a wave in step pushes out
    waves_to_drift: float = 109  # until blocks are as far apart in time as in their numbers
    first_apart: float = 0.07  # of a block's time: how far out of step a wave is at first
    waves_in_step: float = 107  # until they are half a block's time more
    catching_up: float = 0.157  # a block that is so far behind another never waits with it
    # L2 serves as one a share `merging / (1 + d / merging_distance)` of the loads of blocks d apart
    merging: float = 0.746
    later_merging: float = 0.679  # in its place, if there are several waves
    merging_distance: float = 4.67
    straddle_merging: float = 0.466  # the share of that which is left if lines straddle cache lines
    multicast_merging: float = 0.642  # or are multicast
    l2_slack: float = 1000  # a multiprocessor can save up its share of L2 for so long
    write_share: float = 0.259  # of a store's time in L2, during which loads wait too
    # TMA
    first_start: float = 2090  # for a launch to fetch its tensor maps, and open DRAM's first pages
    tma_issue: float = 57.3  # for a thread to start a box
    tma_latency: float = 212  # after its last line has entered the multiprocessor
    tma_cold: float = 575  # more, if it comes from DRAM or from the other half of L2
    dram_queue: float = 0.906  # the share more of that, if DRAM is always busy
    cold_spread: float = 0.167  # how much it differs from one box to the next, as a share of it
    always_cold: float = 0.142  # the share of boxes that are as slow, though L2 should have them
    promotion: float = 0.901  # of that wait is saved if the box before brought its lines into L2
    port_line: float = 1.25  # for 128 bytes to enter a multiprocessor. A shorter line takes 1
    narrow_line: float = 28.1  # bytes more in L2 for a line of under 128, or half that if merged
    zero_line: float = 2.06  # to fill 128 bytes that lie outside a matrix
    zero_lines: float = 18.3  # of those, that the whole card fills in a cycle. The two times add up
    landing: float = 0.397  # that a line takes from wgmma, as it is written to shared memory
    release: float = 92.6  # to pick the thread that frees a stage, and for it to arrive
    remote: float = 8.27  # for a signal to reach another block of the cluster
    wgmma_queue: float = 5.95  # wgmmas can be started before a thread has to wait
    # Threads
    own: float = 0.152  # for a warp's counted instruction, if it is alone
    own_special: float = 10.8  # for such as `exp2`
    slow_function: float = 1.42  # times `function`, since some operands take a slow way
    own_shared: float = 16.1  # for an access to shared memory
    issue_beside_wgmma: float = 2.09  # in place of `issue`, in a kernel with wgmma
    stride: float = 208  # instructions, before a loop whose step is not a constant
    index: float = 9.19  # instructions, for an index
    address: float = 2.74  # instructions, for an address in global memory
    mma_rate: float = 4090  # a multiprocessor's operations in a cycle, with `mma.sync`
    # Ordinary loads and stores
    load_cold: float = 846  # more than `l2_latency`, from DRAM while it is busy
    load_port: float = 42.8  # into one multiprocessor
    l1_line: float = 0.648  # for each cache line that a warp's load touches
    store_line: float = 3.07  # and its store
    partial_sector: float = 0.936  # sectors more, for one that is only partly written
    store_drain: float = 15.7  # from a block's last store to its end
    copies_early: float = 0.085  # `cp.async` starts this share of a burst's work before its end


@dataclass(frozen=True)
class Rates(Measured, Fitted):
    name: str = "H200"
    multiprocessors: int = 132


_SMALLER_L2 = 50 / 60  # an H100's megabytes, and an H200's


def of_each(h200: Rates) -> dict[str, Rates]:
    h100 = replace(
        h200,
        name="H100",
        dram=3140,  # in the ratio of their `ceilings`
        tensor_ghz=h200.h100_clock * h200.tensor_ghz,
        l2_reads=h200.h100_l2 * h200.l2_reads,
        l2_capacity=_SMALLER_L2 * h200.l2_capacity,
        near_capacity=_SMALLER_L2 * h200.near_capacity,
    )
    return {"H200": h200, "H100": h100}


CARDS = of_each(Rates())


def rates_of(card: str) -> Rates:
    if not isinstance(card, str) or card not in CARDS:
        raise CannotEstimate(
            f"there is no estimate for {card!r}: only the H100 and the H200, in their SXM form, "
            'have been measured. Pass card="H100" or card="H200"'
        )
    return CARDS[card]
