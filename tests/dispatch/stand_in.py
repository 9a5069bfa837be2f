"""A GPU that is really the host: its memory is NumPy's, and its driver notes each launch."""

import contextlib
import ctypes
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest

from matmul_book.dispatch import backends, padding, replay
from matmul_book.gpu import libraries
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.hardware import HOPPER
from matmul_book.layouts.strides import address_of, restrided
from matmul_book.ptx.launch import map_arrays
from matmul_book.simulator.run import run_blocks


@dataclass(eq=False, repr=False)
class There:
    """An array of a library like CuPy."""

    numbers: np.ndarray
    stream: int = 7
    device: int = 0
    writes: int = 0
    shape: tuple = field(init=False)

    def __post_init__(self):
        self.shape = self.numbers.shape

    def __getitem__(self, index):
        return replace(self, numbers=self.numbers[index])


There.__module__ = "cupy"  # whose insides no walk looks into


class Library:
    name = "stand-in"
    to_numpy = ".numbers"

    def view(self, name, x):
        return libraries._view(x, address_of(x.numbers), x.numbers.strides, x.numbers.dtype)

    def pointer(self, x):
        return address_of(x.numbers)

    def signature(self, x):
        return x.shape, x.numbers.strides, x.numbers.dtype, x.device, x.stream

    def device(self, x):
        return x.device

    def stream(self, x):
        return x.stream

    def maker(self, like, shape, dtype):
        return lambda like: There(np.zeros(shape, dtype))

    def restrided(self, x, shape, strides):
        return There(restrided(x.numbers, shape, strides))

    def note_write(self, x):
        x.writes += 1

    def scratch(self, like, nbytes):
        pytest.fail("it took a workspace")


class PyTorch(libraries._PyTorch):
    """Takes tensors on the CPU for the GPU's."""

    is_on_gpu = staticmethod(lambda x: True)
    device = stream = staticmethod(lambda x: 0)


def write_address(tensor_map, address):
    """In place of encoding a map."""
    ctypes.c_uint64.from_address(tensor_map.address).value = address
    return (0,)


def words_of(prepared):
    """The parameters as the driver would read them, through their table. A map's is its address."""
    kinds = [type(x) if hasattr(x, "value") else ctypes.c_uint64 for x in prepared.parameters]
    found = [kind.from_address(at) for kind, at in zip(kinds, prepared.table, strict=True)]
    return [x.raw[:-1] if isinstance(x, ctypes.Array) else x.value for x in found]


def simulate(prepared):
    """Run its launch, with the addresses and the lone numbers that the parameters have now."""
    from matmul_book.gpu import driver

    pairs = list(zip(prepared.parameters, words_of(prepared), strict=True))
    addresses = (word for x, word in pairs if isinstance(x, driver.Pointer | driver.TensorMap))
    numbers = (word for _, word in pairs if isinstance(word, bytes))

    def on_host(name, x):
        return restrided(
            anchor := np.empty(1), x.shape, x.strides, next(addresses) - address_of(anchor), x.dtype
        )

    args = [
        np.frombuffer(next(numbers), type(x))[0]
        if np.isscalar(x)
        else map_arrays("", x, on_host, on_host)
        for x in prepared.launch.args
    ]
    run_blocks(replace(prepared.launch, args=tuple(args)))


def install(monkeypatch):
    """Notes what the driver is asked to do. It runs the kernels only if `runs` is set."""
    from matmul_book.gpu import driver, launch

    seen = SimpleNamespace(launches=[], orders=[], copies=[], mended=[], plans=0, runs=False)
    make = launch._prepared

    def prepared(given, *rest):
        def bare(name, x):
            return DeviceArray(x.pointer, x.shape, x.strides, x.dtype)

        made = make(given, *rest)
        made.launch = replace(given, args=map_arrays("", given.args, bare, bare))
        seen.plans += 1
        return made

    def start(prepared, stream):
        seen.launches.append((prepared.ordinal, stream, set(words_of(prepared))))
        seen.mended += [x for x in prepared.parameters if getattr(x, "mended", False)]
        if seen.runs:
            simulate(prepared)

    for module in backends, padding:
        monkeypatch.setattr(module, "find_gpu", lambda i: Gpu(i, "H100", HOPPER, 132, 50 << 20))
    monkeypatch.setitem(libraries._BY_CLASS, There, Library())
    monkeypatch.setattr(replay, "known", {})
    monkeypatch.setattr(driver, "using", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(driver.TensorMap, "_write", write_address)
    monkeypatch.setattr(driver, "copy", lambda *arguments: seen.copies.append(arguments))
    monkeypatch.setattr(driver, "order_after", lambda _, *pair: seen.orders.append(pair))
    monkeypatch.setattr(launch, "_loaded", lambda compiled, _: compiled)
    monkeypatch.setattr(launch, "_prepared", prepared)
    monkeypatch.setattr(launch.Prepared, "start", start)
    return seen
