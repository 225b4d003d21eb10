"""Putting the PATH of `feedline validate`, `test` or `predict` into a config's DataModule."""

import pydoc
from typing import Any

from jsonargparse import Namespace

from feedline.cli.evaluation import Evaluation
from feedline.cli.given_speech import look_up_in_paths
from feedline.datamodules import SceneDataModule, ScenePairDataModule
from feedline.datasets.sources import role_of
from feedline.errors import ConfigError, listed
from feedline.storage.network.urls import locate
from feedline.storage.patterns import expand

_HOLD_OUT = {"val": ("val_fraction", "fold"), "test": ("test_fraction",), "predict": ()}
_BY_SPLIT = ("splits", "episodes", "image_root", "masks", "video_root")
"""The arguments that may be {split: value}."""
_OF_OTHER_DATA = ("episodes", "taskvars", "max_episodes_per_taskvar", "unique", "overfit", "audio_root", "video_root")
"""The arguments that are about a run's own data, and would drop or replace samples of PATH unasked."""
_FOLDERS = ("image_root", "masks")
"""The arguments that may name one folder for all splits, where files may have the same names as PATH's."""


def forget_own_set(data: Any, role: str) -> None:
    """Take out of a run's stored config what it says of the set that PATH replaces."""
    arguments = data.get("init_args") or {}
    for module in _modules_of(arguments).values():
        forget_own_set(module, role)
    for name in _FOLDERS:
        if isinstance(arguments.get(name), str) and "{stem}" not in arguments[name]:
            arguments[name] = dict.fromkeys(("train", "val", "test"), arguments[name])
    for name in _BY_SPLIT:
        if isinstance(arguments.get(name), dict):
            kept = {split: value for split, value in arguments[name].items() if role_of(split) != role}
            arguments[name] = kept or None
    for name in _OF_OTHER_DATA:
        if not isinstance(arguments.get(name), dict):
            arguments.pop(name, None)


def put_paths(data: Namespace | None, asked: Evaluation) -> None:
    """Make PATH the set to evaluate. In a mixture, the module that `--source` names gets it, and the others none."""
    if not asked.paths and asked.source is None:
        return
    if data is None:
        raise ConfigError("PATH needs a DataModule to read it. Give --resume NAME, --config FILE or --data CLASS.")
    modules = _modules_of(data.get("init_args") or {})
    if asked.source is not None and not modules:
        raise ConfigError(f"--source names one module of a mixture, and {data.class_path} is none. Leave it out.")
    chosen = data
    if modules:
        chosen = _chosen_module(modules, asked.source)
        for other in modules.values():
            if other is not chosen:
                _drop_set(other, asked.role)
    if not asked.paths:
        return
    if f"init_args.{asked.role}" not in chosen:
        raise ConfigError(f"{chosen.class_path} has no argument {asked.role!r} to take {asked.paths[0]}.")
    own_sources = [chosen.init_args.get(role) for role in ("train", "val", "test")]
    _drop_set(data, asked.role)
    _drop_set(chosen, asked.role)
    chosen.init_args[asked.role] = _source_for(chosen.class_path, asked.paths)
    if asked.run and "inputs" in chosen.init_args:
        look_up_in_paths(chosen.init_args, asked, own_sources)


def _modules_of(arguments: Any) -> dict[str, Any]:
    """A mixture's modules, by their names or else their numbers."""
    modules = arguments.get("modules")
    if isinstance(modules, list):
        modules = {str(number): module for number, module in enumerate(modules)}
    if not isinstance(modules, dict):
        return {}
    return {name: each for name, each in modules.items() if isinstance(each, dict | Namespace)}


def _chosen_module(modules: dict[str, Namespace], name: str | None) -> Namespace:
    if name is None and len(modules) == 1:
        return next(iter(modules.values()))
    if name is None:
        raise ConfigError(f"The data is a mixture. Say which module reads PATH, with --source: {listed(modules)}.")
    if name not in modules:
        raise ConfigError(f"The mixture has no module {name!r}. --source takes one of {listed(modules)}.")
    return modules[name]


def _drop_set(data: Namespace, role: str) -> None:
    arguments = data.get("init_args") or Namespace()
    dropped = [role, *_HOLD_OUT[role]]
    holding = [name for names in _HOLD_OUT.values() for name in names if arguments.get(name)]
    if holding and set(holding) <= set(dropped):
        dropped += ["stratify", "group_by"]
    for name in dropped:
        if name in arguments:
            arguments[name] = None


def _source_for(class_path: str, paths: list[str]) -> Any:
    kind = pydoc.locate(class_path)
    if isinstance(kind, type) and issubclass(kind, SceneDataModule | ScenePairDataModule):  # a file is a whole set
        paths = [file for path in paths for file in _files_of(path)]
        if len(paths) > 1:
            return {path: path for path in paths}
    return paths[0] if len(paths) == 1 else paths


def _files_of(path: str) -> list[str]:
    """The files that a path or a pattern names. A plain URL stays as it is given, with its keys."""
    files = expand(path)
    return [path] if files == [locate(path)] else list(map(str, files))
