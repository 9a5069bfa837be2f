"""The debug launch: every barrier wait gives up after a while, and says where it was.

It rewrites the kernel's PTX. A thread that gives up notes its place and exits, so the kernel
ends by itself and the GPU stays usable, which it would not after a trap. In a cluster, a block
that ended would fault any peer that still reached for it, so its last thread stays for them all.
"""

import linecache
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from matmul_book.errors import Deadlock
from matmul_book.gpu import driver
from matmul_book.gpu.assemble import assemble
from matmul_book.gpu.compiler.compile import Compiled, compile_launch
from matmul_book.gpu.launch import prepare
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.hardware import Architecture
from matmul_book.layouts.strides import address_of
from matmul_book.ptx.launch import Launch

PATIENCE_NS = 10**9
_AFTER_FAILURE_NS = 10**6  # later blocks would stall in the same place: let them go quickly

_MBARRIER = r"\{ \.reg \.pred p; AGAIN: (?P<poll>mbarrier\.try_wait[^;]*;) @!p bra AGAIN; \}"
_HARDWARE = r"\b(?:bar|barrier)\.sync(?:\.aligned)?\s+(?P<id>[^,;]+)(?:,\s*(?P<count>[^;]+))?;"
_CLUSTER = r"(?P<cluster>barrier\.cluster\.arrive(?:\.relaxed)?; barrier\.cluster\.wait;)"
_LOCATION = r"\.loc\s+(?P<file>\d+) (?P<line>\d+) "
KERNEL_BODY = r"(?s)(\.entry [^{]*\{)(.*?)(?=\n\S*\s*\.func|\Z)"  # up to the next function
_RETURN = "\tret;"

# `watchdog` holds 1 + the first block to give up; then, for each wait, 1 + the highest and
# ~(the lowest) of that block's threads that gave up there.
_BOUNDED = """{{
.reg .pred p, q; .reg .u32 w0, w1, w2, lap; .reg .u64 began, now, limit;
{enter}
mov.u64 began, %globaltimer;
AGAIN: {poll} @p bra DONE;
ld.volatile.global.u32 w0, [watchdog]; setp.eq.u32 q, w0, 0; selp.u64 limit, {long}, {short}, q;
mov.u64 now, %globaltimer; sub.u64 now, now, began; setp.lt.u64 q, now, limit; @q bra AGAIN;
{block} add.u32 w0, w0, 1;
atom.global.cas.b32 w1, [watchdog], 0, w0; setp.ne.u32 q, w1, 0; setp.ne.and.u32 q, w1, w0, q;
@q bra GONE;
{thread} not.b32 w1, w0; add.u32 w0, w0, 1;
red.global.max.u32 [watchdog+{at}], w0; red.global.max.u32 [watchdog+{at}+4], w1;
GONE: {depart} exit;
DONE: {leave}
}}"""

# bar.sync cannot time out, so a counter and a lap number in shared memory take its place.
_ENTER_BARRIER = """mov.u32 w2, watchdog_barriers; mov.u32 w0, {id}; mad.lo.u32 w2, w0, 8, w2;
ld.acquire.cta.shared.u32 lap, [w2+4];
atom.acq_rel.cta.shared.inc.u32 w0, [w2], {count} - 1; setp.eq.u32 q, w0, {count} - 1;
add.u32 w0, lap, 1; @q st.release.cta.shared.u32 [w2+4], w0;"""
_POLL_BARRIER = "ld.acquire.cta.shared.u32 w0, [w2+4]; setp.ne.u32 p, w0, lap;"

# Likewise the cluster's barrier, in the first block's memory, after those of the 16 others.
_ENTER_CLUSTER = """mov.u32 w2, watchdog_barriers; mapa.shared::cluster.u32 w2, w2, 0;
ld.acquire.cluster.shared::cluster.u32 lap, [w2+132];
atom.acq_rel.cluster.shared::cluster.inc.u32 w0, [w2+128], {count} - 1;
setp.eq.u32 q, w0, {count} - 1;
add.u32 w0, lap, 1; @q st.release.cluster.shared::cluster.u32 [w2+132], w0;"""
_POLL_CLUSTER = "ld.acquire.cluster.shared::cluster.u32 w0, [w2+132]; setp.ne.u32 p, w0, lap;"

# The real one then serves for leaving. It does not wait for threads that have exited.
_MEET_CLUSTER = "barrier.cluster.arrive; barrier.cluster.wait;"
_DEPART = """{{ .reg .pred last; .reg .u32 gone;
atom.acq_rel.cta.shared.add.u32 gone, [watchdog_barriers+136], 1; setp.eq.u32 last, gone, {0} - 1;
@last barrier.cluster.arrive; @last barrier.cluster.wait; }}"""
_WORDS = 35
_ZEROS = " ".join(f"st.shared.u32 [watchdog_barriers+{4 * i}], w0;" for i in range(_WORDS))


@dataclass(frozen=True)
class _Wait:
    what: str
    path: str
    line: int


def flat_index(index: str, size: str) -> str:
    """PTX that leaves the flat number of a thread or block in w0."""
    return f"mov.u32 w0, %{index}.z; " + " ".join(
        f"mov.u32 w1, %{size}.{axis}; mov.u32 w2, %{index}.{axis}; mad.lo.u32 w0, w0, w1, w2;"
        for axis in "yx"
    )


@cache
def watched(
    compiled: Compiled, threads: int, arch: Architecture, cluster: int = 1
) -> tuple[Compiled, list[_Wait]]:
    """`compiled`, which must carry line numbers, with bounded waits; and where each one is."""
    ptx = compiled.report.ptx
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx))
    waits: list[_Wait] = []
    place = "", 0
    depart = _DEPART.format(threads) if cluster > 1 else ""

    def rewrite(match: re.Match[str]) -> str:
        nonlocal place
        if match["file"]:
            place = (files[match["file"]], int(match["line"])) if int(match["line"]) else place
            return match[0]
        if match["poll"]:
            what, enter, poll = "on an mbarrier", "", match["poll"]
        elif match["cluster"]:
            what, poll = "at the cluster barrier", _POLL_CLUSTER
            enter = _ENTER_CLUSTER.format(count=cluster * threads)
        else:
            what, poll = "at a barrier", _POLL_BARRIER
            enter = _ENTER_BARRIER.format(id=match["id"], count=match["count"] or threads)
        waits.append(_Wait(what, *place))
        return _BOUNDED.format(
            enter=enter,
            poll=poll,
            depart=depart,
            leave="" if match["poll"] else "bar.warp.sync -1;",
            long=PATIENCE_NS,
            short=_AFTER_FAILURE_NS,
            block=flat_index("ctaid", "nctaid"),
            thread=flat_index("tid", "ntid"),
            at=8 * len(waits),
        )

    ptx = re.sub(f"{_MBARRIER}|{_HARDWARE}|{_CLUSTER}|{_LOCATION}", rewrite, ptx)
    ptx = re.sub(r"setmaxnreg[^;]*;", "", ptx)  # it can wait for ever too, and only tunes speed
    meet = _MEET_CLUSTER if cluster > 1 else "bar.sync 0;"
    clear = f"{{ .reg .u32 w0; mov.u32 w0, 0; {_ZEROS} {meet} }}"
    ptx = re.sub(
        KERNEL_BODY, lambda m: f"{m[1]}\n{clear}{m[2].replace(_RETURN, depart + _RETURN)}", ptx
    )
    variables = (
        f".visible .global .align 8 .u32 watchdog[{2 + 2 * len(waits)}];\n"
        f".shared .align 8 .u32 watchdog_barriers[{_WORDS}];"
    )
    ptx = re.sub(r"(\.address_size 64)", rf"\1\n{variables}", ptx)
    report = assemble(ptx, arch, compiled.dynamic_shared)
    return Compiled(compiled.entry, compiled.dynamic_shared, report), waits


def run_watched(launch: Launch, gpu: Gpu, stream: int) -> None:
    """Run a launch to its end. Raises Deadlock if any wait gave up."""
    with_lines = compile_launch(launch, gpu.arch, lineinfo=True)
    compiled, waits = watched(with_lines, launch.threads, gpu.arch, launch.cluster)
    state = np.zeros((1 + len(waits), 2), np.uint32)
    prepared = prepare(launch, gpu, compiled)
    with driver.using(gpu.ordinal):
        variable = driver.variable(prepared.function, "watchdog")
        driver.copy(variable, address_of(state), state.nbytes, stream)
        prepared.start(stream)
        driver.copy(address_of(state), variable, state.nbytes, stream)
    if not state[0, 0]:
        return
    rows = [f"in block {state[0, 0] - 1}, a wait on the GPU lasted {PATIENCE_NS / 1e9:g} s."]
    for wait, (highest, lowest) in zip(waits, state[1:], strict=True):
        if highest:
            text = linecache.getline(wait.path, wait.line).strip()
            first, last = ~lowest, highest - 1
            who = f"thread {first}" if first == last else f"threads {first} to {last}"
            rows.append(f"  {who} gave up {wait.what}:")
            rows.append(f"    {Path(wait.path).name}:{wait.line}  {text}")
    rows.append("Fix: run a small case in the simulator, which says what is missing.")
    raise Deadlock("\n".join(rows))
