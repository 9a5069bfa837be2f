"""Kernels and tuning picks on disk: each written whole or not at all, and checked when read."""

import contextlib
import hashlib
import json
import os
import re
import sys
import uuid
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

from matmul_book.gpu.assemble import CompileReport

VARIABLE = "MATMUL_BOOK_CACHE"
MOST_BYTES = 2**28

_OURS = re.compile(r"[0-9a-f]{64}\.(kernel|[0-9a-f]{32}\.draft)")  # nothing else is ever deleted
_SEAL_BYTES = hashlib.sha256().digest_size
_said: set[str] = set()


@dataclass(frozen=True, eq=False)
class Compiled:
    entry: str
    dynamic_shared: int
    report: CompileReport


def folder() -> Path:
    """The folder that MATMUL_BOOK_CACHE names, or else one in the user's cache folder."""
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).expanduser()
    import platformdirs  # the browser has none, and compiles nothing

    return platformdirs.user_cache_path("matmul_book", appauthor=False, opinion=False)


def load(key: str) -> Compiled | None:
    if (data := load_bytes(key)) is None:
        return None
    text, _, cubin = data.partition(b"\n")
    fields = json.loads(text)
    report = fields["report"] | {
        key: tuple(fields["report"][key]) for key in ("warnings", "options")
    }
    return Compiled(fields["entry"], fields["dynamic_shared"], CompileReport(**report, cubin=cubin))


def store(key: str, compiled: Compiled) -> None:
    fields = asdict(compiled)
    cubin = fields["report"].pop("cubin")
    store_bytes(key, json.dumps(fields).encode() + b"\n" + cubin)


def load_bytes(key: str) -> bytes | None:
    """The entry under `key`, which is a SHA-256 in hexadecimal, unless it is missing or damaged."""
    try:
        path = folder() / f"{key}.kernel"
        data = path.read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    seal, body = data[:_SEAL_BYTES], data[_SEAL_BYTES:]
    if seal != _seal(key, body):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the entries used longest ago are the first to go
    return zlib.decompress(body)


def store_bytes(key: str, data: bytes) -> None:
    """Keep `data` under `key`. A folder that cannot be written is reported once."""
    body, place = zlib.compress(data, 1), "the home folder"
    try:
        place = str(home := folder())
        home.mkdir(0o700, parents=True, exist_ok=True)
        draft = home / f"{key}.{uuid.uuid4().hex}.draft"
        try:
            draft.write_bytes(_seal(key, body) + body)
            draft.replace(home / f"{key}.kernel")
        finally:
            draft.unlink(missing_ok=True)
        _trim(home)
    except (OSError, RuntimeError) as error:
        if place not in _said:
            _said.add(place)
            print(
                f"matmul_book: compiled kernels cannot be kept in {place} ({error}), so each "
                f"process compiles its own. Set {VARIABLE} to a folder that you can write to.",
                file=sys.stderr,
            )


def _seal(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _trim(home: Path) -> None:
    files = []
    for path in home.iterdir():
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process is trimming too
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
