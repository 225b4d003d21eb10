"""Sampling points, and moving them. Indices from a pack are clamped, as only part of a large one is checksummed."""

from functools import partial

import numpy as np

from feedline.kernels.jit import jit


@partial(jit, nogil=True)
def sample_shapes(
    stored: np.ndarray,
    stored_normals: np.ndarray,
    faces: np.ndarray,
    spans: np.ndarray,
    uniform: np.ndarray,
    swaps: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    picks: np.ndarray,
) -> None:
    """Fill `points` [B, N, 3], `normals` [B, N or 0, 3], and `picks` [B, N] with each point's row in its shape.

    Of a mesh, that is the triangle's corner with the most weight. Where all are meshes, `picks` may be [B, 0].

    Args:
        spans: [B, 3, 2]: where each shape's rows start and stop in the first three arguments.
        uniform: [B, 3 N]
        swaps: Zeros, as many as the largest cloud has points.
    """
    for shape, (own, own_normals, own_faces) in enumerate(spans):
        vertices, triangles = stored[own[0] : own[1]], faces[own_faces[0] : own_faces[1]]
        if len(triangles):
            _sample_mesh(vertices, triangles, uniform[shape], points[shape], normals[shape], picks[shape])
            continue
        _pick(len(vertices), uniform[shape, ::3], swaps, picks[shape])
        for place, pick in enumerate(picks[shape]):
            for axis in range(3):
                points[shape, place, axis] = vertices[pick, axis]
                if normals.shape[1]:
                    normals[shape, place, axis] = stored_normals[own_normals[0] + pick, axis]


@jit
def _sample_mesh(
    vertices: np.ndarray,
    faces: np.ndarray,
    uniform: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    picks: np.ndarray,
) -> None:
    last_face, last_vertex = np.uint32(len(faces) - 1), np.uint32(len(vertices) - 1)
    for place in range(len(points)):
        along, u, v = uniform[3 * place] * len(faces), uniform[3 * place + 1], uniform[3 * place + 2]
        face = min(np.uint32(along), last_face)
        other = min(faces[face, 3], last_face)
        face = face if (along - face) * 2.0**32 < faces[face, 4] else other
        a, b, c = min(faces[face, 0], last_vertex), min(faces[face, 1], last_vertex), min(faces[face, 2], last_vertex)
        low, high = min(u, v), max(u, v)  # they cut 1 into three weights, uniformly and with no branch
        for axis in range(3):
            origin = np.float64(vertices[a, axis])
            points[place, axis] = (
                origin + low * (vertices[b, axis] - origin) + (high - low) * (vertices[c, axis] - origin)
            )
        if len(picks):
            corner, weight = (b, low) if low > high - low else (c, high - low)
            picks[place] = corner if weight > 1 - high else a
        if len(normals):
            x1, y1, z1 = _side(vertices, a, b)
            x2, y2, z2 = _side(vertices, a, c)
            x, y, z = y1 * z2 - z1 * y2, z1 * x2 - x1 * z2, x1 * y2 - y1 * x2
            scale = 1 / np.sqrt(x * x + y * y + z * z)
            normals[place, 0], normals[place, 1], normals[place, 2] = x * scale, y * scale, z * scale


@jit
def _side(vertices: np.ndarray, start: int, end: int) -> tuple[float, float, float]:
    return (
        np.float64(vertices[end, 0]) - vertices[start, 0],
        np.float64(vertices[end, 1]) - vertices[start, 1],
        np.float64(vertices[end, 2]) - vertices[start, 2],
    )


@jit
def _pick(count: int, uniform: np.ndarray, swaps: np.ndarray, picks: np.ndarray) -> None:
    """The start of a Fisher-Yates shuffle, and of further ones if the cloud is too small.

    `swaps` holds each place's value XOR the place, so the work follows the picks and not the cloud's size.
    """
    touched = np.empty(len(uniform), np.int64)
    place = 0
    for number, drawn in enumerate(uniform):
        other = touched[number] = min(place + int(drawn * (count - place)), count - 1)
        picks[number], displaced = swaps[other] ^ other, swaps[place] ^ place
        swaps[other], swaps[place] = displaced ^ other, picks[number] ^ place
        place = place + 1 if place + 1 < count else 0
    swaps[touched] = 0
    swaps[: len(uniform)] = 0


@partial(jit, nogil=True)
def take_rows(
    stored: np.ndarray, offsets: np.ndarray, shapes: np.ndarray, picks: np.ndarray, taken: np.ndarray
) -> None:
    """Fill `taken` [B, N, F] from a flat column that has F values a point. A shape that has none is passed over."""
    width = taken.shape[2]
    for number, shape in enumerate(shapes):
        own = stored[offsets[shape] : offsets[shape + 1]]
        last = len(own) // width - 1
        if last < 0:
            continue
        for place in range(picks.shape[1]):
            start = min(picks[number, place], last) * width
            for column in range(width):
                taken[number, place, column] = own[start + column]


@partial(jit, nogil=True)
def turn_and_scale(vectors: np.ndarray, axes: np.ndarray, angles: np.ndarray, factors: np.ndarray) -> None:
    """Turns vectors about the last of `axes` and scales them, in place."""
    first, second, up = axes
    for shape in range(len(vectors)):
        own, factor = vectors[shape], factors[shape]
        cosine, sine = np.cos(angles[shape]) * factor, np.sin(angles[shape]) * factor
        for place in range(len(own)):
            x, y = own[place, first], own[place, second]
            own[place, first], own[place, second] = cosine * x - sine * y, sine * x + cosine * y
            own[place, up] *= factor


@partial(jit, nogil=True)
def add_noise(values: np.ndarray, uniform: np.ndarray, quantiles: np.ndarray, deviation: float) -> None:
    for place in range(len(values)):
        values[place] += deviation * quantiles[np.uint32(uniform[place] * len(quantiles))]
