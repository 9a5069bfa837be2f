"""The Python that the site runs in a web worker, round the unchanged package."""

ADVICE = (
    "The page has the book's package, NumPy, and a stand-in for numba.cuda. For more, use Jupyter."
)
