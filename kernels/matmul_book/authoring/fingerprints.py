"""`fingerprints`: compiles all that the book measures, and notes the digests."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from matmul_book.authoring import workers
from matmul_book.authoring.studies import STUDIES
from matmul_book.benchmark import bench, fingerprint
from matmul_book.benchmark.files import find_checkout
from matmul_book.gpu.probe import compiler_version
from matmul_book.ladder.versions import VERSIONS

NAMES = (*VERSIONS, fingerprint.TUNED, fingerprint.SUITE, *STUDIES)


def digest_of(name: str) -> str:
    return fingerprint.fingerprint(
        STUDIES[name].runs() if name in STUDIES else bench.cases_of(name)
    )


def refresh() -> None:
    """Rewrite the checkout's file, and say what has changed."""
    path = find_checkout() / "kernels" / fingerprint.PRESENT.relative_to(fingerprint.PACKAGE.parent)
    before, compiler = json.loads(path.read_bytes())["fingerprints"], compiler_version()
    with ProcessPoolExecutor(workers.cores(), get_context("spawn")) as pool:
        now = dict(zip(NAMES, pool.map(digest_of, NAMES), strict=True))
    path.write_text(json.dumps({"compiler": compiler, "fingerprints": now}, indent=1) + "\n")
    changed = [name for name in now if now[name] != before.get(name)]
    print(f"Changed: {', '.join(changed)}." if changed else "No kernel has changed.")
