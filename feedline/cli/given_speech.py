"""Pointing a speech run's `inputs`, `outputs` and `labels` at PATH.

They are looked up by name, and the run's own files may have the same names as PATH's.
"""

import os
from typing import Any

from jsonargparse import Namespace

from feedline.cli.evaluation import Evaluation
from feedline.codecs import AUDIO
from feedline.datamodules import Feature
from feedline.datamodules.sequences.names import files_by_name
from feedline.errors import ConfigError, listed
from feedline.storage import entry_at
from feedline.storage.network.urls import locate
from feedline.storage.patterns import expand


def look_up_in_paths(arguments: Namespace, asked: Evaluation, own_sources: list[Any]) -> None:
    """Point a run's arguments at PATH, and refuse those that only its own recordings have."""
    inputs = arguments.get("inputs") or []
    if _is_given("inputs", asked):
        _take_targets(arguments, asked, own_folders=set(), folder=None)
        return
    if inputs:
        own_folders = _places([feature["folder"] for feature in inputs])
        folder = _read_inputs_from_paths(arguments, asked)
        if folder is None:
            return
        is_new = not _places(folder) <= own_folders
    else:
        own_folders = _places(own_sources)
        is_one_folder = len(asked.paths) == 1 and entry_at(locate(asked.paths[0])).is_folder
        folder = asked.paths[0] if is_one_folder else None
        is_new = not _places(asked.paths) <= own_folders
    if is_new:
        _take_targets(arguments, asked, own_folders, folder)


def _take_targets(arguments: Namespace, asked: Evaluation, own_folders: set[str], folder: str | None) -> None:
    """Look for outputs among PATH's recordings if they lay among the run's. Refuse the run's other targets."""
    if asked.role == "predict":
        return
    if arguments.get("outputs") and not _is_given("outputs", asked):
        for feature in arguments["outputs"]:
            if folder is None or not _places(feature["folder"]) <= own_folders:
                raise ConfigError(
                    f"The run's outputs in {feature['folder']} are those of its own recordings. Name those of "
                    f"{asked.paths[0]} in --data.outputs."
                )
            feature["folder"] = folder
    labels = arguments.get("labels")
    if labels and _are_files(labels) and not _is_given("labels", asked):
        raise ConfigError(
            f"The run's labels in {labels} are those of its own recordings. Name those of {asked.paths[0]} in "
            "--data.labels, or give --data.labels=null if it holds them itself."
        )


def _read_inputs_from_paths(arguments: Namespace, asked: Evaluation) -> str | None:
    """Point `inputs` at PATH, and return that folder. None for a list of names, to look up in the run's folders."""
    inputs = arguments["inputs"]
    endings = (*(feature["ext"].lower() for feature in inputs), *AUDIO)
    entries = [entry_at(path) for path in expand(asked.paths)]
    if all(entry.is_file and entry.name.lower().endswith(endings) for entry in entries):
        if len({entry.path.parent for entry in entries}) > 1:
            raise ConfigError("The run has inputs, which are read from one folder. Give PATH as that folder.")
        folder = str(entries[0].path.parent)
        arguments[asked.role] = list(dict.fromkeys(_without_ending(entry.name, endings) for entry in entries))
    elif len(entries) == 1 and entries[0].is_folder:
        folder = asked.paths[0]
        features = [Feature(folder, feature["ext"]) for feature in inputs]
        if not any(feature.is_audio for feature in features):  # only a folder of audio is a corpus by itself
            arguments[asked.role] = sorted(files_by_name(features[0])) or folder
    else:
        return None
    own_folders = sorted({str(feature["folder"]) for feature in inputs})
    if len(own_folders) > 1:
        raise ConfigError(
            f"The run reads its inputs from several folders, {listed(own_folders)}, and PATH can replace only one. "
            "Name the new ones in --data.inputs."
        )
    for feature in inputs:
        feature["folder"] = folder
    return folder


def _are_files(labels: Any) -> bool:
    """Whether `labels` names files. A regular expression has a group, and reads the label from each name itself."""
    return not isinstance(labels, str) or "(" not in labels or entry_at(locate(labels)).exists


def _is_given(argument: str, asked: Evaluation) -> bool:
    return any(flag.startswith("--data.") and argument in flag.split(".") for flag, _ in asked.flags)


def _places(sources: Any) -> set[str]:
    """The paths among sources, however they are nested and spelled."""
    if isinstance(sources, dict):
        sources = list(sources.values())
    if isinstance(sources, list):
        return {place for each in sources for place in _places(each)}
    if sources is None:
        return set()
    place = locate(sources)
    return {os.path.realpath(place) if isinstance(place, os.PathLike) else str(place)}


def _without_ending(name: str, endings: tuple[str, ...]) -> str:
    """A name without its longest ending, which may have several dots, as ".mel.npy" has."""
    return name[: -max(len(ending) for ending in endings if name.lower().endswith(ending))]
