"""What a measurement runs, as data: it can be timed on a GPU, or planned without one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from matmul_book.dispatch import repacking
from matmul_book.dispatch.gemm import plan
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general.problem import Problem
from matmul_book.general.tuning import Choice
from matmul_book.gpu.probe import Gpu
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS, HOPPER, Architecture
from matmul_book.ptx.launch import Launch

Shape = tuple[int, int, int]  # M, N, K


@dataclass(frozen=True)
class Case:
    """One call of `matmul` or `gemm`, with the result row-major.

    Attributes:
        version: As for `matmul`. None is the default path.
        b_order: "C" for B stored (K, N); "F" for B stored (N, K).
        batch: The arrays' dimensions before the last two.
        bias: Whether a number is added to each column.
        scales: Whether each row of A and each column of B has a scale.
        options: The other keyword arguments of `gemm`.
        labels: What a study's row says about this case.
        a_order: "C" for A stored (M, K); "F" for A stored (K, M).
        beta: Unless it is 0, the call adds to this multiple of a `c`.
    """

    version: str | Version | Choice | None
    shape: Shape
    b_order: str = "C"
    dtype: str = "bfloat16"
    batch: tuple[int, ...] = ()
    bias: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    arch: Architecture = HOPPER
    labels: Mapping[str, Any] = field(default_factory=dict)
    scales: bool = False
    a_order: str = "C"
    beta: float = 0

    def problem(self) -> Problem:
        """The call, on arrays that are never touched."""
        m, n, k = self.shape

        def matrix(rows: int, cols: int, order: str) -> Any:
            if order == "F":
                return matrix(cols, rows, "C").mT
            return np.empty((*self.batch, rows, cols), self.dtype)

        a, b = matrix(m, k, self.a_order), matrix(k, n, self.b_order)
        bias = np.empty(n, self.dtype) if self.bias else None
        sides = {"scale_a": (m, 1), "scale_b": (1, n)} if self.scales else {}
        scales: dict[str, Any] = {name: np.empty(side, np.float32) for name, side in sides.items()}
        c = matrix(m, n, "C") if self.beta else None
        terms = {"c": c, "bias": bias, "beta": self.beta, **scales}
        return Request.of(a, b, **terms, **self.options).with_result()[0]

    def launches(self) -> list[Launch]:
        """What the call starts on a card the size of an H100."""
        from matmul_book.gpu.workspace import NotingWorkspace

        problem = self.problem()
        wanted = configure(self.version) if isinstance(self.version, str) else self.version
        space = NotingWorkspace(Gpu(0, "", self.arch, H100_MULTIPROCESSORS, 0))
        repacking.multiply(space, plan.family_on(self.arch, problem, wanted), problem)
        return space.launches


@dataclass(frozen=True)
class Bare:
    """A launch that no call of `matmul` makes, such as a kernel with clock readings in it."""

    launch: Launch
    arch: Architecture = HOPPER

    def launches(self) -> list[Launch]:
        return [self.launch]


def stored_choice(row: Mapping[str, Any]) -> Choice:
    """The choice in a row of results, which may have settings that are not `Choice`'s."""
    return Choice(**{name: x for name, x in row["choice"].items() if name in vars(Choice())})
