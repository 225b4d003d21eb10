"""`feedline inspect` for speech."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.datamodule import SequenceDataModule
from feedline.datamodules.sequences.names import audio_feature, canonical
from feedline.errors import DataError
from feedline.inspection import Report, spread
from feedline.layouts.names import composed, read_names
from feedline.previews.sheets import MOST_SHOWN
from feedline.sampling.bucketing import padding_share
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.folder import entry_at
from feedline.util.indices import evenly_spaced

DESCRIPTION = "speech (a folder of audio files, or a name list with its audio in a folder nearby)"

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".scp")


def recognises(source: Entry) -> bool:
    if source.is_folder:
        return any(file.suffix in AUDIO for file in source.files())
    return source.suffix in _LIST_SUFFIXES and any(file.suffix in AUDIO for file in _files_of_first_name(source))


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """Reads every file whatever `most_records` says, since training needs the same pack."""
    arguments: dict[str, Any] = {"train": str(path)}
    nearby = {} if (source := open_source(path)).is_folder else _files_of_first_name(source)
    if nearby:
        feature = audio_feature(next(folder for file, folder in nearby.items() if file.suffix in AUDIO))
        arguments["inputs"] = [{"folder": str(feature.folder), "ext": feature.ext, "dim": feature.dim}]
    plain = SequenceDataModule(**arguments, on_error="skip", num_workers=workers, seed=0)
    dataset: Any = plain.open_split("train")
    corpus, damaged = dataset.corpus, list(dataset.known_damage().values())
    if len(damaged) == len(dataset):
        raise DataError(damaged[0])

    lengths, rate, moments = plain.lengths("train"), corpus.sample_rates[0], plain.statistics()
    bucketed = SequenceDataModule(**arguments, on_error="skip", bucket=True, seed=0)
    shares = [padding_share(data.training_order(), lengths) for data in (plain, bucketed)]
    facts = {
        "utterances": f"{len(dataset):,}, {lengths.sum() / rate / 60:,.1f} minutes in all",
        "audio": f"{rate} Hz, {corpus.features[0].dim} channel(s), deviation {moments['input_std'].mean():.3g}",
        "samples": spread(lengths),
        "padding at batch size 32": f"{shares[0]:.0%} in random order, {shares[1]:.0%} with bucket=True",
    }
    if others := [
        f"{folder} ({file.suffix})"
        for file, folder in nearby.items()
        if folder.path != Path(corpus.features[0].folder) and file.suffix not in _LIST_SUFFIXES
    ]:
        facts["other features, to add with their dim and resolution"] = ", ".join(others)
    arguments |= {"bucket": True} | ({"val_fraction": 0.1} if len(lengths) >= 10 else {})
    return Report(
        facts=facts,
        damaged=damaged,
        datamodule=SequenceDataModule,
        arguments=arguments | ({"on_error": "skip"} if damaged else {}),
        preview=plain.preview(plain.batch("train", np.asarray(evenly_spaced(len(lengths), MOST_SHOWN)))),
        model={
            "class_path": "feedline.examples.predictor.FramePredictor",
            "init_args": {"dim": corpus.features[0].dim},
        },
    )


def _files_of_first_name(names_file: Entry) -> dict[Entry, Entry]:
    """With their folders, among those beside the list and beside its own folder."""
    inside, _, stem = canonical(read_names(names_file)[0]).rpartition("/")
    homes = [entry_at(home) for home in names_file.path.parents[:2]]
    found: dict[Entry, Entry] = {}
    for path in (homes[0].path, *(home.path / name for home in homes for name in home.names())):
        with suppress(DataError):  # these are guesses, and most have nothing to do with the list
            place = entry_at(path) / inside
            names = (name for name in place.names() if composed(os.path.splitext(name)[0]) == stem)
            found |= {place / name: entry_at(path) for name in names}
    return found
