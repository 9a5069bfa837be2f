"""Results as text."""

from matmul_book.benchmark.results import CUBLAS, REGIMES, Measurement, name_order, name_shape


def problem_table(measurements: list[Measurement]) -> str:
    """One problem: each contender's median TFLOP/s, its spread, and its ratio to cuBLAS."""
    first = measurements[0]
    peer = next(m for m in measurements if m.contender == CUBLAS)
    width = max(len(m.contender) for m in measurements) + 2
    rows = [
        f"{name_shape(first.shape)}, {first.dtype}, {name_order(first.b_order)}",
        " " * width + "".join(f"{f'{regime} TFLOP/s':>20}{'ratio':>7}" for regime in REGIMES),
    ]
    for m in measurements:
        cells = (
            f"{f'{m.median(r):.1f} ±{m.spread(r):.1%}':>20}{m.median(r) / peer.median(r):7.3f}"
            for r in REGIMES
        )
        rows.append(f"{m.contender:{width}}{''.join(cells)}")
    return "\n".join(rows)
