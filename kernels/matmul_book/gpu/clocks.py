"""The clocked launch: any kernel, with readings of the GPU's clock written into its PTX.

The first thread of each warpgroup keeps a log of what it turns to, and when. It writes with no
branch and waits for nothing, so ptxas schedules the wgmmas much as it did.

A thread sees a TMA load land only when it needs the tile, which may be long after. So the first
warp to finish, usually one of a producer's idle three, stays behind and watches the barriers.
"""

import ctypes
import re
from dataclasses import replace
from functools import cache, partial

import numpy as np

from matmul_book.gpu import driver, stopwatch
from matmul_book.gpu.assemble import assemble
from matmul_book.gpu.compiler.compile import Compiled, compile_launch
from matmul_book.gpu.launch import prepare
from matmul_book.gpu.probe import Gpu
from matmul_book.gpu.readings import Block, Event, Readings
from matmul_book.gpu.watchdog import KERNEL_BODY, flat_index
from matmul_book.gpu.writes import written_arrays
from matmul_book.layouts.arithmetic import ceil_div, round_up
from matmul_book.layouts.hardware import WARPGROUP, Architecture
from matmul_book.layouts.strides import address_of
from matmul_book.ptx.launch import Launch

_LOG_BYTES = 2**15
_ALL_LOGS_BYTES = 2**26  # the first blocks share this, and any later ones keep no log
_SILENT = -8  # as a place in the logs, it looks like the end of a full one

# Which instructions count as what. The first that matches decides.
_SITES = {
    "STORE": r"st\.global|red\.global|stmatrix|wmma\.store[\w.]*\.global"
    r"|cp\.(?:reduce\.)?async\.bulk\.(?:wait_group|[\w.]*global\.shared)",
    "LOAD": r"ld\.global|cp\.async\.c[ag]|wmma\.load[\w.]*\.global",
    "MULTIPLY": r"mma\.sync|wmma\.mma|tcgen05\.mma",
    "WAIT": r"bar(?:rier)?\.(?:sync|red|cluster\.wait)|cp\.async\.wait|griddepcontrol\.wait",
    "LANDED": r"\{ \.reg \.pred p; AGAIN: mbarrier\.try_wait[^;]*; @!p bra AGAIN; \}",
    "ASKED": r"mbarrier\.arrive\.expect_tx\.shared\.b64",
    "FENCE": r"wgmma\.fence",
    "COMMIT": r"wgmma\.commit_group",
    "DRAIN": r"wgmma\.wait_group",
    "END": r"ret(?=;)",
}
_SITE = re.compile(
    r"(?<![\w.%$:])(?:@!?%?\w+\s+)?(?:"
    + "|".join(f"(?P<{name}>{pattern})" for name, pattern in _SITES.items())
    + r")(?:(?<=\})|[^;]*;)|(?P<label>^\$\w+:)",
    re.MULTILINE,
)
# Barriers that wait for every thread that has not exited, and so for the watching warp too.
_BLOCK_WIDE = (
    r"\b(?:bar(?:rier)?\.(?:sync[\w.]*\s+[^,;]+(?:,\s*{threads})?|red[^;]*|cluster\.wait[\w.]*));"
)

# `clock_place` is the offset of a thread's next reading, and `clock_doing` its last event.
_READ = """{{ .reg .pred _go; .reg .u32 _now, _word, _room; .reg .u64 _logs, _at;
mov.u32 _now, %clock; mad.lo.u32 _word, {detail}, 256, {event};
not.b32 _room, {place}; and.b32 _room, _room, {last}; setp.ne.u32 _go, _room, 0; {condition}
ld.param.u64 _logs, [clock_logs]; cvt.u64.u32 _at, {place}; add.u64 _at, _at, _logs;
@_go st.global.v2.u32 [_at], {{_now, _word}}; @_go add.u32 {place}, {place}, 8; }}"""
_START = """.reg .u32 clock_place, clock_doing;
{{ .reg .pred p; .reg .u32 w0, w1, w2, first;
{block} setp.lt.u32 p, w0, {blocks}; mul.lo.u32 w0, w0, {block_bytes};
selp.u32 first, w0, {silent}, p;
{thread} rem.u32 w1, w0, 128; setp.eq.and.u32 p, w1, 0, p; div.u32 w1, w0, 128;
mad.lo.u32 w1, w1, {log_bytes}, {log_bytes}; add.u32 w1, w1, first;
selp.u32 clock_place, w1, {silent}, p;
mov.u32 w1, %smid; {reading} {share} }}"""

# Any thread may write to a block's first log, which is of TMA's loads. That takes four words of
# shared memory: where the log begins, its length, the threads at work, and the watchers so far.
# A word for each watcher follows: the address of a barrier + the parity of its phase.
_SHARED_BYTES = 16 + 4 * 32
_DECLARE_SHARED = ".extern .shared .align 16 .b8 dynamic_shared[];"
_SHARE = """st.shared.v4.u32 [{shared}], {{first, 0, {threads}, 0}};
mov.u32 w2, {shared}; rem.u32 w0, w0, 32; mad.lo.u32 w2, w0, 4, w2; st.shared.u32 [w2+16], 0;
bar.sync 0;"""
_TAKE_PLACE = """.reg .u32 _place, _first;
atom.shared.inc.u32 _place, [{shared}+4], -1; shl.b32 _place, _place, 3;
min.u32 _place, _place, {last}; ld.shared.u32 _first, [{shared}]; or.b32 _place, _place, _first;"""
_ASK = """{{ .reg .pred _odd; .reg .u32 _phase, _slot, _table;
mbarrier.test_wait.parity.shared.b64 _odd, [{barrier}], 0; selp.u32 _phase, 1, 0, _odd;
add.u32 _phase, _phase, {barrier}; bfe.u32 _slot, {barrier}, 3, 5;
mov.u32 _table, {shared}; mad.lo.u32 _slot, _slot, 4, _table;
st.volatile.shared.u32 [_slot+16], _phase; {reading} }}"""
_AT_WORK = "red.shared.add.u32 [{shared}+8], {change};"
_WATCH = """{{ .reg .pred p; .reg .u32 w, slot, phase, seen, which, parity;
activemask.b32 w; setp.ne.u32 p, w, -1; @p bra GONE;
atom.shared.add.u32 w, [{shared}+12], 1; setp.ge.u32 p, w, 32; @p bra GONE;
mov.u32 slot, {shared}; mad.lo.u32 slot, w, 4, slot; mov.u32 seen, 0;
AGAIN: ld.volatile.shared.u32 phase, [slot+16]; setp.eq.u32 p, phase, seen; @p bra NEXT;
and.b32 which, phase, -2; and.b32 parity, phase, 1;
mbarrier.test_wait.parity.shared.b64 p, [which], parity; @!p bra NEXT;
mov.u32 seen, phase; {reading}
NEXT: ld.volatile.shared.u32 w, [{shared}+8]; setp.ne.u32 p, w, 0; @p bra AGAIN;
GONE: }}"""


def _logs_shape(launch: Launch) -> tuple[int, ...]:
    """For the most blocks that keep logs: one of TMA's loads, and one for each warpgroup."""
    logs = 1 + ceil_div(launch.threads, WARPGROUP)
    return _ALL_LOGS_BYTES // (logs * _LOG_BYTES), logs, _LOG_BYTES // 8, 2


def _read(event: str, detail: str = "0", place: str = "clock_place", condition: str = "") -> str:
    last = _LOG_BYTES - 8
    return _READ.format(
        event=Event[event].value, detail=detail, place=place, last=last, condition=condition
    )


def _turn(event: str, detail: str = "0") -> str:
    """A reading in this thread's log. A run of loads, stores or `mma`s gets one, at its start."""
    number = Event[event].value
    is_new = f"setp.ne.and.u32 _go, clock_doing, {number}, _go;"
    reading = _read(
        event, detail, condition=is_new if event in ("LOAD", "STORE", "MULTIPLY") else ""
    )
    return f"{reading} mov.u32 clock_doing, {number};\n"


def _read_for_block(event: str, barrier: str, shared: str) -> str:
    take = _TAKE_PLACE.format(shared=shared, last=_LOG_BYTES - 8)
    return f"{{ {take} {_read(event, barrier, '_place')} }}"


def _with_readings(body: str, shared: str | None) -> str:
    """A kernel's body. `shared` is where the watchers' words are, if it has TMA loads."""
    kinds = {x.start(): x.lastgroup for x in _SITE.finditer(body) if not x["label"]}
    order = [None, *kinds.values(), None]
    among_stores = {at for i, at in enumerate(kinds) if order[i] == order[i + 2] == "STORE"}
    previous = None

    def rewrite(site: re.Match[str]) -> str:
        nonlocal previous
        kind, text = str(site.lastgroup), site[0]
        if kind == "WAIT" and "," in text and site.start() in among_stores:
            return text  # a warpgroup's own barrier between two stores is part of the epilogue
        repeated, previous = kind == previous, kind
        barrier = "".join(re.findall(r"\[(%r\d+)\]", text)[:1])
        match kind:
            case "LOAD" | "STORE" | "MULTIPLY" if not repeated:
                return _turn(kind) + text
            case "WAIT":
                return _turn("WAIT") + text + _turn("COMPUTE")
            case "LANDED":
                return _turn("WAIT") + text + _turn("LANDED", barrier or "0")
            case "ASKED" if barrier and shared:
                reading = _read_for_block("ASKED", barrier, shared)
                return _ASK.format(barrier=barrier, shared=shared, reading=reading) + text
            case "FENCE":
                return _turn("FENCE") + text
            case "COMMIT":
                return text + _turn("COMMIT")
            case "DRAIN":
                return _turn("DRAIN") + text + _turn("DRAINED", text.split()[-1].rstrip(";"))
            case "END" if shared:
                reading = _read_for_block("LANDED", "which", shared)
                leave = _AT_WORK.format(shared=shared, change=-1)
                return _turn("END") + leave + _WATCH.format(shared=shared, reading=reading) + text
            case "END":
                return _turn("END") + text
        return text

    return _SITE.sub(rewrite, body)


@cache
def _clocked(
    compiled: Compiled, arch: Architecture, threads: int, shared_bytes: int, blocks: int, logs: int
) -> Compiled:
    ptx = re.sub(r"\.entry \w+\(", r"\g<0>.param .u64 clock_logs,", compiled.report.ptx)
    ptx = re.sub(r"clock_logs,\s*\)", "clock_logs)", ptx)
    shared, share, dynamic_shared = None, "", compiled.dynamic_shared
    if re.search(_SITES["ASKED"], ptx):
        offset = round_up(dynamic_shared + shared_bytes, 16)
        shared, dynamic_shared = f"dynamic_shared+{offset}", offset + _SHARED_BYTES - shared_bytes
        share = _SHARE.format(shared=shared, threads=threads)
        if "dynamic_shared[]" not in ptx:
            ptx = ptx.replace(".visible .entry", f"{_DECLARE_SHARED}\n.visible .entry")
        ptx = ptx.replace("%dynamic_smem_size", str(shared_bytes))
    start = _START.format(
        block=flat_index("ctaid", "nctaid"),
        thread=flat_index("tid", "ntid"),
        blocks=blocks,
        block_bytes=logs * _LOG_BYTES,
        log_bytes=_LOG_BYTES,
        silent=_SILENT,
        reading=_turn("START", "w1"),
        share=share,
    )
    ptx = re.sub(KERNEL_BODY, lambda m: f"{m[1]}\nCLOCKS_START{_with_readings(m[2], shared)}", ptx)
    if shared:  # the watchers leave as soon as no thread is at work, so they hold nobody up
        stop, go_on = (_AT_WORK.format(shared=shared, change=x) for x in (-1, 1))
        ptx = re.sub(_BLOCK_WIDE.format(threads=threads), rf"{stop} \g<0> {go_on}", ptx)
        ptx = re.sub(r"(@!?%?\w+\s+)?\bexit;", rf"\1{stop} \g<0>", ptx)
    ptx = ptx.replace("CLOCKS_START", start)
    report = assemble(ptx, arch, dynamic_shared)
    if report.spill_bytes > compiled.report.spill_bytes:  # a producer has few registers to spare
        even = assemble(re.sub(r"setmaxnreg[^;]*;", "", ptx), arch, dynamic_shared)
        report = min(report, even, key=lambda x: (len(x.warnings), x.spill_bytes))
    if (total := report.shared_bytes + shared_bytes) > arch.shared_bytes:
        raise ValueError(f"with the clocks' {_SHARED_BYTES} bytes, {arch.too_much_shared(total)}")
    return Compiled(compiled.entry, dynamic_shared, report)


def clocked(launch: Launch, arch: Architecture) -> Compiled:
    """A launch's kernel, with readings. Its new first parameter is the address of their logs."""
    blocks, logs, *_ = _logs_shape(launch)
    plain = compile_launch(launch, arch)
    return _clocked(plain, arch, launch.threads, int(launch.shared_bytes), blocks, logs)


def run_clocked(launch: Launch, gpu: Gpu, stream: int) -> Readings:
    """Run a launch with and without clocks. Its arrays end as one run would leave them."""
    plain, timed = prepare(launch, gpu), prepare(launch, gpu, clocked(launch, gpu.arch))
    most, *sides = _logs_shape(launch)
    logs = np.zeros((min(most, launch.blocks), *sides), np.uint32)
    with driver.using(gpu.ordinal):
        memory = driver.Allocation(gpu.ordinal, logs.nbytes)
        parameters = [ctypes.c_uint64(memory.pointer), *timed.parameters]
        timed = replace(timed, parameters=parameters, table=None)
        restore = stopwatch.saved(written_arrays(plain), gpu, stream)
        starts = [partial(prepared.start, stream) for prepared in (plain, timed)]
        times = stopwatch.microseconds(starts, restore, gpu, stream)
        driver.copy(memory.pointer, address_of(logs), logs.nbytes, stream)
        timed.start(stream)
        driver.copy(address_of(logs), memory.pointer, logs.nbytes, stream)
    return Readings(list(map(Block, logs)), gpu.name, *times)
