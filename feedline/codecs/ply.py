"""PLY as a mesh or a cloud, with what it stores for each vertex and face."""

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.ply_elements import Element, Lists, decode_elements
from feedline.codecs.polygons import cut_concave, strip_triangles
from feedline.codecs.surfaces import AXES, Cloud, Mesh, cloud_of
from feedline.errors import DecodeError, UnsupportedError

_CORNERS = ("vertex_indices", "vertex_index")
_BESIDE_POINTS = ("vertex", "camera", "material", "range_grid")
"""The elements that a point cloud has. Any other may store a surface."""


def decode_ply(content: Encoded) -> Mesh | Cloud:
    """The mesh, or the points of a file that has no faces."""
    elements = decode_elements(content)
    fields = _numbers(elements.get("vertex", {}))
    if not set(AXES) <= set(fields):
        raise DecodeError("it has no vertices with x, y and z" if elements else "the shape is empty")
    cloud = cloud_of(fields)
    vertices, face_values = cloud.points[:, :3], {}
    triangles: list[np.ndarray] = []
    if "tristrips" in elements:
        triangles += map(strip_triangles, _corners(elements, "tristrips").each())
    if "face" in elements:
        own, owners = _triangles(vertices, _corners(elements, "face"))
        if not triangles:
            face_values = {name: column[owners] for name, column in _numbers(elements["face"]).items()}
        triangles.append(own)
    if triangles:
        return Mesh(vertices, np.concatenate(triangles), cloud.values, face_values)
    for name, element in elements.items():
        is_one_row = all(not isinstance(column, Lists) and len(column) == 1 for column in element.values())
        if name not in _BESIDE_POINTS and (name == "edge" or not is_one_row):
            raise UnsupportedError(
                f"it has the element {name!r} and no faces, so it is neither a surface nor a point cloud"
            )
    return cloud


def _numbers(element: Element) -> dict[str, np.ndarray]:
    return {name: column for name, column in element.items() if not isinstance(column, Lists)}


def _corners(elements: dict[str, Element], element: str) -> Lists:
    lists = {name: column for name, column in elements[element].items() if isinstance(column, Lists)}
    names = [name for name in lists if name in _CORNERS] or list(lists)
    if len(names) != 1 or lists[names[0]].items.dtype.kind not in "iu":
        raise DecodeError(f"its element {element!r} has no list of whole numbers called vertex_indices")
    return Lists(lists[names[0]].lengths, lists[names[0]].items.astype(np.int64))


def _triangles(vertices: np.ndarray, faces: Lists) -> tuple[np.ndarray, np.ndarray]:
    """[T, 3], and the face of each. Their order decides which points are sampled, so it must stay."""
    cut = cut_concave(vertices, faces.each()) if faces.lengths.max() > 3 else {}
    starts, lengths = faces.lengths.cumsum() - faces.lengths, faces.lengths.copy()
    lengths[list(cut)] = 0
    threes, fours, larger = (np.flatnonzero(chosen) for chosen in (lengths == 3, lengths == 4, lengths > 4))
    fans = larger.repeat(lengths[larger] - 2)
    along = np.arange(len(fans)) - fans.searchsorted(fans)
    convex = [
        (threes, [0, 1, 2]),
        (fours, [0, 1, 2]),
        (fours, [2, 3, 0]),
        (fans, np.column_stack([0 * along, along + 1, along + 2])),
    ]
    triangles = [faces.items[starts[owners, None] + corners] for owners, corners in convex]
    owners = [owners for owners, _ in convex] + [np.full(len(own), face) for face, own in cut.items()]
    return np.concatenate([*triangles, *cut.values()]), np.concatenate(owners)
