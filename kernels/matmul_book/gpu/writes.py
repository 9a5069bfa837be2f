"""Which of its arrays a kernel may write, found by following their addresses through its PTX.

PyTorch must be told of each write, and of no other: a backward pass refuses to use a tensor that
it believes has changed. An address that goes anywhere but into a known read counts as written.
"""

import re
from collections import defaultdict
from functools import cache

from matmul_book.gpu.compiler.compile import Compiled
from matmul_book.gpu.launch import Prepared
from matmul_book.gpu.matrix import DeviceArray

# An instruction, after any label, brace and predicate: its name, and its operands.
_INSTRUCTION = re.compile(r"(?:[\s{}]|[\w$]+:(?!:))*(?:@\S+\s+)?([a-z][\w.:]*)\s(.*)", re.DOTALL)
_NAME = re.compile(r"(?<![\w.])[%a-zA-Z_][\w$]*")
_PASSES_ON = re.compile(r"(ld\.param|mov|cvta?|add|sub|mad|mul|neg|selp|and|x?or|not|sh[lr])\.")
_ONLY_READS = re.compile(
    r"(ldu?|setp|prefetch|wmma\.load|cp\.async\.c[ag]|cp\.async\.bulk\.prefetch)\."
    r"|cp\.async\.bulk(\.tensor\.\dd)?\.shared::\w+\.global"
)


def written_arrays(prepared: Prepared) -> list[DeviceArray]:
    assert prepared.compiled
    sources = (prepared.sources[i] for i in _written_parameters(prepared.compiled))
    return [source for source in sources if isinstance(source, DeviceArray)]


@cache
def _written_parameters(compiled: Compiled) -> list[int]:
    """The positions of the parameters from which the address of a write could be computed."""
    ptx = re.sub(r"//.*|\.loc\s.*", "", compiled.report.ptx)
    entry = re.search(rf"\.entry\s+{re.escape(compiled.entry)}\s*\(([^)]*)\)[^{{]*", ptx)
    assert entry
    parameters = [_NAME.findall(declaration)[-1] for declaration in entry[1].split(",")]
    sources, suspects = defaultdict[str, list[str]](list), list[str]()
    for statement in ptx[entry.end() :].split(";"):
        found = _INSTRUCTION.fullmatch(statement)
        if found and _PASSES_ON.match(found[1]):
            results, operands = re.split(r",(?![^{]*})", found[2], maxsplit=1)
            for result in _NAME.findall(results):
                sources[result] += _NAME.findall(operands)
        elif not (found and _ONLY_READS.match(found[1])):
            suspects += _NAME.findall(statement)
    reached = set[str]()
    while suspects:
        if (name := suspects.pop()) not in reached:
            reached.add(name)
            suspects += sources[name]
    return [i for i, name in enumerate(parameters) if name in reached]
