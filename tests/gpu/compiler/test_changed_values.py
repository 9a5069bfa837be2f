"""A launch is compiled with the values that its globals have at that time, as it is simulated."""

import re
import sys
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.gpu.compiler import cache
from matmul_book.layouts.dtypes import FLOAT32
from matmul_book.parts import Part, part
from matmul_book.ptx.user_function import UserFunction

pytestmark = pytest.mark.compiler

DIRECT = IN_DEVICE_FUNCTION = IN_PART = IN_PROPERTY = 0
settings = ModuleType("settings")
x = np.zeros(1)  # not what `cuda.threadIdx.x` reads


@cuda.jit(device=True)
def device_function():
    return IN_DEVICE_FUNCTION


@part
def readers_part():
    return IN_PART


@dataclass(frozen=True)
class Config:
    @property
    def size(self):
        return IN_PROPERTY


def stored(launch):
    """The one number that the kernel stores, by the simulator and by the PTX."""
    mb.simulate(launch)
    numbers = re.findall(r"\b7\d{4}\b", mb.compile_report(launch).ptx.partition(".entry")[2])
    return [launch.args[0][0], *map(int, numbers)]


def test_each_kind_of_change_reaches_both_back_ends(monkeypatch):
    table, sizes, enclosed = np.zeros(2, np.int64), {"m": [0]}, 70_000
    settings.value = 0

    @cuda.jit
    def kernel(g_out, cfg):
        total = DIRECT + device_function() + readers_part() + cfg.size + enclosed
        g_out[cuda.threadIdx.x] = total + settings.value + table[1] + sizes["m"][0]

    launch, me = mb.Launch(kernel, 1, 1, (np.zeros(1, np.int32), Config())), sys.modules[__name__]
    assert stored(launch) == [70_000] * 2
    for count, name in enumerate(["DIRECT", "IN_DEVICE_FUNCTION", "IN_PART", "IN_PROPERTY"], 1):
        monkeypatch.setattr(me, name, 1)
        assert stored(launch) == [70_000 + count] * 2
    enclosed += 10
    assert stored(launch) == [70_014] * 2
    settings.value = 20
    assert stored(launch) == [70_034] * 2
    table[1] = 100
    assert stored(launch) == [70_134] * 2
    sizes["m"][0] = 200
    assert stored(launch) == [70_334] * 2
    monkeypatch.setattr(me, "device_function", cuda.jit(device=True)(lambda: 1001))
    assert stored(launch) == [71_334] * 2


def test_a_device_function_is_compiled_again_and_a_kernel_only_for_new_values(monkeypatch):
    @cuda.jit
    def kernel(g_out):
        g_out[cuda.threadIdx.x] = device_function()

    launch, reports = mb.Launch(kernel, 1, 1, (np.zeros(1, np.int32),)), []
    for text in "70001", "70002", "70001":
        monkeypatch.setitem(globals(), "IN_DEVICE_FUNCTION", int(text))
        x[0] += 1
        assert stored(launch) == [int(text)] * 2
        reports.append(mb.compile_report(launch))
    assert reports[2].ptx is reports[0].ptx


class Activated(Part):
    def __init__(self, function):
        self.function = function

    def of(self, number):
        return self.function(number, FLOAT32)


def test_an_activation_is_compiled_with_the_values_that_it_was_named_by():
    @cuda.jit
    def kernel(g_out, activated):
        g_out[0] = activated.of(0)

    @cuda.jit(device=True)
    def helper():
        return table[0] + settings.value

    table, offset, settings.value = np.array([100]), 70_000, 20
    early = UserFunction.of(lambda x: offset + helper())
    table[0], offset, settings.value = 300, 71_000, 40
    assert (
        stored(mb.Launch(kernel, 1, 1, (np.zeros(1, np.int32), Activated(early)))) == [70_120] * 2
    )


@pytest.mark.parametrize("in_part", [False, True])
def test_a_change_while_compiling_reaches_no_other_launch(in_part, monkeypatch, tmp_path):
    from matmul_book.gpu.compiler import compile as compiling

    value, usual = 70_001, compiling._compile
    read = (part if in_part else cuda.jit(device=True))(lambda: value)

    @cuda.jit
    def kernel(g_out):
        g_out[0] = read()

    def interrupted(*args):
        nonlocal value
        value = 70_002
        return usual(*args)

    launch = mb.Launch(kernel, 1, 1, (np.zeros(1, np.int32),))
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "_compile", interrupted)
        assert ("70002" if in_part else "70001") in mb.compile_report(launch).ptx
    value = 70_001
    assert stored(launch) == [70_001] * 2


def test_settings_that_are_equal_but_not_the_same_are_compiled_apart():
    @dataclass(frozen=True)
    class Hidden:
        size: int = field(compare=False, repr=False)

    @cuda.jit
    def kernel(g_out, cfg):
        g_out[0] = cfg.size

    for size in 70_001, 70_002:
        assert stored(mb.Launch(kernel, 1, 1, (np.zeros(1, np.int32), Hidden(size)))) == [size] * 2
