"""What the web worker calls. Importing it makes the package ready to run."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

sys.path.append(os.path.join(os.path.dirname(__file__), "stand_ins"))
os.environ["TQDM_DISABLE"] = "1"  # the page shows that a run is going on

from tqdm import tqdm

import matmul_book as mb
from in_browser import alignment, cells, chapter, page, playground
from in_browser.stand_ins.ml_dtypes import MARK

_NEEDS_ML_DTYPES = (
    "bfloat16 and fp8 come from the package ml_dtypes, which has no build for browsers. "
    "Use np.float16 here, or run this in Jupyter."
)
_playground = playground.Playground()
_TASKS: dict[str, Callable[..., dict[str, Any]]] = {
    "exercise": cells.run_exercise,
    "cell": chapter.Chapter().run,
    "playground": _playground.run,
    "estimate": _playground.estimate,
}


def handle(request: str, send: Callable[[str], None]) -> str:
    """Carry out one request of the page. It and the reply are JSON."""
    arguments = json.loads(request)
    with page.sending(send):
        try:
            reply = _TASKS[arguments.pop("task")](**arguments)
        except BaseException as error:  # the reader's own, even if it is SystemExit
            reply = {"passed": False, "text": cells.describe(error)}
    if MARK in reply["text"]:
        reply |= {"passed": False, "fix": "", "text": _NEEDS_ML_DTYPES}
    return json.dumps(reply)


def _missing_from_package(name: str) -> Any:
    if name in mb.__all__:
        raise mb.Unavailable(_NEEDS_ML_DTYPES)
    raise AttributeError(f"module 'matmul_book' has no attribute {name!r}")


alignment.align_arrays()
with page.unseen():
    mb.where()  # so that no run begins by saying it
tqdm.monitor_interval = 0  # its monitor is a thread, and there are none here
# Converting to a placeholder would give nonsense in silence, so readers never get hold of one.
del mb.bfloat16, mb.float8_e4m3fn, mb.float8_e5m2
vars(mb)["__getattr__"] = _missing_from_package
