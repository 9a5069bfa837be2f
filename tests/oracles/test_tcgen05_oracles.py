"""Blackwell's descriptors and layouts against CuTe's and Gluon's. record.py makes the data.

The assembler takes any number for a descriptor, so this is the only check that they have had.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.layouts.descriptors import InstructionDescriptor, operand_addresses
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.tensor_memory import (
    LOAD_REGISTERS,
    first_lane,
    lane_of_row,
    load_position,
    operand_descriptors,
    tmem_address,
)
from matmul_book.layouts.tiles import TileLayout
from matmul_book.ptx import tcgen05
from matmul_book.simulator.machine.thread import Thread

LINES = Path(__file__).with_name("tcgen05.jsonl").read_text().splitlines()
LEADING = 0x3FFF << 16


def each(kind, count):
    facts = [fact for fact in map(json.loads, LINES) if fact["is"] == kind]
    assert len(facts) == count
    return pytest.mark.parametrize("fact", facts)


@each("product", 24)
def test_a_kernel_issues_the_descriptors_that_gluon_does(fact, monkeypatch):
    """They are taken from B1 as it runs, less each tile's address."""
    issued, issue = [], Thread.execute

    def noting(thread, instruction, args):
        if instruction is tcgen05.tcgen05_mma.instruction:
            issued.append(args[1:4])
        if instruction is tcgen05.tcgen05_commit.instruction:
            raise mb.Deadlock("that is all that is needed")
        return issue(thread, instruction, args)

    monkeypatch.setattr(Thread, "execute", noting)
    m, n, k = fact["tile"]
    version = mb.configure("b1", tile_m=m, tile_n=n, tile_k=k)
    a, b, c = (np.zeros((8, 8), fact["dtype"], order) for order in fact["orders"] + "C")
    with pytest.raises(mb.Deadlock, match="all that is needed"):
        mb.simulate(version.launch(a, b, c), checks=False)
    at_a, at_b = (bits & 0x3FFF for bits in issued[0][:2])
    assert [[hex(x - at_a), hex(y - at_b), hex(z)] for x, y, z in issued] == fact["steps"]


@each("operand", 10)
def test_a_tile_is_laid_out_and_described_as_in_cute(fact):
    shape, k_major = (fact["size"], fact["k"]), fact["k_major"]
    layout = TileLayout.of(shape, mb.bfloat16, "C" if k_major else "F", fact["swizzle"] or None)
    assert layout.swizzle == fact["swizzle"]
    addresses = layout.offset(*np.indices(shape))
    digest = hashlib.sha256(repr(addresses.ravel().tolist()).encode()).hexdigest()
    assert digest.startswith(fact["addresses"])
    ours, theirs = operand_descriptors(layout, k_axis=1), int(fact["first"], 16)
    assert ours[0] == (theirs & ~LEADING if k_major else theirs)  # which K-major tiles ignore
    read = [operand_addresses(bits, shape[0], 16, 2, k_major) for bits in ours]
    np.testing.assert_array_equal(np.hstack(read), addresses)


@each("instruction", 16)
def test_an_instruction_descriptor_is_cutes(fact):
    majors = fact["a_k_major"], fact["b_k_major"]
    ours = InstructionDescriptor(fact["m"], fact["n"], np.dtype(fact["dtype"]), *majors)
    assert ours.encode() == int(fact["bits"], 16)
    assert InstructionDescriptor.decode(int(fact["bits"], 16)) == ours


@each("accumulator", 2)
def test_an_accumulator_lies_where_cute_puts_it(fact):
    m, n = len(fact["rows"]), len(fact["columns"])
    assert [tmem_address(lane_of_row(row, m), 0) for row in range(m)] == fact["rows"]
    assert [tmem_address(0, column) for column in range(n)] == fact["columns"]


@each("load", 4)
def test_a_load_fills_the_registers_that_cute_says(fact):
    places = load_position(fact["shape"], *np.indices((WARP, 8)))
    assert tmem_address(*places).ravel().tolist() == fact["addresses"]


@each("registers", 7)
def test_a_load_brings_the_elements_that_gluon_says(fact):
    count = 4 * LOAD_REGISTERS[fact["shape"]]
    warp, thread, register = numbers = np.indices((4, WARP, count))
    element = np.zeros((*warp.shape, 2), int)
    for name, number in zip(("warp", "thread", "register"), numbers, strict=True):
        for bit, step in enumerate(fact[name]):
            element ^= np.multiply.outer(number >> bit & 1, step)
    lane, column = load_position(fact["shape"], thread, register)
    in_lane = lane_of_row(element[..., 0], fact["m"])
    np.testing.assert_array_equal(first_lane(WARP * warp) + lane, in_lane)
    np.testing.assert_array_equal(column, element[..., 1])
