"""Runs a chapter's cell as Jupyter would after all the cells above it, but runs few of those.

A cell depends on the last one above it that used any of its variables, since even reading an array
or a generator may change it. What each cell leaves is kept, and serves until something changes it.
"""

import hashlib
import io
import pickle
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from in_browser import page
from in_browser.cells import describe, run_cell
from in_browser.names import names_in


@dataclass(frozen=True)
class _Cell:
    place: int
    text: str
    parents: tuple["_Cell", ...]
    given: frozenset[tuple[str, int]]  # each of their variables, and the place that it comes from
    late: frozenset[str]
    missing: tuple[int, ...]  # the places of cells that it reads from, but that do not run here


class _Left(NamedTuple):
    cell: _Cell
    values: dict[str, Any]
    digest: object
    problems: dict[int, str]  # by place: why a cell that led to this one did not run to its end


def _planned(cells: list[dict[str, Any]]) -> _Cell:
    """The last cell, with those that it depends on. Every cell has the first one's names."""
    owners: dict[str, _Cell] = {}
    lost: dict[str, int] = {}
    for place, entry in enumerate(cells[1:], 1):
        names = names_in(entry["text"])
        if not entry["runs"]:
            lost |= dict.fromkeys(names.assigned, place)
            owners = {name: x for name, x in owners.items() if name not in names.assigned}
            continue
        needed, parents = set(names.needed), dict[int, _Cell]()
        while new := [owners[x] for x in needed & {*owners} if owners[x].place not in parents]:
            parents |= {x.place: x for x in new}
            needed.update(*(x.late for x in new))
        given = {name: x.place for name, x in owners.items() if x.place in parents}
        cell = _Cell(
            place,
            entry["text"],
            tuple(parents[x] for x in sorted(parents)),
            frozenset(given.items()),
            frozenset(names.late.union(*(x.late for x in parents.values()))),
            tuple(sorted({lost[x] for x in names.read - {*owners} if x in lost})),
        )
        owners |= dict.fromkeys([*given, *names.assigned], cell)
    return cell


class _DataOnly(pickle.Pickler):
    def persistent_id(self, x: Any) -> int | None:
        is_code = isinstance(x, CodeType | FunctionType | ModuleType | type)
        return id(x) if is_code or (callable(x) and hasattr(x, "py_func")) else None


def _digest(values: dict[str, Any]) -> object:
    """Equal to an earlier one only if none of the values has changed since."""
    try:
        _DataOnly(data := io.BytesIO()).dump(values)
    except Exception:  # a generator, say, whose state cannot be read
        return object()
    return hashlib.sha1(data.getbuffer()).digest()


class Chapter:
    def __init__(self) -> None:
        self._scope: dict[str, Any] = {}  # always the same, since functions hold on to it
        self._first: tuple[str, dict[str, Any]] | None = None
        self._left: dict[int, _Left] = {}

    def run(self, above: list[dict[str, Any]], text: str) -> dict[str, Any]:
        """`above` has each earlier cell's `text`, and whether it `runs`."""
        problems: dict[int, str] = {}
        try:
            if not above:
                self._run_first(text)
            else:
                self._need_first(above[0]["text"], problems)
                self._run(_planned([*above, {"text": text, "runs": True}]), problems)
        except BaseException as error:  # the reader's own, even if it is SystemExit
            return {"passed": False, "text": describe(error), "above": problems}
        return {"passed": None, "text": "", "above": problems}

    def _enter(self, values: dict[str, Any]) -> None:
        self._scope.clear()
        self._scope.update(values)

    def _run_first(self, text: str) -> None:
        self._first, self._left = None, {}
        self._enter({"__name__": "__main__", "display": page.display})
        page.display_last(run_cell(text, self._scope), text)
        self._first = text, dict(self._scope)

    def _need_first(self, text: str, problems: dict[int, str]) -> None:
        if self._first is None or self._first[0] != text:
            try:
                with page.unseen():
                    self._run_first(text)
            except BaseException as error:
                problems[0] = _failure(error)
                raise RuntimeError("every cell needs the chapter's first") from None

    def _run(self, cell: _Cell, problems: dict[int, str]) -> None:
        assert self._first
        inherited = {x.place: self._left_by(x) for x in cell.parents}
        problems |= dict.fromkeys(cell.missing, "cannot run in the page")
        for left in inherited.values():
            problems |= left.problems
        given = {x: inherited[at].values[x] for x, at in cell.given if x in inherited[at].values}
        self._enter(self._first[1] | given)
        self._left.pop(cell.place, None)
        page.tell("started")
        page.display_last(run_cell(cell.text, self._scope), cell.text)
        self._keep(cell, {*given, *names_in(cell.text).assigned}, problems)

    def _keep(self, cell: _Cell, names: set[str], problems: dict[int, str]) -> None:
        values = {name: self._scope[name] for name in sorted(names) if name in self._scope}
        self._left[cell.place] = _Left(cell, values, _digest(values), dict(problems))

    def _left_by(self, cell: _Cell) -> _Left:
        left = self._left.get(cell.place)
        if not (left and left.cell == cell and left.digest == _digest(left.values)):
            problems: dict[int, str] = {}
            page.tell("above")
            try:
                with page.unseen():
                    self._run(cell, problems)
            except BaseException as error:  # what it was to assign is then not defined
                problems[cell.place] = _failure(error)
                others = {name for name, _ in cell.given} - names_in(cell.text).assigned
                self._keep(cell, others, problems)
        return self._left[cell.place]


def _failure(error: BaseException) -> str:
    return f"failed with {describe(error).splitlines()[0]}"
