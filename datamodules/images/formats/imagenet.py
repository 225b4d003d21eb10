"""The labels of ImageNet's validation tar, which only its development kit holds."""

import io
import warnings

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.text import decode_text
from feedline.errors import DataError
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import open_source
from feedline.storage.network.urls import PathOrUrl
from feedline.util.extras import import_extra

VALIDATION_TAR, _KIT = "ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12"


def label_validation_set(images: Records, folder: PathOrUrl, request: Request) -> None:
    kit = open_source(folder / f"{_KIT}.tar.gz", request.cache_dir)
    if not kit.exists:
        warnings.warn(f"{images.origin} has no labels, as {_KIT}.tar.gz is not beside it.", stacklevel=1)
        return
    data = kit / _KIT / "data"
    synsets = (data / "meta.mat").decode(_decode_synsets)
    truth = (data / "ILSVRC2012_validation_ground_truth.txt").decode(decode_text).split()
    if len(truth) != len(images) or not set(truth) <= set(synsets):
        raise DataError(f"The {len(truth):,} labels in {kit} do not fit the {len(images):,} images of {images.origin}.")
    classes = Vocabulary(sorted(synsets.values()))
    images.labels = LabelColumn(np.array([classes.number_of(synsets[each]) for each in truth]), classes, by_name=True)


def _decode_synsets(content: Encoded) -> dict[str, str]:
    """The WordNet id of each class, by the kit's own number. Synsets that have children are no classes."""
    matlab = import_extra("scipy.io", extra="imagenet")
    with parsing("it is not the kit's meta.mat"):
        synsets = matlab.loadmat(io.BytesIO(content), squeeze_me=True)["synsets"]
        return {str(int(each["ILSVRC2012_ID"])): str(each["WNID"]) for each in synsets if each["num_children"] == 0}
