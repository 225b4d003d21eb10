"""Noises and impulse responses: an ordinary source, of which any part can be read at the speech's rate."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.datamodules.sequences.corpora.schema import SpeechSchema
from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.resampling import as_floats
from feedline.datamodules.sequences.tracks import Reading
from feedline.errors import DataError
from feedline.layouts.finding import find_records
from feedline.layouts.schema import Request
from feedline.layouts.split_names import SplitChoice
from feedline.layouts.stretches import ALL_CHANNELS, whole_recordings
from feedline.storage.cache.policy import Packing


class Sounds:
    """The first channel of each file of a source. The mean of an array of microphones would be another room.

    Args:
        owner: What messages call the augmentation that reads them.
    """

    def __init__(self, owner: str, source: Any, options: Reading, packing: Packing) -> None:
        request = Request(
            schema=SpeechSchema(),
            split=SplitChoice("train", whole=True, alone=True),
            columns=dict.fromkeys(("text", "speaker", "label")),
            labelled=False,
            cache_dir=options.cache_dir,
            workers=options.workers,
        )
        try:
            records = find_records(source, request)
        except DataError as error:
            raise type(error)(f"{owner} cannot read its source. {error}") from error
        if not records.files:
            raise DataError(f"{owner} takes audio as its source, but {records} is a list of names. Give their folder.")
        stretches = np.array(whole_recordings(len(records)) if records.stretches is None else records.stretches)
        stretches["channel"][stretches["channel"] == ALL_CHANNELS] = 0
        # Under another name in the cache, as a corpus may also be its own babble.
        records = replace(records, stretches=stretches, split_name="first channels")
        self._corpus = Corpus(records, [request.schema.key], options, packing)

        problems = [*self._corpus.damaged.values(), *records.unread.values()]
        self._numbers = np.setdiff1d(np.arange(len(records)), list(self._corpus.damaged))
        if problems and not len(self._numbers):
            raise DataError(f"{owner} cannot read any of its {len(problems):,} file(s). {problems[0]}")
        if problems and not options.thorough:
            raise DataError(
                f"{owner} cannot read {len(problems):,} file(s), which on_error='skip' leaves out. {problems[0]}"
            )
        if problems:
            warnings.warn(f"{owner} skips {len(problems):,} file(s). {problems[0]}", stacklevel=1)
        if self._corpus.rereads():
            warnings.warn(
                f"{records} has long recordings in a lossy format, which {owner} decodes whole each time. "
                "Set pack=True.",
                stacklevel=1,
            )

    def __len__(self) -> int:
        return len(self._numbers)

    def length(self, number: int) -> int:
        return int(self._corpus.frames[0, self._numbers[number]])

    def read(self, number: int, first: int = 0, count: int | None = None) -> np.ndarray:
        """float32 [count]."""
        return as_floats(self._corpus.rows(0, int(self._numbers[number]), first, count))[:, 0]
