"""SpatialSim's tasks, made by their published rules."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from feedline.datamodules.scenes.objects import (
    COLOUR,
    ORIENTATION,
    POSITION,
    SHAPE,
    SIZE,
    WIDTH,
    WORLD,
    Configurations,
    Scenes,
)
from feedline.errors import ConfigError
from feedline.util.arguments import one_of, whole_number

TASKS = ("identification", "discrimination", "parts", "count", "select")
MOST_OBJECTS = 20_000_000

_USUAL_OBJECTS = {
    "identification": (5, 5),
    "discrimination": (3, 8),
    "parts": (2, 4),
    "count": (1, 10),
    "select": (0, 5),
}
_JITTER = np.array([0, 0, 0, 0.02, 0.01, 0.01, 0.01, 0.2, 0.2, 0.063])
_LOOK_ALIKE_NOISE, _MOST_DISTRACTORS = 0.05, 5
_NOTHING = np.empty((0, WIDTH))

Objects = int | tuple[int, int]
Example = tuple[np.ndarray, np.ndarray, Any]


def generate_scenes(
    task: str,
    examples: int = 10_000,
    *,
    objects: Objects | None = None,
    max_rotation: float = 2.0,
    seed: int = 0,
    reference_seed: int = 0,
) -> Scenes:
    """Labelled examples of one of `TASKS`.

    Args:
        objects: A number or (least, most): of a scene, of a Parts query, or of look-alikes.
        max_rotation: The largest rotation, in multiples of pi.
        reference_seed: Fixes Identification's hidden scene. Sets that belong together share it and differ in `seed`.
    """
    one_of("task", task, TASKS)
    counts = _bounds(_USUAL_OBJECTS[task] if objects is None else objects, least=min(_USUAL_OBJECTS[task][0], 2))
    _check_size(whole_number("examples", examples, minimum=1), counts[1])
    maker = _Maker(seed, examples, counts, max_rotation)
    if task == "identification":
        stream = maker.identification(
            _Maker(whole_number("reference_seed", reference_seed, minimum=0), 0, counts).scene()
        )
    else:
        stream = getattr(maker, task)()
    targets, refs, labels = zip(*islice(stream, examples), strict=True)
    t_batch, r_batch = (np.repeat(np.arange(examples), list(map(len, side))) for side in (targets, refs))
    return Scenes(np.vstack(targets), t_batch, np.vstack(refs), r_batch, np.hstack(labels), examples)


def generate_configurations(
    object_sets: int = 10,
    remixes: int = 5,
    versions: int = 20,
    *,
    objects: Objects = 3,
    max_rotation: float = 0.0,
    shuffle: bool = False,
    seed: int = 0,
) -> Configurations:
    """Each set of objects in `remixes` arrangements, one id each, and each of those in `versions` transforms."""
    sizes = {"object_sets": object_sets, "remixes": remixes, "versions": versions}
    counts = _bounds(objects, least=2)
    total = math.prod(whole_number(name, size, minimum=1) for name, size in sizes.items())
    _check_size(total, counts[1])
    maker, scenes = _Maker(seed, total, counts, max_rotation), []
    for _ in range(object_sets):
        members = maker.scene(colour_scale=1)
        for _ in range(remixes):
            first = maker.remixed(members)
            scenes.append(first)
            for _ in range(versions - 1):
                scenes.append(maker.transformed(maker.random.permutation(first) if shuffle else first))
    return Configurations(np.vstack(scenes), np.array(list(map(len, scenes))), np.arange(len(scenes)) // versions)


class _Maker:
    """Draws the scenes of each task."""

    def __init__(self, seed: int, size: int, counts: tuple[int, int], max_rotation: float = 0) -> None:
        if not 0 <= max_rotation <= 2:
            raise ConfigError(f"max_rotation is in multiples of pi, from 0 to 2, but is {max_rotation!r}.")
        self.counts, self.max_rotation = counts, max_rotation
        # With the size and the rotation in the seed, a test set is not the start of the training set by oversight.
        self.random = np.random.default_rng([whole_number("seed", seed, minimum=0), size, round(max_rotation * 1e6)])

    def identification(self, reference: np.ndarray) -> Iterator[Example]:
        while True:
            same = self.random.integers(2)
            yield self.derived(reference, same), _NOTHING, same

    def discrimination(self) -> Iterator[Example]:
        while True:
            reference, same = self.scene(), self.random.integers(2)
            yield self.derived(reference, same), reference, same

    def parts(self) -> Iterator[Example]:
        while True:
            query = self.scene()
            for same, arranged in ((1, query), (0, self.remixed(query))):
                yield query, self.with_distractors(self.transformed(arranged)), same

    def count(self) -> Iterator[Example]:
        for query, refs, alike in self.select():
            yield query, refs, float(alike.sum())

    def select(self) -> Iterator[Example]:
        while True:
            query, alike = self.scene(1), self.scene()
            alike[:, SHAPE] = query[:, SHAPE]
            alike[:, COLOUR] = self.random.normal(query[:, COLOUR], _LOOK_ALIKE_NOISE, (len(alike), 3))
            refs = self.with_distractors(alike)
            yield query, refs, (np.arange(len(refs)) < len(alike)).astype(np.int64)

    def scene(self, count: Any = None, colour_scale: float = 255) -> np.ndarray:
        count = self.random.integers(*self.counts, endpoint=True) if count is None else count
        scene = np.empty((count, WIDTH))
        scene[:, SHAPE] = np.eye(3)[self.random.integers(3, size=count)]
        scene[:, SIZE] = self.random.uniform(0.5, 2, count)
        scene[:, COLOUR] = self.random.integers(255, size=(count, 3)) / colour_scale
        scene[:, ORIENTATION] = self.random.uniform(0, 2 * np.pi, count)
        return self.remixed(scene)

    def remixed(self, scene: np.ndarray) -> np.ndarray:
        moved, margin = scene.copy(), scene[:, SIZE, None]
        moved[:, POSITION] = margin + self.random.random((len(scene), 2)) * (WORLD - 2 * margin)
        return moved

    def transformed(self, scene: np.ndarray) -> np.ndarray:
        """Scaled and turned about its mean position, and shifted."""
        scale, angle = self.random.uniform(0.5, 2), self.random.uniform(0, self.max_rotation * np.pi)
        turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        moved, centre = scene.copy(), scene[:, POSITION].mean(0)
        shift = self.random.uniform(-WORLD, WORLD, 2)
        moved[:, POSITION] = (scene[:, POSITION] - centre) @ turn * scale + centre + shift
        moved[:, SIZE] *= scale
        moved[:, ORIENTATION] += angle
        return moved

    def derived(self, reference: np.ndarray, same: Any) -> np.ndarray:
        scene = self.random.permutation(self.random.normal(reference, _JITTER))
        return self.transformed(scene if same else self.remixed(scene))

    def with_distractors(self, scene: np.ndarray) -> np.ndarray:
        return np.vstack([scene, self.scene(self.random.integers(_MOST_DISTRACTORS, endpoint=True))])


def _bounds(objects: Objects, *, least: int) -> tuple[int, int]:
    bounds = [whole_number("objects", count, minimum=least) for count in np.atleast_1d(objects).tolist()]
    if len(bounds) not in (1, 2) or bounds[0] > bounds[-1]:
        raise ConfigError(f"objects must be a number or (least, most), but is {objects}.")
    return bounds[0], bounds[-1]


def _check_size(scenes: int, objects: int) -> None:
    if scenes * max(objects, 1) > MOST_OBJECTS:
        raise ConfigError(f"{scenes:,} scenes of {objects:,} objects are above the limit of {MOST_OBJECTS:,} objects.")
