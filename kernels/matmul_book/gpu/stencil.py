"""A launch with its sizes left open, which is much quicker to fill in than a new one is to plan."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from matmul_book.gpu import driver
from matmul_book.gpu.compiler.tracing.structure import Address
from matmul_book.gpu.launch import Placeholder, Prepared, Scalar, outline
from matmul_book.gpu.matrix import Owner
from matmul_book.gpu.probe import Gpu
from matmul_book.gpu.replay import Uses
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.part import Part

_INTEGERS = ctypes.c_uint32, ctypes.c_uint64


class Filling(NamedTuple):
    """What a stencil lacks, but for its arrays' sizes."""

    grid: tuple[int, ...]
    cluster: int = 1
    numbers: Any = (ctypes.c_uint64 * 0)()  # for the launch's last parameters: see `packed`
    boxes: Sequence[tuple[int, int]] = ()  # for its first tensor maps
    promotion: int | None = None  # for the same


def packed(part: Any) -> Any:
    """The parameters of a part that holds only integers. The narrow ones are read in part."""
    numbers = _integers(vars(part).values(), [])
    return (ctypes.c_uint64 * len(numbers))(*numbers)


def _integers(values: Iterable[Any], found: list[int]) -> list[int]:
    """The leaves that `structure.flatten` would give, without the time for their structure."""
    for value in values:
        if isinstance(value, int):
            found.append(value)
        elif isinstance(value, tuple | Part):
            _integers(value if isinstance(value, tuple) else vars(value).values(), found)
    return found


class Stencil:
    """Made from a launch on stand-ins, in which some sizes are `marks` that nothing else equals.

    `bases` gives each stand-in's place among the call's arrays, and its address. `numbers` are as
    for `Replay.of`. The launch's `last` parameters are always given afresh.
    """

    def __init__(
        self,
        launch: Launch,
        gpu: Gpu,
        bases: dict[Owner, tuple[int, int]],
        marks: set[int],
        numbers: tuple[Any, ...],
        last: int = 0,
    ) -> None:
        scalars = list[Scalar]()
        self._outline = outline(launch, gpu, scalars)
        self._first_afresh = len(self._outline.parameters) - last
        numbered = {id(p): i for p, x in scalars for i, y in enumerate(numbers) if x is y}
        self._pointers: list[tuple[int, Any, int, int]] = []  # place, encoding, array and offset
        self._sizes: list[tuple[int, Any, int]] = []  # place, type and mark
        self._scalars: list[tuple[int, Any, int]] = []  # place, type and which number
        for place, parameter in enumerate(self._outline.parameters[: self._first_afresh]):
            if isinstance(parameter, Placeholder):
                leaf = parameter.leaf
                view: Any = leaf.array if isinstance(leaf, Address) else leaf.lines
                encoding = None if isinstance(leaf, Address) else driver.encoding(leaf)
                i, start = bases[view.owner]
                self._pointers += [(place, encoding, i, view.pointer - start)]
            elif id(parameter) in numbered:
                self._scalars += [(place, type(parameter), numbered[id(parameter)])]
            elif isinstance(parameter, _INTEGERS) and parameter.value in marks:
                self._sizes += [(place, type(parameter), parameter.value)]

    def fill(
        self,
        filling: Filling,
        sizes: dict[int, int],
        somewhere: int,
        uses: Uses,
        scalars: list[tuple[Any, int]],
    ) -> Prepared:
        """`sizes` has a value for each mark. It adds to `uses` and `scalars`, for a `Replay`.

        That will write the addresses. Until then the tensor maps have `somewhere`, on the GPU.
        """
        old, boxes = self._outline, list(filling.boxes)
        table = type(old.table).from_buffer_copy(old.table)
        start, kept = ctypes.addressof(filling.numbers), [old, filling.numbers]
        table[self._first_afresh :] = range(start, start + ctypes.sizeof(filling.numbers), 8)

        def put(place: int, parameter: Any) -> Any:
            table[place] = driver.address_of_parameter(parameter)
            kept.append(parameter)
            return parameter

        for place, encoding, array, offset in self._pointers:
            pointer = ctypes.c_uint64()
            if encoding:
                box = boxes.pop(0) if boxes else None
                encoding = driver.reshaped(encoding, somewhere, sizes, box, filling.promotion)
                pointer = driver.encode_on(old.ordinal, encoding)
            uses[array].append((put(place, pointer), offset))
        for place, kind, mark in self._sizes:
            put(place, kind(sizes[mark]))
        scalars += [(put(place, kind()), which) for place, kind, which in self._scalars]
        sides, shared = filling.grid + old.sides[3:], old.dynamic_shared
        return Prepared(
            old.ordinal, old.function, sides, shared, filling.cluster, old.overlap, kept, table
        )
