"""`blackwell`: tries B1 to B5, and the simulator's tcgen05, on a card that has it."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from matmul_book.benchmark.bench import bench
from matmul_book.benchmark.tables import print_problem
from matmul_book.checking import check
from matmul_book.checking.tcgen05_probes import PROBES
from matmul_book.dispatch import backends
from matmul_book.dispatch.gemm.api import matmul
from matmul_book.errors import Unavailable
from matmul_book.ladder.versions import VERSIONS
from matmul_book.layouts.dtypes import HALVES
from matmul_book.layouts.hardware import BLACKWELL
from matmul_book.running import run, simulate

RUNGS = [name for name, version in VERSIONS.items() if version.needs.has_tcgen05]
# Ragged edges and laps of the ring; then enough tiles for B5 to use each accumulator again.
SHAPES = (136, 72, 328), (4200, 4360, 136)
FORMAT = 1


def blackwell(out: Path) -> None:
    """Record the probes, check the rungs and time them. A wait that would hang is an error."""
    gpu = backends.gpu_with(BLACKWELL)
    if out.exists():
        raise FileExistsError(f"{out} exists already: name another folder with --out")
    recorded: dict[str, Any] = {"format": FORMAT, "card": gpu.name}
    for name, probe in PROBES.items():
        launch, recorded[name] = probe()
        run(launch, backend="gpu", debug=True)
    out.mkdir(parents=True)
    np.savez_compressed(out / "tcgen05.npz", **recorded)
    print(f"{len(PROBES)} probes from the {gpu.name} are in {out / 'tcgen05.npz'}")

    faults = [f"probe {name} differs from the simulator" for name in disagreements(recorded)]
    for name in RUNGS:
        fault = _first_fault(name)
        print(f"{name}: {'wrong' if fault else 'right'}", flush=True)
        faults += [fault] if fault else []
    if faults:
        raise AssertionError("\n".join(["nothing was timed, because:", *faults]))

    try:
        results = bench([*RUNGS, None], each=print_problem)
    except Unavailable as error:
        print(f"Nothing was timed: {error}")
        return
    results.save(out / "results.json")
    print(f"The timings are in {out / 'results.json'}")


def disagreements(recorded: Mapping[str, Any]) -> list[str]:
    """The probes whose recorded output is not the simulator's, bit for bit."""
    if recorded["format"] != FORMAT:
        raise ValueError(f"these probes are in format {recorded['format']}, not {FORMAT}")
    found = []
    for name, probe in PROBES.items():
        launch, output = probe()
        simulate(launch)
        if output.tobytes() != recorded[name].tobytes():
            found.append(name)
    return found


def _first_fault(name: str) -> str | None:
    rng = np.random.default_rng(0)
    for (m, n, k), dtype, orders in product(SHAPES, HALVES, ("CC", "CF", "FC", "FF")):
        a, b = (
            rng.normal(size=shape).astype(dtype, order)  # type: ignore[call-overload]
            for shape, order in zip(((m, k), (k, n)), orders, strict=True)
        )
        try:
            for debug in True, False:  # first under the watchdog, then as it will be timed
                check(matmul(a, b, version=name, backend="gpu", debug=debug), a, b)
        except AssertionError as error:
            return f"{name} at {m}×{n}×{k} in {dtype}, orders {orders}: {error}"
    return None
