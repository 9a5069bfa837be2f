"""`accuracy`: estimates each launch that was held out of the fit, and notes it beside its time."""

import math
from collections.abc import Mapping
from typing import Any

from matmul_book.authoring import workers
from matmul_book.authoring.studies.trials import trial_of
from matmul_book.benchmark import accuracy
from matmul_book.benchmark.accuracy import Compared
from matmul_book.benchmark.files import find_checkout, write_json
from matmul_book.benchmark.results import Rows, of_card
from matmul_book.running import estimate

# The H100 has no `held_out_launches`. These of the chapters' sweeps stand in, with their versions.
_SWEEPS = {
    "stages": "v2",
    "groups": "v3",
    "epilogue": None,
    "persistence": None,
    "cluster_sizes": "v6",
}
_SETTINGS = "tile_m", "tile_n", "stages", "group", "cluster"


def held_out() -> Rows:
    """Each has its `card`, its `microseconds`, and what `trial_of` takes."""
    rows = [row | {"card": "H200"} for row in of_card("H200").study("held_out_launches")]
    return rows + [
        {
            "card": "H100",
            "kernel": version or row["version"],
            "settings": {name: row[name] for name in _SETTINGS if name in row},
            "shape": row["shape"],
            "microseconds": round(2e-6 * math.prod(row["shape"]) / row["tflops"], 1),
        }
        for study, version in _SWEEPS.items()
        for row in of_card("H100").study(study)
    ]


def compare(row: Mapping[str, Any]) -> Compared:
    """The estimate is given the launch and nothing else, as a reader's is."""
    found = estimate(trial_of(row).launch, row["card"])
    facts = (row[key] for key in ("card", "kernel", "settings", "shape", "microseconds"))
    return Compared._make([*facts, float(f"{found.microseconds:.4g}"), found.limit])


def refresh() -> None:
    with workers.pool() as pool:
        write_json(find_checkout() / accuracy.FILE, list(pool.map(compare, held_out())))
    print(accuracy.accuracy_markdown(), accuracy.misses_markdown(), sep="\n\n")
