"""`fingerprints`: compiles all that the book measures, and notes the digests."""

import json

from matmul_book.authoring import workers
from matmul_book.authoring.studies import STUDIES
from matmul_book.benchmark import bench, fingerprint
from matmul_book.benchmark.files import find_checkout, in_checkout, write_json
from matmul_book.gpu.probe import compiler_version
from matmul_book.ladder.versions import VERSIONS

NAMES = (*VERSIONS, fingerprint.TUNED, fingerprint.SUITE, *STUDIES)


def digest_of(name: str) -> str:
    return fingerprint.fingerprint(
        STUDIES[name].runs() if name in STUDIES else bench.cases_of(name)
    )


def refresh() -> None:
    """Rewrite the checkout's file, and say what has changed."""
    path, compiler = in_checkout(find_checkout(), fingerprint.PRESENT), compiler_version()
    with workers.pool() as pool:
        now = dict(zip(NAMES, pool.map(digest_of, NAMES), strict=True))
    before = json.loads(path.read_bytes())["fingerprints"]
    write_json(path, {"compiler": compiler, "fingerprints": now})
    changed = [name for name in now if now[name] != before.get(name)]
    print(f"Changed: {', '.join(changed)}." if changed else "No kernel has changed.")
