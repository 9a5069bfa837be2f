"""What a run sends to the page as it goes: printed text, and values as Jupyter shows them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import TextIOBase
from typing import Any

_MOST_CHARACTERS = 20_000
_MOST_VALUES = 50
_FORMS = "html", "markdown"  # in order of preference


class _Output(TextIOBase):
    """Sends things as they come, but not all that an endless loop would."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self._send, self._room = send, {"characters": _MOST_CHARACTERS, "values": _MOST_VALUES}

    def tell_page(self, kind: str, **fields: Any) -> None:
        self._send(json.dumps({"type": kind, **fields}))

    def write(self, text: str) -> int:
        self._spend("characters", len(text), {"printed": text[: self._room["characters"]]})
        return len(text)

    def show(self, output: dict[str, str]) -> None:
        self._spend("values", 1, output)

    def _spend(self, unit: str, count: int, output: dict[str, str]) -> None:
        if self._room[unit] > 0:
            self.tell_page("output", output=output)
            self._room[unit] -= count
            if self._room[unit] <= 0:
                self.tell_page("output", output={"printed": "\n(The rest is left out.)"})


_outputs = [_Output(lambda _: None)]


@contextmanager
def sending(send: Callable[[str], None]) -> Iterator[None]:
    """Inside this, `send` gets each message for the page, as JSON."""
    output: Any = _Output(send)
    _outputs.append(output)
    try:
        with redirect_stdout(output), redirect_stderr(output):
            yield
    finally:
        _outputs.pop()


def unseen() -> Any:
    return sending(lambda _: None)


def tell(kind: str) -> None:
    _outputs[-1].tell_page(kind)


def shown(value: Any) -> dict[str, str]:
    """The richest form that a value offers by IPython's conventions, under that form's name."""
    for form in _FORMS:
        if hasattr(type(value), method := f"_repr_{form}_") and (text := getattr(value, method)()):
            return {form: str(text)}
    text = repr(value)
    rest = "\n(The rest is left out.)" if len(text) > _MOST_CHARACTERS else ""
    return {"plain": text[:_MOST_CHARACTERS] + rest}


def display(*values: Any) -> None:
    for value in values:
        if hasattr(type(value), "_ipython_display_"):
            value._ipython_display_()
        else:
            _outputs[-1].show(shown(value))


def display_last(value: Any, text: str) -> None:
    """The value of a cell's last line, which a semicolon hides."""
    if value is not None and not text.rstrip().endswith(";"):
        display(value)
