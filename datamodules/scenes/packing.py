"""Scene files, parsed once."""

import os
from collections.abc import Iterator

import numpy as np

from feedline.datamodules.scenes.objects import Configurations, Scenes
from feedline.datamodules.scenes.readers import read_scene_file
from feedline.storage import entry_at
from feedline.storage.cache.packs import Parsed, open_pack
from feedline.storage.failures import reading
from feedline.storage.network.urls import PathOrUrl


def open_scene_file(path: PathOrUrl, cache_dir: str | os.PathLike | None) -> Scenes | Configurations:
    """Like `read_scenes`, but mapped from a pack, with float32 objects."""

    file = entry_at(path)

    def parse() -> Iterator[Parsed]:
        with reading(file):
            content = read_scene_file(file)
        arrays = {name: np.atleast_1d(values) for name, values in content._asdict().items()}
        yield {name: values.astype(np.float32) if values.ndim == 2 else values for name, values in arrays.items()}

    pack = open_pack("scenes-1", [file], None, parse, size=1, cache_dir=cache_dir)
    arrays = {name: column.rows for name, column in pack.columns.items()}
    if "ids" not in arrays:
        examples = int(arrays.pop("examples")[0])
        return Scenes(**arrays, examples=examples)
    return Configurations(**arrays)
