"""Rows as the lines of a table, or of a JSON list."""

import base64
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tenure.cli.terminal import harmless

# A longer value is printed whole, but does not make every other row as long.
_MAX_PADDED_WIDTH = 60


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    widths = [
        min(_MAX_PADDED_WIDTH, max(_width(_cell(row[index])) for row in (columns, *rows)))
        for index in range(len(columns))
    ]
    yield table_line(columns, widths)
    yield table_line(["-" * width for width in widths], widths)
    for row in rows:
        yield table_line(row, widths)


def table_line(row: Sequence[object], widths: Sequence[int]) -> str:
    cells = []
    for value, width in zip(row, widths, strict=True):
        text = _cell(value)
        padding = " " * (width - _width(text))
        cells.append(padding + text if isinstance(value, int | float) else text + padding)
    return "  ".join(cells).rstrip(" ")


def _cell(value: object) -> str:
    if value is None:
        return "NULL"
    return f"x'{value.hex()}'" if isinstance(value, bytes) else harmless(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )


def json_list(objects: Iterable[Mapping[str, object]]) -> Iterator[str]:
    """One object a line, as they come."""
    held: str | None = None  # a line's end depends on whether another follows
    for fields in objects:
        yield "[" if held is None else f"{held},"
        pairs = (f"{json.dumps(name)}: {_json(value)}" for name, value in fields.items())
        held = "  {" + ", ".join(pairs) + "}"
    yield from ["[]"] if held is None else [held, "]"]


def _json(value: object) -> str:
    if isinstance(value, bytes):
        return json.dumps({"base64": base64.b64encode(value).decode()})
    if isinstance(value, float) and math.isinf(value):
        # JSON has no word for it. SQLite writes the same number, which overflows to infinity.
        return "9e999" if value > 0 else "-9e999"
    return json.dumps(value)


def distinct(columns: Sequence[str]) -> list[str]:
    """Names for an object's keys: a second `id` becomes `id:1`, as in SQLite's subqueries."""
    taken = set(columns)
    names: list[str] = []
    for column in columns:
        name, number = column, 0
        while name in names or (number and name in taken):
            number += 1
            name = f"{column}:{number}"
        names.append(name)
    return names
