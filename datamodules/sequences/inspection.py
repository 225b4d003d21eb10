"""`feedline inspect` for speech."""

import os
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.corpora import json_manifests, text_manifests
from feedline.datamodules.sequences.corpora.kaldi import RECORDINGS
from feedline.datamodules.sequences.corpora.schema import SpeechSchema
from feedline.datamodules.sequences.datamodule import SequenceDataModule
from feedline.datamodules.sequences.names import canonical
from feedline.datamodules.sequences.preview import preview_sequences
from feedline.datamodules.sequences.statistics import feature_statistics
from feedline.errors import DataError, listed
from feedline.inspection import Report, own_splits, spread
from feedline.layouts.finding import BULK_SUFFIXES, holds_samples
from feedline.layouts.lines import lines_of
from feedline.layouts.names import composed, read_names
from feedline.layouts.schema import Request
from feedline.layouts.split_names import SplitChoice
from feedline.layouts.vocabulary import Vocabulary
from feedline.previews.sheets import MOST_SHOWN
from feedline.sampling import make_sampler
from feedline.sampling.batchers import FixedBatcher
from feedline.sampling.bucketing import BucketBatcher, padding_share
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.storage import entry_at, open_source
from feedline.storage.entries import Entry
from feedline.storage.patterns import expand
from feedline.util.indices import evenly_spaced

DESCRIPTION = "speech (a corpus folder, a manifest, shards or tables of audio, or a name list with its audio nearby)"

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".scp")
_MANIFEST_WORDS = (*AUDIO, "recording_id", "client_id")
_MEASURED_UTTERANCES, _PROBED_LINES = 200, 60


def recognises(source: Entry) -> bool:
    if source.is_folder:
        files = source.files()
        if any(file.suffix in AUDIO or file.key == (source / RECORDINGS).key for file in files):
            return True
        bulk = (file for file in files if file.name.lower().endswith(BULK_SUFFIXES))
        return (first := next(bulk, None)) is not None and _holds_audio(first)
    if source.name == RECORDINGS or _holds_audio(source) or is_manifest(source):
        return True
    return source.suffix in _LIST_SUFFIXES and any(file.suffix in AUDIO for file in _files_of_first_name(source))


def is_manifest(source: Entry) -> bool:
    if source.is_file and source.name.lower().endswith((*json_manifests.SUFFIXES, *text_manifests.SUFFIXES)):
        with suppress(DataError):
            start = "".join(text for _, text in islice(lines_of(source), _PROBED_LINES)).lower()
            return any(word in start for word in _MANIFEST_WORDS) or ("|" in start and (source.parent / "wavs").exists)
    return False


def recognises_pattern(pattern: Any) -> bool:
    return recognises(open_source(expand(pattern)[0]))


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    """With `most_records`, it reads headers alone, and so finds less damage."""
    arguments: dict[str, Any] = own_splits(SequenceDataModule, str(path))
    is_list = (source := open_source(path)).suffix in _LIST_SUFFIXES and source.is_file and source.name != RECORDINGS
    nearby = _files_of_first_name(source) if is_list else {}
    if nearby:
        file, folder = next((file, folder) for file, folder in nearby.items() if file.suffix in AUDIO)
        dim = file.decode(AUDIO[file.suffix]).samples.shape[1]
        arguments["inputs"] = [{"folder": str(folder.path), "ext": file.suffix, "dim": dim}]
    options: dict[str, Any] = {"on_error": "raise" if most_records else "skip", "num_workers": workers, "pack": False}
    dataset: Any = SequenceDataModule(**arguments, **options).open_split("train")
    headers = (headers := dataset.corpus.tracks[0].headers)[headers["rate"] > 0]
    rates, channels = Counter(headers["rate"].tolist()), Counter(headers["channels"].tolist())
    if len(rates) > 1:
        arguments["sample_rate"] = rates.most_common(1)[0][0]
    if len(channels) > 1:
        arguments |= {"mono": True} | ({"inputs": [arguments["inputs"][0] | {"dim": 1}]} if nearby else {})

    plain = SequenceDataModule(**arguments, **options, seed=0)
    dataset = plain.open_split("train")
    corpus, damaged = dataset.corpus, list(dataset.known_damage().values())
    if len(damaged) == len(dataset):
        raise DataError(damaged[0])
    sound = np.flatnonzero(dataset.segments[:, 2])
    lengths, rate = dataset.segments[sound, 2], corpus.sample_rates[0]
    deviation = feature_statistics(corpus, 0, sound[evenly_spaced(len(sound), _MEASURED_UTTERANCES)]).std.mean()
    seconds = lengths.sum() / rate
    facts = {
        "layout": corpus.utterances.layout,
        "utterances": f"{len(dataset):,}, {seconds / 60:,.1f} minutes in all, or {seconds / 3600:,.2f} hours",
        "audio": f"{rate} Hz, {corpus.features[0].dim} channel(s), deviation {deviation:.3g}",
        "samples": spread(lengths),
    }
    for name, counts in (("stored rates in Hz", rates), ("stored channels", channels)):
        if len(counts) > 1:
            facts[name] = listed(f"{value} ({count:,})" for value, count in counts.most_common())
    if "speaker" in dataset.texts:
        facts["speakers"] = f"{len(set(dataset.texts['speaker'])):,}"
    if "text" in dataset.texts:
        facts["characters in a transcript"] = spread(np.fromiter(map(len, dataset.texts["text"]), np.int64))
    shares = [padding_share(_order(lengths, bucket=bucket), lengths) for bucket in (False, True)]
    facts["padding at batch size 32"] = f"{shares[0]:.0%} in random order, {shares[1]:.0%} with bucket=True"
    if others := [
        f"{folder} ({file.suffix})"
        for file, folder in nearby.items()
        if str(folder.path) != str(corpus.features[0].folder) and file.suffix not in _LIST_SUFFIXES
    ]:
        facts["other features, to add with their dim and resolution"] = ", ".join(others)
    arguments |= {"bucket": True} | ({"val_fraction": 0.1} if len(lengths) >= 10 and "val" not in arguments else {})
    shown = dataset.build(sound[evenly_spaced(len(sound), MOST_SHOWN)], None)
    return Report(
        facts=facts,
        damaged=damaged,
        datamodule=SequenceDataModule,
        arguments=arguments | ({"on_error": "skip"} if damaged else {}),
        preview=preview_sequences(shown, dataset, Vocabulary(plain.classes or [])) or {},
        model={
            "class_path": "feedline.examples.predictor.FramePredictor",
            "init_args": {"dim": corpus.features[0].dim},
        },
    )


def _order(lengths: np.ndarray, *, bucket: bool) -> TrainingOrder:
    fixed = FixedBatcher(32, drop_last=False)
    batcher = BucketBatcher(fixed=fixed, lengths=lengths, shuffle=True) if bucket else fixed
    sampler = make_sampler(len(lengths), shuffle=True, replacement=False)
    return TrainingOrder(sampler=sampler, batcher=batcher, seed=0, ranks=Ranks())


def _holds_audio(file: Entry) -> bool:
    """Of a shard or a table."""
    with suppress(DataError):
        request = Request(schema=SpeechSchema(), split=SplitChoice("train"))
        return file.name.lower().endswith(BULK_SUFFIXES) and holds_samples(file.path, request)
    return False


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
