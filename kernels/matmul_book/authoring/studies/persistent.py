"""The experiments behind the charts of V5 and V6. All use bfloat16, row-major."""

from itertools import product

from matmul_book.authoring.studies.study import Study, sweep, timeline_study
from matmul_book.benchmark.cases import Case
from matmul_book.ladder.versions import configure


def _depths() -> list[Case]:
    pairs = product((256, 512, 1024, 2048, 8192), ("v4", "v5", "v6"))
    return [Case(name, (8192, 8192, k), labels={"version": name}) for k, name in pairs]


def _cluster_sizes() -> list[Case]:
    """V6 with its own tiles, and with smaller ones, which ask L2 for more."""
    tiles = {"tile_m": 128, "tile_n": 256}, {"tile_m": 128, "tile_n": 128, "stages": 6}
    settings = [tile | {"cluster": size} for tile, size in product(tiles, (1, 2))]
    return [Case(configure("v6", **x), (4096, 4096, 4096), labels=x) for x in settings]


handovers = timeline_study(("v4", "v5"), (4096, 4096, 512), tiles=3)
persistence = Study(_depths, sweep)
cluster_sizes = Study(_cluster_sizes, sweep)
