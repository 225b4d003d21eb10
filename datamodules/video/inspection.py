"""`feedline inspect` for videos."""

import re
from collections import Counter
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.codecs.video import VIDEO_SUFFIXES
from feedline.datamodules.video.datamodule import VideoDataModule
from feedline.datamodules.video.dataset import VideoDataset
from feedline.datamodules.video.lists import form_of
from feedline.datamodules.video.preview import SHOWN_CLIPS, preview_clips
from feedline.errors import ConfigError, DataError
from feedline.inspection import Report, Source, spread, tally
from feedline.layouts import text_tables
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

DESCRIPTION = "videos (class folders, a list, a table or shards)"

_CROP, _FRAMES, _MOST_STRIDE = 112, 16, 4
_PLAIN_SUFFIXES = sorted(set(VIDEO_SUFFIXES) - {".ts", ".264", ".265"})  # which also end TypeScript and numbers
_NAMES_A_VIDEO = re.compile(rf"({'|'.join(map(re.escape, _PLAIN_SUFFIXES))})\b", re.IGNORECASE)
_OF_SPEECH = re.compile(r"audio_filepath|recording_id|client_id|\.(wav|flac)\b")


def is_list(source: Source) -> bool:
    """Whether it is a table that plainly names videos, and no manifest of speech."""
    if not source.entry.is_file or source.entry.suffix not in text_tables.SUFFIXES or _OF_SPEECH.search(source.start):
        return False
    return bool(form_of(source.entry) or _NAMES_A_VIDEO.search(source.start)) and _shows_frames(source, or_else=True)


def recognises(source: Source) -> bool:
    """Photographs may have a few videos among them, and recordings their originals beside them."""
    videos = source.listing.count(_PLAIN_SUFFIXES)
    if videos < source.listing.count(IMAGE_SUFFIXES) or 0 < videos <= source.listing.count((".wav", ".flac", ".m4a")):
        return False
    is_evident = videos > 0 and source.entry.suffix not in text_tables.SUFFIXES
    return source.holds(VideoDataModule.schema) and _shows_frames(source, or_else=is_evident)


def inspect(source: Source) -> Report:
    arguments = source.splits(VideoDataModule)
    shown = {"resize": _CROP, "keep_aspect": "pad", "frames": _FRAMES}
    data = source.opened(VideoDataModule, **arguments, **shown)
    dataset: Any = data.open_split("train")
    rows = evenly_spaced(len(dataset), source.most_records or len(dataset))
    found = list(chain.from_iterable(scan(partial(_survey, dataset), rows, source.workers, "Reading videos")))
    sound = {row: each for row, each in zip(rows.tolist(), found, strict=True) if not isinstance(each, DataError)}
    if not sound:
        raise found[0]
    counts, rates, sizes = zip(*sound.values(), strict=True)
    facts = {
        "layout": dataset.records.layout,
        "videos": f"{len(dataset):,}" + (f", of which {len(rows):,} were read" if len(rows) < len(dataset) else ""),
        "frames": spread(np.array(counts)),
        "frames a second": tally(Counter(rates)),
        "sizes": tally(Counter(f"{height}x{width}" for height, width in sizes)),
    }
    labels = dataset.records.labels
    batch = dataset.build(np.array(list(sound))[evenly_spaced(len(sound), SHOWN_CLIPS)], None)
    stride = int(np.clip(np.median(counts) // _FRAMES, 1, _MOST_STRIDE))
    training = {"frames": _FRAMES, "stride": stride, "crop": _CROP, "random_resized_crop": True, "crop_area": [0.4, 1]}
    has_classes = labels is not None and labels.values.dtype.kind == "i"
    return Report(
        facts=facts,
        damaged=[str(each) for each in found if isinstance(each, DataError)],
        datamodule=VideoDataModule,
        arguments=arguments | training | {"mean": "imagenet", "std": "imagenet", "batch_size": 8},
        preview=preview_clips(batch, dataset, Vocabulary(data.classes or [])) or {},
        model="video_classifier.VideoClassifier" if has_classes else None,
        class_count_argument="classes" if has_classes else None,
        for_comparing={"frames": 2, "dtype": "uint8"},
    )


def _shows_frames(source: Source, *, or_else: bool) -> bool:
    """Sound alone comes in the same containers. `or_else` is the answer if no file opens."""
    try:
        dataset: Any = source.opened(VideoDataModule, **source.training(VideoDataModule)).open_split("train")
    except (DataError, ConfigError):
        return or_else
    found = [result_or_damage(dataset.videos.read, row, attrgetter("index")) for row in dataset.videos.probed]
    if any(not isinstance(each, DataError) for each in found):
        return True
    return or_else and not any("no video stream" in str(each) for each in found)


def _survey(dataset: VideoDataset, rows: np.ndarray) -> list[Any]:
    """Each video's number of frames, its rate and its size, or what is wrong with it."""

    def measure(row: int) -> tuple[Any, ...]:
        dataset.check(row)
        index = dataset.videos.read(row, attrgetter("index"))
        is_steady = len(index) < 2 or np.ptp(np.diff(index.times)) <= index.frame_seconds / 4
        rate = (len(index) - 1) / index.times[-1] if len(index) > 1 else 0
        return len(index), f"{rate:.4g}" if is_steady else "variable", index.picture.size

    return [result_or_damage(measure, row) for row in rows.tolist()]
