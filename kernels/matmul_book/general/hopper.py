"""The tuned kernel: V6, for any type, tile and batch, with a fused epilogue."""

from functools import partial

from numba import cuda

from matmul_book.general.epilogue import DeferredStores, Epilogue, Staging
from matmul_book.general.loads import Loads
from matmul_book.general.mainloop import Mainloop, State
from matmul_book.general.problem import Problem
from matmul_book.general.ring import Ring
from matmul_book.general.scheduler import (
    AT_THE_END,
    AT_THE_START,
    PingPong,
    TileScheduler,
    WorkTile,
)
from matmul_book.general.tuning import Choice, KernelConfig
from matmul_book.general.work import Work, config_of, partition_of
from matmul_book.parts.epilogues import finish_stores
from matmul_book.parts.warpgroups import (
    grow_registers,
    leads_warp,
    shrink_registers,
    warp_index,
    warpgroup_index,
)
from matmul_book.ptx.arithmetic import select
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.part import part, repeat, switch
from matmul_book.ptx.threads import let_next_kernel_start, thread_index
from matmul_book.ptx.tma import prefetch_tensor_map


@cuda.jit
def kernel(loads: Loads, epilogue: Epilogue, scheduler: TileScheduler, cfg: KernelConfig) -> None:
    _prefetch_maps(loads, epilogue, cfg)
    ring, ping_pong = Ring(scheduler.stages, cfg), PingPong(cfg)
    warpgroup, at = warpgroup_index(), ring.start()

    if warpgroup == cfg.consumers:
        shrink_registers(cfg.producer_registers)
        # Everything waits for the first load, so it is prepared while the barriers are being made.
        block, warp = scheduler.number(cuda.blockIdx.x), warp_index()
        tile = scheduler.work_tile(block, 0)
        ring.share()
        if _leads(warp, 1, cfg):  # a prefetch reads no value, so it waits for no other kernel
            loads.prefetch_early(scheduler, tile)
            epilogue.prefetch_c(tile)
        if _leads(warp, 0, cfg):  # last, so that ptxas keeps its numbers in uniform registers
            for wave in range(scheduler.waves(block)):
                at = epilogue.load_c(ring, loads.load(ring, at, tile), tile)
                tile = scheduler.work_tile(block, wave + 1)
            ring.drain(at)
    else:
        ring.make_barriers()
        ring.share()
        if scheduler.trigger == AT_THE_START:
            let_next_kernel_start()
        grow_registers(cfg.consumer_registers)
        loads.clear_unloaded_rows(ring, warpgroup)
        mainloop, r_deferred = Mainloop(loads, ring, warpgroup), epilogue.nothing_deferred()
        staging = Staging(ring.address + cfg.ring_bytes, warpgroup, scheduler.evicts)
        block = scheduler.number(cuda.blockIdx.x)
        waves, following = scheduler.waves(block), scheduler.work_tile(block, 0)
        for wave in range(waves):
            tile = following
            if not ping_pong.is_mine(wave, warpgroup):
                at, following = ring.after(at, tile.steps), scheduler.work_tile(block, wave + 1)
                continue
            r_scales = epilogue.load_ahead(tile, warpgroup)
            state, last = mainloop.start(at), wave == waves - 1
            ping_pong.wait_for_turn(wave)
            state = _multiply(mainloop, state, tile, epilogue, r_deferred, staging)
            ping_pong.end_turn(wave)
            if not last:  # with no branch, ptxas would put this off until the last product ends
                following = scheduler.work_tile(block, wave + 1).pinned()
            r_acc, at = mainloop.finish(state)
            ring.give_back()
            r_deferred, at = epilogue.store(tile, last, r_acc, r_scales, staging, ring, at)
            if last and scheduler.trigger == AT_THE_END:
                let_next_kernel_start()
        finish_stores()


@part
def _multiply(
    mainloop: Mainloop,
    state: State,
    tile: WorkTile,
    epilogue: Epilogue,
    r_deferred: DeferredStores,
    staging: Staging,
) -> State:
    """Run a tile's steps. Each of the first few is followed by a slice of the tile before."""
    if not r_deferred.slices:
        return mainloop.run(state, tile.steps, tile.width)
    slices = epilogue.count_deferred(r_deferred)
    store = partial(epilogue.store_deferred, r_deferred, staging)

    def run_and_store(carried: tuple[State, int]) -> tuple[State, int]:
        state, i = carried
        steps = select(i < slices, 1, tile.steps - i)
        state = mainloop.run(state, steps, tile.width) if i < tile.steps else state
        if i < slices:
            switch(i, range(len(r_deferred.slices)), store)
        return state, i + 1

    return repeat(slices + (tile.steps > slices), run_and_store, (state, 0))[0]


@part
def _prefetch_maps(loads: Loads, epilogue: Epilogue, cfg: KernelConfig) -> None:
    if cfg.prefetch:  # noqa: SIM102 (known at compile time)
        if thread_index() == cfg.threads - 1:
            for fields in loads.maps() + epilogue.maps():
                prefetch_tensor_map(fields)


@part
def _leads(warp: int, which: int, cfg: KernelConfig) -> bool:
    """One thread of that warp of the producer's. ptxas knows that, if it sees this at a branch."""
    return (warp == 4 * cfg.consumers + which) & leads_warp()


def launch(problem: Problem, work: Work, choice: Choice) -> Launch:
    """With K split, each split's partial sums go to a layer of their own in `problem.out`."""
    cfg = config_of(work, choice)
    if cfg.obstacle:
        raise ValueError(cfg.obstacle)
    if not choice.can_read(work.dtype, work.orders):
        raise ValueError(f"tiles of {choice} cannot be read from tf32 in the orders {work.orders}")
    problem = problem.transposed() if choice.swap else problem
    scheduler = TileScheduler(work, choice, partition_of(work, choice), cfg)
    loads = Loads(problem, work, scheduler.stages, cfg, choice.promotion)
    args = loads, Epilogue(problem, cfg), scheduler, cfg
    cluster = scheduler.stages.blocks
    return Launch(kernel, scheduler.blocks, cfg.threads, args, cluster, choice.overlap)
