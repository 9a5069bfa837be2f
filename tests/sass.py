"""Reads machine code, to see whether it touches registers that a wgmma in flight still needs."""

import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

import pytest

_LINE = re.compile(r"^(\.L_\w+):|/\*\w{4,}\*/\s+(@!?\w+ )?\s*([\w.]+) ?(.*?) ?;", re.MULTILINE)
_NO_RESULT = ("ST", "RED", "BAR", "WARPSYNC", "NANOSLEEP", "BRA", "BRX", "RET")


class Instruction(NamedTuple):
    guarded: bool
    name: str
    operands: list[str]

    def __str__(self):
        return f"{self.name} {', '.join(self.operands)}"

    def registers(self, operand):
        """Those that an operand names. A result, or what is stored, may be several in a row."""
        width = 1
        if operand is self.operands[-1 if self.name.startswith("ST") else 0]:
            parts = set(self.name.split("."))
            width = 4 if parts & {"128", "4"} else 2 if parts & {"64", "WIDE", "CS2R", "2"} else 1
        return {int(x) + i for x in re.findall(r"\bR(\d+)", operand) for i in range(width)}

    def written(self):
        """The first operand that is no predicate, unless the instruction only sets predicates."""
        if self.name.startswith(_NO_RESULT) or "SETP" in self.name:
            return set()
        first = next((x for x in self.operands if not re.fullmatch(r"U?P\w", x)), "")
        return self.registers(first) if re.match(r"R\d", first) else set()


def disassemble(cubin):
    """The instructions, and the place of each label among them."""
    from cuda.pathfinder import find_nvidia_binary_utility

    nvdisasm = find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm")
    if not nvdisasm:
        pytest.skip("needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([nvdisasm, "-c", file.name], text=True)
    code, labels = [], {}
    for label, guard, name, operands in _LINE.findall(text):
        if label:
            labels[label] = len(code)
        else:
            code.append(Instruction(bool(guard), name, operands.split(", ")))
    return code, labels


def _row(first, count):
    found = re.match(r"R(\d+)", first)
    return frozenset(range(int(found[1]), int(found[1]) + count)) if found else frozenset()


def hazards(cubin):
    """Each instruction that, on some path, writes a running wgmma's A or uses its accumulator.

    A state is the registers in use: (how many groups have been committed since, role, numbers).
    """
    code, labels = disassemble(cubin)
    assert any("GMMA" in step.name for step in code)
    found, seen, todo = set(), set(), [(0, frozenset())]
    while todo:
        at, busy = state = todo.pop()
        if state in seen:
            continue
        seen.add(state)
        step = code[at]
        if "GMMA" in step.name:
            sums = _row(step.operands[0], int(re.search(r"64x(\d+)", step.name)[1]) // 2)
            if any(role == "A" and sums & x for _, role, x in busy):
                found.add(f"{step} writes an A")
            busy |= {(0, "sums", sums), (0, "A", _row(step.operands[1], 4))}
            if "gsb0" in step.operands:
                busy = frozenset((min(age + 1, 8), role, x) for age, role, x in busy)
        elif step.name.startswith("WARPGROUP.DEPBAR"):
            busy = frozenset(x for x in busy if x[0] <= int(step.operands[1], 16))
        else:
            used = set().union(*map(step.registers, step.operands))
            for _, role, numbers in busy:
                if numbers & (step.written() if role == "A" else used):
                    found.add(f"{step} {'writes an A' if role == 'A' else 'uses an accumulator'}")
        jumps = [labels[x] for x in re.findall(r"\.L_\w+", str(step)) if step.name[:2] == "BR"]
        certain = not step.guarded and len(step.operands) == 1
        ends = certain and step.name in ("BRA", "EXIT", "BPT.TRAP")
        todo += [(to, busy) for to in jumps + ([] if ends else [at + 1])]
    return sorted(found)
