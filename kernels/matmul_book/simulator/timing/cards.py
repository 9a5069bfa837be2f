"""The estimate's constants. Times are in cycles, and rates in bytes a cycle, unless they say."""

from dataclasses import dataclass, replace

from matmul_book.errors import CannotEstimate

WGMMA_QUEUE = 4  # a thread waits while more of its wgmmas are unfinished. It too is fitted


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
    throttle: float = 0.127  # the share of the clock that is lost at full power
    sharpness: float = 1.98  # of the bend where DRAM takes over as the limit
    one_wave_sharpness: float = 2.8  # the same, for TMA's steady stream in a single wave
    l2_sharpness: float = 10.1  # and of that where L2 does
    straggling: float = 0.0513  # the share more that a full last wave takes, for its slowest block
    h100_l2: float = 0.84  # an H100's rate of loads from L2, against an H200's
    h100_clock: float = 1.02  # and its clock under wgmma
    # L2
    l2_capacity: float = 5.55e7  # a panel is as likely gone as not, after so many other bytes
    l2_edge: float = 2.93  # the odds that it is gone grow as this power of those bytes
    near_capacity: float = 3.55e7  # the same for its copy in the reader's half of L2
    near_edge: float = 15.9
    kept: float = 0.557  # of `near_capacity`: an array so small is fetched only once
    wave_crowding: float = 1.53  # times its own bytes, that a wave in step pushes out
    waves_to_drift: float = 110  # until blocks are as far apart in time as in their numbers
    first_apart: float = 0.0526  # of a block's time: how far out of step a wave is at first
    waves_in_step: float = 65  # until they are half a block's time more
    catching_up: float = 0.207  # a block that is so far behind another never waits with it
    # L2 serves as one a share `merging / (1 + d / merging_distance)` of the loads of blocks d apart
    merging: float = 0.735
    later_merging: float = 0.678  # in its place, if there are several waves
    merging_distance: float = 4.91
    straddle_merging: float = 0.467  # the share of that which is left if lines straddle cache lines
    multicast_merging: float = 0.628  # or are multicast
    l2_slack: float = 1170  # a multiprocessor can save up its share of L2 for so long
    write_share: float = 0.198  # of a store's time in L2, during which loads wait too
    # TMA
    first_start: float = 2690  # for a launch to fetch its tensor maps, and open DRAM's first pages
    tma_issue: float = 60.2  # for a thread to start a box
    tma_latency: float = 299  # after its last line has entered the multiprocessor
    tma_cold: float = 492  # more, if it comes from DRAM or from the other half of L2
    dram_queue: float = 1.24  # the share more of that, if DRAM is always busy
    cold_spread: float = 0.179  # how much it differs from one box to the next, as a share of it
    port_line: float = 1.23  # for 128 bytes to enter a multiprocessor. A shorter line takes 1
    narrow_line: float = 27.4  # bytes more in L2 for a line of under 128, or half that if merged
    zero_line: float = 2.32  # to fill 128 bytes that lie outside a matrix
    zero_lines: float = 18.9  # of those, that the whole card fills in a cycle. The two times add up
    landing: float = 0.282  # that a line takes from wgmma, as it is written to shared memory
    release: float = 96.4  # to pick the thread that frees a stage, and for it to arrive
    remote: float = 17.8  # for a signal to reach another block of the cluster
    # Threads
    own: float = 0.151  # for a warp's counted instruction, if it is alone
    own_special: float = 12.5  # for such as `exp2`
    slow_function: float = 1.2  # times `function`, since some operands take a slow way
    own_shared: float = 13.8  # for an access to shared memory
    issue_beside_wgmma: float = 2.01  # in place of `issue`, in a kernel with wgmma
    stint: float = 330  # that a scheduler stays with one warp there, on average
    while_turn: float = 10.6  # instructions, to steer a `while` loop, which is never unrolled
    stride: float = 210  # instructions, before a loop whose step is not a constant
    index: float = 9.39  # instructions, for an index
    address: float = 0.831  # instructions, for an address in global memory
    mma_rate: float = 2780  # a multiprocessor's operations in a cycle, with `mma.sync`
    # Ordinary loads and stores
    load_cold: float = 842  # more than `l2_latency`, from DRAM while it is busy
    load_port: float = 43.2  # into one multiprocessor
    l1_line: float = 0.628  # for each cache line that a warp's load touches
    store_line: float = 3.06  # and its store
    partial_sector: float = 0.967  # sectors more, for one that is only partly written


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
