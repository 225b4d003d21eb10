"""From a split's source to the names of its utterances, and from a name to its files."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feedline.codecs.guard import reading
from feedline.codecs.text import read_names
from feedline.datamodules.sequences.features import AUDIO_SUFFIXES, Feature, read_audio
from feedline.errors import ConfigError, DataError
from feedline.storage.folder import files_below
from feedline.util.arguments import as_path


def canonical(name: str, features: Sequence[Feature] = ()) -> str:
    """With forward slashes, composed accents (macOS stores them apart), and no known extension."""
    name = unicodedata.normalize("NFC", name.strip()).replace("\\", "/").removeprefix("./")
    known = (ext for ext in (*(each.ext for each in features), *AUDIO_SUFFIXES) if name.lower().endswith(ext.lower()))
    return name[: len(name) - len(next(known, ""))]


def list_names(source: Any, features: Sequence[Feature]) -> list[str]:
    """Sorted, so that a list in another order is the same data."""
    if isinstance(source, list | tuple):
        if not all(isinstance(name, str) for name in source):
            raise ConfigError("A list given as a source must hold names, as strings.")
        listed, origin = list(source), "The list of names"
    elif (path := as_path(source)).is_dir():
        listed, origin = [file.relative_to(path).as_posix() for file in audio_files(path)], str(path)
    else:
        listed, origin = read_names(path), str(path)
    names = sorted(canonical(name, features) for name in listed)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{origin} has the name {repeated[0]!r} more than once. Keep one.")
    return names


def audio_files(folder: Path) -> list[Path]:
    files = [file for file in files_below(folder) if file.suffix.lower() in AUDIO_SUFFIXES]
    if not files:
        raise DataError(f"{folder} holds no audio ({' '.join(AUDIO_SUFFIXES)}). For features alone, give a name list.")
    return files


def audio_feature(folder: Path) -> Feature:
    """The input that a folder of audio stands for."""
    files = audio_files(folder)
    if len(suffixes := sorted({file.suffix.lower() for file in files})) > 1:
        raise DataError(f"{folder} mixes {' and '.join(suffixes)} files. Convert them, or give a name list and inputs.")
    channels: Counter[int] = Counter()
    for file in files[:: max(len(files) // 4, 1)]:
        try:
            with reading(file):
                channels[read_audio(file)[0].shape[1]] += 1
        except DataError:
            continue  # reported with the others when the pack is built
    return Feature(folder, suffixes[0], dim=channels.most_common(1)[0][0] if channels else 1)


def files_by_name(feature: Feature) -> dict[str, Path]:
    folder = as_path(feature.folder)
    files = [file for file in files_below(folder) if file.name.lower().endswith(feature.ext.lower())]
    return {canonical(file.relative_to(folder).as_posix(), [feature]): file for file in files}
