"""Checks that a mesh's text is whole, and restates the faces that trimesh would misread without a word.

It reads a cut file as a smaller shape, cuts concave faces as fans, counts OBJ's negative indices from the end of the
file, and passes over whatever it does not know.
"""

import re
from collections.abc import Callable, Sequence
from itertools import chain, pairwise

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.polygons import cut_concave
from feedline.codecs.text import decode_text
from feedline.errors import DecodeError, UnsupportedError

_OBJ_REFUSED = {
    "surf": "a free-form surface (surf)",
    "bzp": "a Bezier patch (bzp)",
    "bsp": "a B-spline patch (bsp)",
    "cdp": "a Cardinal patch (cdp)",
    "call": "a part in another file (call)",
}
_OBJ_NO_CLOUD = {"l": "lines", "curv": "curves", "vt": "texture coordinates"}


def tidy(content: Encoded) -> str:
    """The text without comments, blank lines or tabs."""
    text = re.sub(r"#.*", "", decode_text(content, errors="replace")).replace("\t", " ")
    return "\n".join(filter(None, map(str.strip, text.split("\n")))) + "\n"


def plain_off(text: str) -> str:
    header = re.search(r"(?i)(4?n?)OFF\s*(?:(BINARY)|(\d{1,20}) +(\d{1,20}).*)?", text)
    if not header:
        return text
    if header[2] or header[1] not in ("", "N"):  # N stands for normals, and n for any number of dimensions
        stored = "in binary" if header[2] else f"with other than three coordinates ({header[1]}OFF)"
        raise UnsupportedError(f"it is an OFF file {stored}, which is not read. Export it as plain OFF or as PLY")
    if not header[3]:
        return text
    vertex_count, face_count, rows = int(header[3]), int(header[4]), text[header.end() :].split("\n")[1:-1]
    declared = vertex_count + face_count
    if len(rows) < declared:
        raise DecodeError(f"it is cut short: its header counts {declared:,} rows, and {len(rows):,} follow")
    if len(rows) > declared and re.match(r"\d+( +\d+){3}", rows[declared]):
        raise DecodeError(f"its header counts {declared:,} rows, and {len(rows):,} follow")
    vertices, faces = rows[:vertex_count], rows[vertex_count:declared]
    if not all(face[:2] == "3 " and len(face.split()) > 3 for face in faces):
        corners = _whole_numbers([_off_corners(face) for face in faces])
        faces = [f"{len(face)} {_row(face)}" for face in _triangles_and_quads(vertices, corners)]
    return "\n".join([f"OFF\n{vertex_count} {len(faces)} 0", *vertices, *faces, ""])


def plain_obj(text: str) -> str:
    """The order of faces and materials stays, as it decides which points are sampled."""
    lines, vertices, faces, keywords = text.replace("\\\n", " ").split("\n"), [], {}, set()
    for number, line in enumerate(lines):
        keyword, _, rest = line.partition(" ")
        keyword = keyword.lower()
        keywords.add(keyword)
        lines[number] = f"{keyword} {rest}" if keyword in ("v", "vn", "usemtl") else ""
        if keyword == "v":
            vertices.append(rest)
        elif keyword in ("f", "fo"):
            faces[number] = len(vertices), re.sub(r"/\S*", "", rest).split()
    stored = [what for keyword, what in _OBJ_REFUSED.items() if keyword in keywords]
    if stored:
        raise UnsupportedError(f"it stores {stored[0]}, which is not read. Export it as polygons")
    stored = [what for keyword, what in _OBJ_NO_CLOUD.items() if keyword in keywords]
    if stored and not faces:
        raise UnsupportedError(f"it has {stored[0]} and no faces, so it is neither a surface nor a point cloud")

    if any("0" in corners for _, corners in faces.values()):
        raise DecodeError("a face names the vertex 0, and OBJ counts from 1")
    corners = _whole_numbers([corners for _, corners in faces.values()])
    corners = [
        [corner + before if corner < 0 else corner - 1 for corner in face]
        for (before, _), face in zip(faces.values(), corners, strict=True)
    ]
    if any(not 0 <= corner < len(vertices) for face in corners for corner in face):
        raise DecodeError("a face names a vertex that it does not have")
    if faces and max(map(len, corners)) < 3:
        raise DecodeError("none of its faces has three corners")
    for number, parts in zip(faces, _in_parts(vertices, corners), strict=True):
        lines[number] = "\n".join(f"f {_row([corner + 1 for corner in part])}" for part in parts)
    return "\n".join(filter(None, lines)) + "\n"


def obj_normals(text: str) -> np.ndarray | None:
    rows = re.findall(r"(?m)^vn (.*)", text)
    return _coordinates(rows) if rows else None


def plain_stl(text: str) -> str:
    text = text.lower()
    words = text.split()
    corners = words.count("vertex")
    facets = words.count("endfacet")
    if corners != 3 * facets:
        raise DecodeError(f"its {facets:,} facets have {corners:,} corners, so it is cut short or not of triangles")
    if words.count("endsolid") < len(re.findall(r"(?m)^solid\b", text)):
        raise DecodeError("it is cut short: a solid has no endsolid")
    return text


PLAIN_FORMS: dict[str, Callable[[str], str]] = {"off": plain_off, "obj": plain_obj, "stl": plain_stl}


def _off_corners(row: str) -> list[str]:
    """A colour may follow them."""
    count, *rest = row.split()
    if not re.fullmatch(r"[0-9]{1,9}", count) or len(rest) < int(count):
        raise DecodeError(f"its face {row[:60]!r} does not have the corners that it counts")
    return rest[: int(count)]


def _triangles_and_quads(vertex_rows: list[str], faces: list[list[int]]) -> list[Sequence[int]]:
    """trimesh takes no larger face from an OFF file that has smaller ones too."""
    small: list[Sequence[int]] = []
    for part in chain.from_iterable(_in_parts(vertex_rows, faces)):
        small += [part] if len(part) < 5 else [(part[0], *side) for side in pairwise(part[1:])]
    if not small:
        raise DecodeError("none of its faces has three corners")
    return small


def _in_parts(vertex_rows: list[str], faces: list[list[int]]) -> list[list[Sequence[int]]]:
    """Each face as itself, as triangles if it is concave, or as nothing if it is a line or a point."""
    cut = cut_concave(_coordinates(vertex_rows), faces) if any(len(face) > 3 for face in faces) else {}
    parts: list[list[Sequence[int]]] = [[face] if len(face) > 2 else [] for face in faces]
    for number, triangles in cut.items():
        parts[number] = triangles.tolist()
    return parts


def _coordinates(rows: list[str]) -> np.ndarray:
    with parsing("a row of it does not start with three numbers"):
        return np.array([row.split()[:3] for row in rows], np.float64).reshape(len(rows), 3)


def _whole_numbers(faces: list[list[str]]) -> list[list[int]]:
    with parsing("a face's corner is no whole number"):
        numbers = [list(map(int, face)) for face in faces]
    if any(abs(corner) >= 2**31 for face in numbers for corner in face):
        raise DecodeError("a face names a vertex that it does not have")
    return numbers


def _row(corners: Sequence[int]) -> str:
    return " ".join(map(str, corners))
