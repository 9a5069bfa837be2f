"""Runs a launch whose arguments are NumPy arrays, by mirroring their memory on the GPU."""

from dataclasses import replace
from typing import Any

import numpy as np

from matmul_book.gpu import driver
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.structure import flatten, rebuild
from matmul_book.gpu.workspace import Workspace
from matmul_book.layouts.strides import address_of, is_aligned, span
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.part import Part
from matmul_book.ptx.tensor_map import MapFields

_ALIGNMENT = 16  # all that NumPy promises; an array that has it lands on a multiple of 256


def run_mirrored(launch: Launch, workspace: Workspace) -> None:
    """Views keep their strides and alignment, and views of one buffer still share it."""
    arrays: list[Any] = []
    for value in launch.args:
        _map_arrays(value, lambda array: arrays.append(array) or array)  # type: ignore[func-returns-value]
    if not all(map(is_aligned, arrays)):
        raise ValueError("an array's elements are not aligned to their size: pass a copy")
    with driver.using(workspace.gpu.ordinal):
        mirrors = [_Mirror(first, end, workspace) for first, end in _merged(arrays)]

        def on_gpu(array: Any) -> DeviceArray:
            start = address_of(array)
            shift = next(m.shift for m in mirrors if m.first <= start <= m.end)
            return DeviceArray(start + shift, array.shape, array.strides, array.dtype)

        workspace.run(replace(launch, args=tuple(_map_arrays(x, on_gpu) for x in launch.args)))
        driver.synchronize(workspace.stream)
        for array in arrays:
            if array.flags.writeable:
                first, end = span(array)
                driver.copy(first, span(on_gpu(array))[0], end - first, workspace.stream)


class _Mirror:
    def __init__(self, first: int, end: int, workspace: Workspace) -> None:
        self.first, self.end = first, end
        self.memory = driver.Allocation(workspace.gpu.ordinal, end - first + 4 * _ALIGNMENT)
        self.shift = self.memory.pointer + first % _ALIGNMENT - first
        driver.copy(first + self.shift, first, end - first, workspace.stream)


def _merged(arrays: list[Any]) -> list[list[int]]:
    spans: list[list[int]] = []
    for first, end in sorted(map(span, arrays)):
        if spans and first <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([first, end])
    return spans


def _map_arrays(value: Any, change: Any) -> Any:
    """`value`, with `change` applied to it or to the matrices of the tensor maps in it."""
    if isinstance(value, np.ndarray):
        return change(value)
    if not isinstance(value, Part):
        return value
    leaves: list[Any] = []
    structure = flatten(value, leaves)
    changed = (replace(x, lines=change(x.lines)) if isinstance(x, MapFields) else x for x in leaves)
    return rebuild(structure, changed)
