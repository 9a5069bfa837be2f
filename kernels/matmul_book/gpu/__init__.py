"""The GPU back end: all that knows llvmlite, Numba's internals or the CUDA driver.

Importing this package needs none of them. `probe` says which are here; the other modules are
imported only once it has said so.
"""

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda reads it at its first compile; NumPy 2.5 dropped it

    def _row_stack(arrays):  # type: ignore[no-untyped-def]
        return np.vstack(arrays)

    vars(np)["row_stack"] = _row_stack
