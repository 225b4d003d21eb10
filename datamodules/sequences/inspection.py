"""`feedline inspect` for speech."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from feedline.codecs.text import read_names
from feedline.datamodules.sequences.datamodule import SequenceDataModule
from feedline.datamodules.sequences.features import AUDIO_SUFFIXES
from feedline.datamodules.sequences.names import audio_feature, canonical
from feedline.errors import DataError
from feedline.inspection import Report, spread
from feedline.previews.sheets import MOST_SHOWN
from feedline.sampling.bucketing import padding_share
from feedline.storage.folder import files_below
from feedline.util.indices import evenly_spaced

DESCRIPTION = "speech (a folder of audio files, or a name list with its audio in a folder nearby)"

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".scp")


def recognises(path: Path) -> bool:
    if path.is_dir():
        return any(file.suffix.lower() in AUDIO_SUFFIXES for file in files_below(path))
    return path.suffix.lower() in _LIST_SUFFIXES and any(map(_is_audio, _files_of_first_name(path)))


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """Reads every file whatever `most_records` says, since training needs the same pack."""
    arguments: dict[str, Any] = {"train": str(path)}
    nearby = {} if path.is_dir() else _files_of_first_name(path)
    if nearby:
        feature = audio_feature(next(folder for file, folder in nearby.items() if _is_audio(file)))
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
        if folder != Path(corpus.features[0].folder) and file.suffix.lower() not in _LIST_SUFFIXES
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


def _is_audio(file: Path) -> bool:
    return file.suffix.lower() in AUDIO_SUFFIXES


def _files_of_first_name(names_file: Path) -> dict[Path, Path]:
    """With their folders, among those beside the list and beside its own folder."""
    name = Path(canonical(read_names(names_file)[0]))
    homes = (names_file.parent, names_file.parent.parent)
    folders = [homes[0], *(each for home in homes for each in sorted(home.iterdir()) if os.path.isdir(each))]
    return {
        file: folder
        for folder in folders
        if os.access(folder / name.parent, os.R_OK | os.X_OK) and os.path.isdir(folder / name.parent)
        for file in (folder / name.parent).iterdir()
        if file.stem == name.name
    }
