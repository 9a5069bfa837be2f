"""`grade`: marks a folder of students' files into a CSV."""

import csv
import io
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

from tqdm import tqdm

from matmul_book.benchmark.files import write_whole
from matmul_book.commands.marking import Limits, failures
from matmul_book.commands.submissions import Answer, answers_in, imports_by_exercise

_NOT_WORK = {".ipynb_checkpoints", ".git", ".venv", ".DS_Store", "__MACOSX", "__pycache__"}
_REASON_CHARACTERS = 120
_NOTES_CHARACTERS = 10_000  # a spreadsheet's cell holds three times that


def grade(folder: Path, out: Path, seconds: float, megabytes: int) -> None:
    """A file that cannot be marked has its cause in its row. Equal answers are run once."""
    if not (seconds > 0 and megabytes > 0):
        raise ValueError("--seconds and --megabytes must be more than 0")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    if os.path.lexists(out):
        raise FileExistsError(f"{out} exists; name a new file with --out")
    if not (files := {x.relative_to(folder).as_posix(): _read(x) for x in _files(folder)}):
        raise FileNotFoundError(f"there are no files in {folder}")
    found = (x for answers, _ in files.values() for x in answers)
    answers = dict.fromkeys(x for x in found if x.exercise in imports_by_exercise())
    names = [name for name in imports_by_exercise() if any(x.exercise == name for x in answers)]
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch(exist_ok=False)  # claims the name now, and fails now if it cannot be written
    try:
        running = failures(answers, Limits(seconds, megabytes))
        failed = dict(tqdm(running, total=len(answers), unit="answer", disable=None))
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["file", "solved", *names, "notes"])
        writer.writerows(_row(file, *files[file], names, failed) for file in files)
        # Excel takes a file for UTF-8 only if it starts with a byte order mark.
        encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"
        write_whole(out, text.getvalue().encode(encoding, "backslashreplace"))
    except BaseException:
        out.unlink()
        raise
    unread = [file for file, (_, problem) in files.items() if problem]
    print(f"{out}: marked {len(files) - len(unread)} of {len(files)} files")
    for file in unread:
        print(f"{file!r}: {files[file][1]}")


def _files(folder: Path) -> Iterator[Path]:
    """At any depth, since a course's site often gives each student a folder."""
    for path in sorted(x for x in folder.iterdir() if x.name not in _NOT_WORK):
        is_folder = path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)
        yield from _files(path) if is_folder else [path]


def _read(path: Path) -> tuple[list[Answer], str]:
    try:
        return answers_in(path), ""
    except (ValueError, OSError) as error:
        return [], f"Not marked: {_brief(str(error))}"


def _row(
    file: str,
    answers: list[Answer],
    problem: str,
    names: list[str],
    failed: Mapping[Answer, str | None],
) -> list[str | int]:
    marks: dict[str, int] = {}
    notes = [problem] if problem else []
    for name in names:
        if reasons := [failed[x] for x in answers if x.exercise == name]:
            marks[name] = int(None in reasons)
            notes += [] if marks[name] else [f"{name}: {_brief(str(reasons[0]))}"]
    if unknown := sorted({x.exercise for x in answers} - set(names)):
        notes.append(f"This edition has no exercise {_brief(', '.join(unknown))}")
    row = sum(marks.values()), *(marks.get(name, "") for name in names)
    return [_as_text(file), *row, " | ".join(notes)[:_NOTES_CHARACTERS]]


def _brief(text: str) -> str:
    return textwrap.shorten(
        re.sub(r"[\x00-\x1f]", " ", text), _REASON_CHARACTERS, placeholder="..."
    )


def _as_text(name: str) -> str:
    """With an apostrophe, unless no spreadsheet would take it for a formula, number or date."""
    return name if re.fullmatch(r"(?s)\w.*\.[A-Za-z]+", name) else f"'{name}"
