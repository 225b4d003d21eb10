"""`feedline inspect` for speech."""

import os
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.corpora import json_manifests, text_manifests
from feedline.datamodules.sequences.corpora.kaldi import RECORDINGS
from feedline.datamodules.sequences.datamodule import SequenceDataModule
from feedline.datamodules.sequences.names import canonical
from feedline.datamodules.sequences.preview import preview_sequences
from feedline.datamodules.sequences.statistics import feature_statistics
from feedline.errors import DataError
from feedline.inspection import Report, Source, spread, tally, without_captions
from feedline.layouts.lines import lines_of
from feedline.layouts.names import composed, read_names
from feedline.layouts.vocabulary import Vocabulary
from feedline.previews.sheets import MOST_SHOWN
from feedline.sampling import make_sampler
from feedline.sampling.batchers import FixedBatcher
from feedline.sampling.bucketing import BucketBatcher, padding_share
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.storage import entry_at
from feedline.storage.entries import Entry
from feedline.util.indices import evenly_spaced

DESCRIPTION = "speech (a corpus folder, a manifest, shards or tables of audio, or a name list with its audio nearby)"

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".scp")
_MANIFEST_WORDS = {*AUDIO, "recording_id", "client_id"}
_MEASURED_UTTERANCES, _PROBED_LINES = 200, 60


def recognises(source: Source) -> bool:
    if source.entry.name == RECORDINGS or (source.entry.is_folder and any(source.listing.paths((RECORDINGS,)))):
        return True
    is_name_list = any(file.suffix in AUDIO for file in _files_of_first_name(source.entry))
    return is_name_list or source.holds(SequenceDataModule.schema)


def is_manifest(source: Source) -> bool:
    file = source.entry
    if file.is_file and file.name.lower().endswith((*json_manifests.SUFFIXES, *text_manifests.SUFFIXES)):
        with suppress(DataError):
            start = " ".join(text for _, text in islice(lines_of(file), _PROBED_LINES)).lower()
            names_audio = not _MANIFEST_WORDS.isdisjoint(re.findall(r"\.?\w+", without_captions(start)))
            return names_audio or ("|" in start and (file.parent / "wavs").exists)
    return False


def inspect(source: Source) -> Report:
    """The report on a corpus. With `--sample`, it reads headers alone, and so finds less damage."""
    arguments = source.splits(SequenceDataModule, bucket=True)
    nearby = _files_of_first_name(source.entry)
    audio = next((file for file in nearby if file.suffix in AUDIO), None)
    if audio:
        dim = audio.decode(AUDIO[audio.suffix]).samples.shape[1]
        arguments["inputs"] = [{"folder": str(nearby[audio].path), "ext": audio.suffix, "dim": dim}]
    datasets = _datasets(arguments, source)
    headers = np.concatenate([each.corpus.tracks[0].headers for each in datasets])
    rates, channels = (Counter(headers[name][headers["rate"] > 0].tolist()) for name in ("rate", "channels"))
    if len(rates) > 1:
        arguments["sample_rate"] = rates.most_common(1)[0][0]
    if len(channels) > 1:
        arguments["mono"] = True
        for feature in arguments.get("inputs", []):
            feature["dim"] = 1
    if len(rates) > 1 or len(channels) > 1:
        datasets = _datasets(arguments, source)

    dataset, damaged = datasets[0], [reason for each in datasets for reason in each.known_damage().values()]
    corpus, sound = dataset.corpus, np.flatnonzero(dataset.segments[:, 2])
    if not len(sound):
        raise DataError(damaged[0])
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
            facts[name] = tally(counts)
    if "speaker" in dataset.texts:
        facts["speakers"] = f"{len(set(dataset.texts['speaker'])):,}"
    if "text" in dataset.texts:
        facts["characters in a transcript"] = spread(np.fromiter(map(len, dataset.texts["text"]), np.int64))
    shares = [padding_share(_order(lengths, bucket=bucket), lengths) for bucket in (False, True)]
    facts["padding at batch size 32"] = f"{shares[0]:.0%} in random order, {shares[1]:.0%} with bucket=True"
    others = [
        f"{folder} ({file.suffix})"
        for file, folder in nearby.items()
        if str(folder.path) != str(corpus.features[0].folder) and file.suffix not in _LIST_SUFFIXES
    ]
    if others:
        facts["other features, to add with their dim and resolution"] = ", ".join(others)
    shown = dataset.build(sound[evenly_spaced(len(sound), MOST_SHOWN)], None)
    return Report(
        facts=facts,
        damaged=damaged,
        datamodule=SequenceDataModule,
        arguments=arguments,
        preview=preview_sequences(shown, dataset, Vocabulary(SequenceDataModule(**arguments).classes or [])) or {},
        model="predictor.FramePredictor",
        model_arguments={"dim": corpus.features[0].dim},
    )


def _datasets(arguments: dict[str, Any], source: Source) -> list[Any]:
    """The datasets of training and evaluation, which need not yet agree in their rates and channels."""
    on_error = "raise" if source.most_records else "skip"
    data = SequenceDataModule(**arguments, on_error=on_error, num_workers=source.workers, pack=False)
    return [data.open_split(role) for role in ("train", "val", "test") if role in arguments]


def _order(lengths: np.ndarray, *, bucket: bool) -> TrainingOrder:
    fixed = FixedBatcher(32, drop_last=False)
    batcher = BucketBatcher(fixed=fixed, lengths=lengths, shuffle=True) if bucket else fixed
    sampler = make_sampler(len(lengths), shuffle=True, replacement=False)
    return TrainingOrder(sampler=sampler, batcher=batcher, seed=0, ranks=Ranks())


def _files_of_first_name(names_file: Entry) -> dict[Entry, Entry]:
    """The files of a list's first name, with their folders. They are sought beside the list and beside its folder."""
    if not names_file.is_file or names_file.suffix not in _LIST_SUFFIXES or names_file.name == RECORDINGS:
        return {}
    inside, _, stem = canonical(read_names(names_file)[0]).rpartition("/")
    homes = [entry_at(home) for home in names_file.path.parents[:2]]
    found: dict[Entry, Entry] = {}
    for path in (homes[0].path, *(home.path / name for home in homes for name in home.names())):
        with suppress(DataError):  # these are guesses, and most have nothing to do with the list
            place = entry_at(path) / inside
            names = (name for name in place.names() if composed(os.path.splitext(name)[0]) == stem)
            found |= {place / name: entry_at(path) for name in names}
    return found
