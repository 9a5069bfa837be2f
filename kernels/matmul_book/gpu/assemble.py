"""PTX to machine code, by ptxas.

It assembles the kernel as a whole program. numba-cuda's own route, through nvJitLink, drops
`setmaxnreg` and makes each wgmma wait for the one before.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matmul_book.errors import CompileError
from matmul_book.gpu.probe import find_ptxas
from matmul_book.layouts.hardware import Architecture

SMALLER = "use smaller shared arrays and tiles, or fewer of them"


@dataclass(frozen=True)
class CompileReport:
    """What the compiler made of a kernel.

    Attributes:
        arch: The target, such as "sm_90a".
        registers: Registers a thread at launch.
        spill_bytes: Bytes a thread stores to local memory for want of registers.
        stack_bytes: Bytes of local memory a thread.
        shared_bytes: Shared memory a block.
        warnings: The assembler's warnings and its notes about lost performance.
        ptx: The kernel as PTX text.
        cubin: The machine code.
        options: The assembler's command line.
    """

    arch: str
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    warnings: tuple[str, ...]
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    options: tuple[str, ...] = field(default=(), repr=False)


class Refused(CompileError):
    """The code cannot become machine code. `places` are the files and lines at fault, if known."""

    def __init__(self, cause: str, fix: str, places: Sequence[tuple[str, int]] = ()) -> None:
        super().__init__(cause)
        self.fix, self.places = fix, list(places)


class TooMuchShared(Refused, ValueError):
    pass


class BadLine(Refused):
    """ptxas refused one line. If the PTX has line numbers, `places` has its Python line."""


def _refusal(log: str, ptx: str, arch: Architecture) -> Refused:
    """ptxas's first error. The rest usually follow from it."""
    found = re.search(r"(?:line (\d+); )?(?:error|fatal) *: (.*)", log)
    said = found[2].strip() if found else log.strip()
    if sizes := re.search(r"too much shared data \((\w+) bytes, (\w+) max", said):
        needed, most = (int(size, 0) for size in sizes.groups())
        cause = (
            f"the arrays take {needed:,} bytes of shared memory, and {arch} allows them {most:,}"
        )
        return TooMuchShared(cause, SMALLER)
    cause = f"ptxas could not assemble the code for {arch}: {said}"
    fix = "check the instruction's text and operands against the PTX ISA, and that this GPU has it"
    if re.search(r"regist|maxnreg", said, re.IGNORECASE):
        fix = "use fewer threads in a block, or a smaller accumulator for each warpgroup"
    if not found or not found[1]:
        return Refused(cause, fix)
    *before, line = ptx.splitlines()[: int(found[1])]
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx))
    marks = re.findall(r"\.loc\s+(\d+) ([1-9]\d*) ", "\n".join(before))
    places = [(files[file], int(number)) for file, number in marks[-1:]]
    return BadLine(f"{cause}\nPTX: {line.strip()}", fix, places)


def _without_fused_clamps(ptx: str) -> str:
    """ptxas 13.0 makes one instruction of `max(min(x, y), 0) == y`, and that tests `x <= y`.

    So where such a clamp is compared for equality, its `max` is written with a mask instead.
    """
    bounded = set(re.findall(r"(?:min|max)\.s32\s+(%\w+)", ptx))
    pairs = re.findall(r"setp\.(?:eq|ne)\.[sub]32\s+%\w+, ([^,;]+), ([^,;]+);", ptx)
    compared = {register for pair in pairs if "0" not in pair for register in pair}

    def masked(found: re.Match[str]) -> str:
        result, x = found.groups()
        mask = f".reg .b32 mask; shr.s32 mask, {x}, 31; not.b32 mask, mask;"
        is_at_risk = x in bounded and result in compared
        return f"{{ {mask} and.b32 {result}, {x}, mask; }}" if is_at_risk else found[0]

    return re.sub(r"max\.s32\s+(%\w+), (%\w+), 0;", masked, ptx)


def assemble(ptx: str, arch: Architecture, dynamic_shared: int) -> CompileReport:
    ptx = _without_fused_clamps(ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        card = arch.assembled_for or arch
        command = [find_ptxas(), "-v", f"-arch={card}", "kernel.ptx", "-o", "kernel.cubin"]
        if re.search(r"^\s*\.loc\s", ptx, re.MULTILINE):
            command.append("--generate-line-info")
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        log = done.stdout + done.stderr
        if done.returncode:
            raise _refusal(log, ptx, arch)
        cubin = Path(folder, "kernel.cubin").read_bytes()

    def total(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, log)))

    return CompileReport(
        arch=str(arch),
        registers=total(r"Used (\d+) registers"),
        spill_bytes=total(r"(\d+) bytes spill stores"),
        stack_bytes=total(r"(\d+) bytes stack frame"),
        shared_bytes=total(r"(\d+) bytes smem") + dynamic_shared,
        warnings=tuple(
            line.split(":", 1)[-1].strip()
            for line in log.splitlines()
            if re.search(r"warning\s*:|\(C\d{4}\)|Performance Loss", line)
        ),
        ptx=ptx,
        cubin=cubin,
        options=tuple(command[1:]),
    )


def ptxas_version() -> str:
    done = subprocess.run([find_ptxas(), "--version"], capture_output=True, text=True, check=True)
    return str(re.findall(r"V(\d[\d.]*)", done.stdout)[0])
