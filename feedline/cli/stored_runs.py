"""`validate`, `test` and `predict` with `--resume NAME`: the run's folder, and its config."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from feedline.cli.best_checkpoint import Choice, choose_checkpoint
from feedline.cli.evaluation import Evaluation
from feedline.cli.given_paths import forget_own_set
from feedline.cli.usage import shipped_configs
from feedline.codecs.text import decode_text, decode_yaml
from feedline.errors import ConfigError, DataError, listed
from feedline.storage.containers.folder import entry_at

_CONFIG = re.compile(r"config(?:-(\d+))?\.yaml")
_ROOT_KEYS = ("default_root_dir", "save_dir")
_USUAL_PLACES = ("", "runs/", "runs/*/", "lightning_logs/")
_OTHER_PLACES = ("*/", "*/*/")
_ON_ONE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto", "logger": False}
"""Trainer settings. Training's machines may be far away, and its logger must not write into a run that goes on."""
_LIMITS = ("limit_val_batches", "limit_test_batches", "limit_predict_batches", "overfit_batches")
"""The Trainer's limits, which were chosen for the run's own sets, and would cut PATH short."""


@dataclass(frozen=True)
class StoredRun:
    """A run on disk, with the checkpoint and the config to evaluate."""

    folder: Path
    choice: Choice
    config: str
    """The config, as one line of YAML."""

    @classmethod
    def of(cls, asked: Evaluation, scratch: Path) -> "StoredRun":
        folder = find_run(str(asked.run), _roots_in(asked))
        newest = _read_config(_configs_in(folder)[-1])
        flag = asked.last_value("--weights_only")
        weights_only = newest.get("weights_only") if flag is None else yaml.safe_load(flag)
        trusted = weights_only is False
        choice = choose_checkpoint(
            folder,
            other_folders=[Path(each).expanduser() for each in _values_of(newest.get("trainer"), ("dirpath",))],
            wanted=asked.last_value("--ckpt_path"),
            trusted=trusted,
            scratch=scratch,
        )
        own = [path for path in _configs_in(folder) if path.name == choice.config_name]
        config = _for_evaluation(_read_config(own[0]) if own else newest, asked)
        config["weights_only"] = False if trusted else None
        return cls(folder, choice, yaml.safe_dump(config, default_flow_style=True, sort_keys=False, width=2**30))


def find_run(name: str, roots: list[str]) -> Path:
    """The folder of the run that has this name or path. `roots` are where the command line says that runs are kept."""
    if os.path.basename(name) != name or name in (os.curdir, os.pardir):
        folder = Path(name).expanduser()
        if not _configs_in(folder):
            raise DataError(f"{folder} holds no config.yaml, so it is not the folder of a run.")
        return folder
    given = [f"{glob.escape(os.path.expanduser(root))}/{below}" for root in roots for below in ("", "*/")]
    for places in (given, _USUAL_PLACES, _OTHER_PLACES):
        matches = (Path(path) for place in places for path in sorted(glob.glob(place + glob.escape(name))))
        found = list({path.resolve(): path for path in matches if _configs_in(path)}.values())
        if len(found) > 1:
            folders = listed(os.path.join(os.curdir, path) for path in found)
            raise ConfigError(f"Several runs are called {name!r}: {folders}. Give --resume the folder of one.")
        if found:
            return found[0]
    others = sorted(path.parent.name for place in _USUAL_PLACES for path in Path().glob(f"{place}*/config.yaml"))
    known = f" Here are {listed(others)}." if others else ""
    raise ConfigError(f"There is no run {name!r} under {Path.cwd()}.{known} For one elsewhere, give its folder.")


def _configs_in(folder: Path) -> list[Path]:
    """A run's configs, the oldest first."""
    numbered = []
    for path in folder.glob("config*.yaml"):
        match = _CONFIG.fullmatch(path.name)
        if match:
            numbered.append((int(match[1] or 0), path))
    return [path for _, path in sorted(numbered)]


def _read_config(path: Path) -> dict[str, Any]:
    config = entry_at(path.absolute()).decode(lambda content: decode_yaml(decode_text(content)))
    if not isinstance(config, dict):
        raise DataError(f"{path} is no config: it must be a mapping with a model and data.")
    return config


def _for_evaluation(config: dict[str, Any], asked: Evaluation) -> dict[str, Any]:
    config.pop("ckpt_path", None)  # what training started from
    trainer = dict(config.get("trainer") or {}) | _ON_ONE_DEVICE
    config["trainer"] = trainer
    if trainer.get("accelerator") != "cpu":
        trainer["accelerator"] = "auto"
    if asked.paths:
        for name in _LIMITS:
            trainer.pop(name, None)
        if isinstance(config.get("data"), dict):
            forget_own_set(config["data"], asked.role)
    return config


def _roots_in(asked: Evaluation) -> list[str]:
    """The folders of runs that the flags and configs name, so that those of `fit` find the run again."""
    roots = [value for flag, value in asked.flags if value and flag.rpartition(".")[2] in _ROOT_KEYS]
    for name in asked.values("--config", "-c"):
        path = name if os.path.isfile(name) else shipped_configs().get(name)
        if path:
            trainer = _read_config(Path(path)).get("trainer")
            own = list(_values_of(trainer, _ROOT_KEYS))
            projects = list(_values_of(trainer, ("project",)))
            roots += [os.path.join(root, project) for root in own for project in projects] or own
    return roots


def _values_of(config: Any, keys: tuple[str, ...]) -> Iterator[str]:
    """The texts under these keys, at any depth."""
    if isinstance(config, list):
        for each in config:
            yield from _values_of(each, keys)
    elif isinstance(config, dict):
        for key, value in config.items():
            if key in keys and isinstance(value, str):
                yield value
            else:
                yield from _values_of(value, keys)
