"""Benchmark results, and the JSON files that hold them."""

import contextlib
import json
import math
import re
import statistics
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from matmul_book.benchmark.cases import Shape as Shape
from matmul_book.benchmark.files import PACKAGE, find_checkout, write_json
from matmul_book.benchmark.fingerprint import SUITE, TUNED, is_current

FORMAT = 1
CUBLAS, TRITON = "cuBLAS", "Triton"
BARE, FED = "mma.sync alone", "with ldmatrix"  # the two loops in the study `mma_ceiling`
REGIMES = ("burst", "sustained")
FOLDER = Path("book", "results")
RECORDED = FOLDER / "recorded.json"

# Rows of the study `leads` that stored files have under another name.
_RENAMED_LEADS = {"tiles in turns": "ping-pong", "late stores": "deferred stores"}

Rows = list[dict[str, Any]]

SUITE_SHAPES: tuple[Shape, ...] = (
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (3072, 3072, 3072),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (2048, 50304, 768),
    (8192, 8192, 512),
    (16, 8192, 8192),
    (128, 14336, 4096),
    (4352, 4352, 4096),
    (5000, 3000, 2000),
    (512, 512, 32768),
)
UNALIGNED_SHAPES: tuple[Shape, ...] = ((4095, 4095, 4095), (2048, 50257, 768))  # not in the mean


@dataclass(frozen=True)
class Measurement:
    """One contender on one problem. `burst` and `sustained` hold every sample, in TFLOP/s.

    `sustained` is empty where that regime was not run.
    """

    contender: str
    shape: Shape  # M, N, K
    dtype: str
    b_order: str  # "C" for B stored (K, N); "F" for B stored (N, K)
    burst: tuple[float, ...]
    sustained: tuple[float, ...]

    def median(self, regime: str = "burst") -> float:
        return float(statistics.median(self._samples(regime)))

    def spread(self, regime: str = "burst") -> float:
        """Half the distance between the quartiles, as a share of the median."""
        low, _, high = statistics.quantiles(self._samples(regime), method="inclusive")
        return float((high - low) / 2 / self.median(regime))

    def _samples(self, regime: str) -> tuple[float, ...]:
        if regime not in REGIMES:
            raise ValueError(f"unknown regime {regime!r}; choose from {', '.join(REGIMES)}")
        if not (samples := getattr(self, regime)):
            raise ValueError(
                f"{self.contender} has no {regime} samples at {name_shape(self.shape)}"
            )
        return samples


class _ByContender(dict[str, Measurement]):
    """One problem's measurements. Asking for a contender that did not run says which did."""

    def __missing__(self, name: str) -> Measurement:
        raise ValueError(f"these results have no {name} on this problem, only {', '.join(self)}")


@dataclass(frozen=True)
class Results:
    """One run of the benchmark, on one card."""

    date: str
    card: str
    libraries: dict[str, str]
    method: dict[str, Any]
    fingerprints: dict[str, str]
    measurements: tuple[Measurement, ...]
    studies: dict[str, Rows] = field(default_factory=dict)
    suite: tuple[Measurement, ...] = ()

    @property
    def file_name(self) -> str:
        """A name for a file of this run alone."""
        return _file_name(f"{self.card} {self.date[:19]}")

    def of_suite(self) -> "Results":
        """The same run, with the suite's measurements in place of the ladder's."""
        if not self.suite:
            raise ValueError("these results have no suite: `bench --suite` and `record` run it")
        return replace(self, measurements=self.suite)

    def suite_ratios(self, b_order: str = "C", contender: str = TUNED) -> dict[Shape, float]:
        """Burst speed over cuBLAS's, on each of the suite's aligned shapes."""
        suite = self.of_suite()
        return {shape: suite.ratio(contender, shape, b_order) for shape in SUITE_SHAPES}

    def suite_mean(self, b_order: str = "C", contender: str = TUNED) -> float:
        """The geometric mean of those ratios."""
        return statistics.geometric_mean(self.suite_ratios(b_order, contender).values())

    def layer_ratios(self, alone: bool = False) -> dict[Shape, float]:
        """The default path's speed over cuBLAS's on the models' layers: back to back, or alone."""
        way = "_alone" if alone else ""
        return {
            tuple(row["shape"]): row[f"cublas{way}"] / row[f"tuned{way}"]
            for row in self.study("layers")
        }

    def study(self, name: str) -> Rows:
        """The rows of one of the chapters' experiments."""
        if name not in self.studies:
            raise ValueError(f"these results have no study {name!r}: `record` runs the studies")
        return self.studies[name]

    def problems(self) -> list[tuple[Shape, str]]:
        """Each (shape, order of B) that was measured."""
        return list(dict.fromkeys((m.shape, m.b_order) for m in self.measurements))

    def on(self, shape: Shape, b_order: str = "C") -> dict[str, Measurement]:
        """One problem's measurements, by contender."""
        if np.shape(shape) != (3,):
            raise ValueError(f"a shape is three numbers, (M, N, K), not {shape!r}")
        problem = tuple(shape), b_order
        found = _ByContender(
            (m.contender, m) for m in self.measurements if (m.shape, m.b_order) == problem
        )
        if not found:
            raise ValueError(f"these results have no {name_shape(shape)} with B in order {b_order}")
        return found

    def ratio(self, version: str, shape: Shape, b_order: str = "C", regime: str = "burst") -> float:
        """A version's median speed over cuBLAS's, on the same problem in the same run."""
        found = self.on(shape, b_order)
        return found[version].median(regime) / found[CUBLAS].median(regime)

    def outdated(self) -> list[str]:
        """The versions and studies whose kernels have changed since they were measured."""
        return [name for name, digest in self.fingerprints.items() if not is_current(name, digest)]

    def warning(self, versions: list[str] | None = None) -> str | None:
        """What a page that shows these versions or studies has to say about them, if anything."""
        names = self.outdated() + [name for name in self.studies if name not in self.fingerprints]
        if versions is not None:
            shown = [*versions, SUITE] if TUNED in versions else versions
            names = [name for name in names if name in shown]
        return stale_warning(names)

    def save(self, path: str | Path, replace: bool = False) -> None:
        """Write the whole file or nothing. An existing one stays, unless `replace`."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_json(Path(path), {"format": FORMAT} | asdict(self), replace)


def load(path: str | Path | None = None) -> Results:
    """Read a results file. With no path, the one that the book shows."""
    path = home() / RECORDED if path is None else Path(path)
    try:
        data = json.loads(path.read_bytes())
        version = data["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a results file: {error}") from None
    if version != FORMAT:
        raise ValueError(f"{path} has format {version!r}, and this release reads format {FORMAT}")
    try:
        return Results(
            str(data["date"]),
            str(data["card"]),
            dict(data["libraries"]),
            dict(data["method"]),
            dict(data["fingerprints"]),
            tuple(map(_measurement, data["measurements"])),
            {name: list(map(_row, rows)) for name, rows in dict(data["studies"]).items()},
            tuple(map(_measurement, data.get("suite", ()))),
        )
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it has no {error}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def recorded(root: Path | None = None) -> dict[str, Results]:
    """The book's results for each model of card. Those that the chapters show come first."""
    return of_each_card((root or home()) / RECORDED)


def of_each_card(main: Path) -> dict[str, Results]:
    """What is in a main file, and in those that `file_for` has put beside it."""
    paths = [main, *sorted(main.parent.glob(f"{main.stem}-*.json"))]
    return {found.card: found for found in map(load, paths)}


def of_card(name: str) -> Results:
    """The book's results for the card that has this in its name, such as "H100"."""
    cards = recorded()
    matches = [found for card, found in cards.items() if name.lower() in card.lower()]
    if len(matches) != 1:
        raise ValueError(f"{name!r} must match just one of the recorded cards: {', '.join(cards)}")
    return matches[0]


def _file_name(words: str) -> str:
    return re.sub(r"\W+", "-", words.lower()) + ".json"


def file_for(main: Path, card: str) -> Path:
    """One card has the main file, and any other a file beside it."""
    with contextlib.suppress(FileNotFoundError):
        if load(main).card != card:
            return main.with_name(_file_name(f"{main.stem} {card}"))
    return main


def _row(data: dict[str, Any]) -> dict[str, Any]:
    row = dict(data)
    if row.get("lead") in _RENAMED_LEADS:
        row["lead"] = _RENAMED_LEADS[row["lead"]]
    return row


def _measurement(data: dict[str, Any]) -> Measurement:
    m, n, k = map(int, data["shape"])
    samples = [tuple(map(float, data[regime])) for regime in REGIMES]
    run = samples if samples[1] else samples[:1]
    if not all(len(some) >= 2 and all(0 < x < math.inf for x in some) for some in run):
        raise ValueError(f"{data['contender']} needs two or more positive samples in each regime")
    return Measurement(str(data["contender"]), (m, n, k), data["dtype"], data["b_order"], *samples)


def name_shape(shape: Shape) -> str:
    return f"{shape[0]}³" if len(set(shape)) == 1 else "×".join(map(str, shape))


def name_order(b_order: str) -> str:
    return "B row-major" if b_order == "C" else "B column-major"


def home() -> Path:
    """The folder that has `RECORDED`: a checkout, or else the package, whose wheel has a copy."""
    try:
        return find_checkout()
    except FileNotFoundError:
        return PACKAGE


def stale_warning(names: list[str]) -> str | None:
    if not names:
        return None
    return (
        f"These results are older than the code: {', '.join(names)} changed after they were "
        "measured. To renew them, run the record command on a Hopper GPU."
    )
