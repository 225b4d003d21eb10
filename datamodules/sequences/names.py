"""From a split's source to the names of its utterances, and from a name to its files."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.features import Feature
from feedline.errors import ConfigError, DataError
from feedline.layouts.names import as_typed, read_names, refuse_repeats
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage


def canonical(name: str, features: Sequence[Feature] = ()) -> str:
    """One form for the ways in which people write a name, with or without a known extension."""
    return _without_extension(as_typed(name), features)


def is_folder(source: Any) -> bool:
    return not isinstance(source, list | tuple) and open_source(source).is_folder


def list_names(source: Any, features: Sequence[Feature]) -> list[str]:
    """Sorted, so that a list in another order is the same data."""
    if isinstance(source, list | tuple):
        if not all(isinstance(name, str) for name in source):
            raise ConfigError("A list given as a source must hold names, as strings.")
        names, origin = [canonical(name, features) for name in source], "The list of names"
    else:
        origin = str(entry := open_source(source))
        if entry.is_folder:
            names = _names_of(audio_files(entry), entry, features)
        else:
            names = [canonical(name, features) for name in read_names(entry)]
    refuse_repeats(names, origin)
    return sorted(names)


def audio_files(folder: Entry) -> list[Entry]:
    files = [file for file in folder.files() if file.suffix in AUDIO]
    if not files:
        raise DataError(f"{folder} holds no audio ({' '.join(AUDIO)}). For features alone, give a name list.")
    return files


def audio_feature(folder: Entry) -> Feature:
    """The input that a folder of audio stands for."""
    files = audio_files(folder)
    if len(suffixes := sorted({file.suffix for file in files})) > 1:
        raise DataError(f"{folder} mixes {' and '.join(suffixes)} files. Convert them, or give a name list and inputs.")
    # Damage is reported with that of the other files, when the pack is built.
    probed = (result_or_damage(file.decode, AUDIO[suffixes[0]]) for file in files[:: max(len(files) // 4, 1)])
    channels = Counter(sound.samples.shape[1] for sound in probed if not isinstance(sound, DataError))
    return Feature(folder.path, suffixes[0], dim=channels.most_common(1)[0][0] if channels else 1)


def files_by_name(feature: Feature) -> dict[str, Entry]:
    folder = open_source(feature.folder)
    files = [file for file in folder.files() if file.name.lower().endswith(feature.ext.lower())]
    return dict(zip(_names_of(files, folder, [feature]), files, strict=True))


def files_of(feature: Feature, names: list[str]) -> list[Entry]:
    """Each name's file, which may be absent."""
    found, folder = files_by_name(feature), open_source(feature.folder)
    return [found.get(name) or folder / (name + feature.ext) for name in names]


def _names_of(files: list[Entry], folder: Entry, features: Sequence[Feature]) -> list[str]:
    """Files that would share a canonical name, such as "a b" and " a b", keep their own spellings."""
    spelled = [file.name_below(folder) for file in files]
    names = [canonical(name, features) for name in spelled]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else _without_extension(own, features)
        for name, own in zip(names, spelled, strict=True)
    ]


def _without_extension(name: str, features: Sequence[Feature]) -> str:
    known = (ext for ext in (*(each.ext for each in features), *AUDIO) if name.lower().endswith(ext.lower()))
    return name[: len(name) - len(next(known, ""))]
