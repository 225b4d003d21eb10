"""From a split's records to its shapes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby

import numpy as np

from feedline.codecs.scans import decode_point_labels
from feedline.codecs.surfaces import Cloud, Mesh
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.records import Records
from feedline.layouts.shapes.files import decode_shape
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds
from feedline.layouts.shapes.label_files import LABELS
from feedline.layouts.shapes.text_sets import TextClouds
from feedline.storage.cache.packs import Parsed
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.indexing import map_on_cores

Convert = Callable[[Mesh | Cloud], dict[str, np.ndarray]]


def parse_shapes(
    records: Records, convert: Convert, workers: int, fields: Sequence[str] | None = None, named: Sequence[str] = ()
) -> Iterator[Parsed]:
    """What `convert` makes of each shape, or what is wrong with it.

    Args:
        fields: The columns of files that do not name theirs.
        named: The values for each point that the user has asked for by name.
    """
    rows = range(len(records))
    if isinstance(records.main, HDF5Clouds):
        return records.main.parse(convert, rows, fields, named)
    runs = [
        (files, [row for _, row in run]) for files, run in groupby(map(records.main.locate, rows), lambda at: at[0])
    ]
    arrays = [files.parse(convert, own, fields, named) for files, own in runs if isinstance(files, HDF5Clouds)]
    if len(arrays) == len(runs):
        return chain(*arrays)
    return map_on_cores(partial(result_or_damage, _converted, records, convert, fields), rows, workers)


def read_shape(records: Records, row: int, fields: Sequence[str] | None = None) -> Mesh | Cloud:
    """A row's shape, with the labels that have a file of their own."""
    files, own_row = records.main.locate(row)
    if isinstance(files, TextClouds):
        shape: Mesh | Cloud = files.cloud(own_row, fields)
    else:
        shape = decode_shape(files.suffix(own_row), files.read(own_row), fields)
    if LABELS not in records.files:
        return shape
    labels, own_row = records.files[LABELS].locate(row)
    if isinstance(labels, LooseFiles) and not (labels.paths[own_row] and labels.entry(own_row).is_file):
        return shape
    folder = labels.entry(own_row).path.parent.name if isinstance(labels, LooseFiles) else ""
    with reading(labels.describe(own_row)):
        stored = decode_point_labels(folder, labels.suffix(own_row), labels.read(own_row), len(shape[0]))
    return shape._replace(values={**shape.values, LABELS: stored})


def _converted(records: Records, convert: Convert, fields: Sequence[str] | None, row: int) -> dict[str, np.ndarray]:
    with reading(records.main.describe(row)):
        return convert(read_shape(records, row, fields))
