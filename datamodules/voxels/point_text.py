"""Point clouds as text: XYZ and ASCII PCD. Readers raise `ValueError` with what they found."""

import re

import numpy as np

_MOST_HEADER_LINES = 20
_NUMBER = re.compile(r"[-+]?([.,]?\d|nan\b|inf\b)", re.IGNORECASE)
_FIELD = re.compile(r"[^\s,;\"]+")


def read_xyz(text: str) -> np.ndarray:
    """Three or more columns a line. A header may name x, y and z, or give the number of points."""
    lines = _content_lines(text)
    columns, declared, start = [0, 1, 2], None, 0
    for start, (_, line) in enumerate(lines[:_MOST_HEADER_LINES]):
        fields = _FIELD.findall(line.lower().lstrip("/#"))
        if len(fields) >= 3 and all(map(_NUMBER.match, fields[:2])):
            break
        if {"x", "y", "z"} <= set(fields) and len(fields) == len(
            _FIELD.findall(lines[min(start + 1, len(lines) - 1)][1])
        ):
            columns = [fields.index(axis) for axis in "xyz"]
        elif len(fields) == 1 and fields[0].isdigit():
            declared = int(fields[0])
        elif fields and all(map(_NUMBER.match, fields)):
            break  # a short row, which must not pass for a title
    return _read_rows(lines[start:], columns, declared)


def read_pcd(text: str) -> np.ndarray:
    lines, header = _content_lines(text), {}
    for _, line in lines[:_MOST_HEADER_LINES]:
        keyword, *values = line.lower().split()
        header[keyword] = values
        if keyword == "data":
            break
    if header.get("data") != ["ascii"]:
        raise ValueError(f"its DATA is {header.get('data', ['missing'])[0]}, and only ASCII PCD is read")
    fields = header.get("fields", [])
    if not {"x", "y", "z"} <= set(fields):
        raise ValueError(f"its FIELDS {fields} lack x, y or z")
    widths = [int(width) for width in header.get("count", [1] * len(fields))]
    columns = [sum(widths[: fields.index(axis)]) for axis in "xyz"]
    return _read_rows(lines[len(header) :], columns, int(header["points"][0]) if header.get("points") else None)


def _content_lines(text: str) -> list[tuple[int, str]]:
    numbered = ((number, line.strip()) for number, line in enumerate(text.split("\n"), start=1))
    return [(number, line) for number, line in numbered if line.strip(",; \t") and not line.startswith("#")]


def _read_rows(lines: list[tuple[int, str]], columns: list[int], declared: int | None) -> np.ndarray:
    if declared not in (None, len(lines)):
        raise ValueError(f"it declares {declared:,} points and holds {len(lines):,}")
    # Commas are decimal marks where something else already separates three numbers.
    spaced = lines[0][1].replace(";", " ").split() if lines else []
    decimal_commas = len(spaced) >= 3 and not any(field.startswith(",") or field.endswith(",") for field in spaced)
    separators = ";" if decimal_commas else ",;"
    cleaning = str.maketrans({'"': None, ",": ".", **dict.fromkeys(separators, " ")})
    points, width = np.empty((len(lines), 3)), None
    for row, (number, line) in enumerate(lines):
        fields = line.partition("#")[0].translate(cleaning).split()
        width = width or len(fields)
        try:
            if len(fields) != width:
                raise IndexError
            points[row] = [float(fields[column]) for column in columns]
        except (IndexError, ValueError):
            raise ValueError(f"line {number} is {line[:80]!r}, where {max(width, 3)} numbers were expected") from None
    return points
