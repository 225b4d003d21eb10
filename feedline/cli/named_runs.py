"""`fit --resume NAME`: one folder and one W&B run, however often the command is run."""

import pickle
import re
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from feedline.callbacks import GracefulStop
from feedline.cli.run_lock import lock_run
from feedline.errors import ConfigError, DataError
from feedline.lightning_internals import batches_in_checkpoint, callbacks
from feedline.resuming import moment
from feedline.storage.failures import result_or_damage
from feedline.util.versions import check_version

CONFIG_KEY = "feedline_config"
"""A checkpoint's key for the name of the config that was saved with its run."""

_KEY = "feedline_run"
_VERSION = 1
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")  # what suits both a folder and a W&B id
_ADVICE = "If your own code put such objects there, add --weights_only=false. To start over, remove that file."

_locks: "WeakKeyDictionary[Trainer, BinaryIO]" = WeakKeyDictionary()


class Resumable(NamedTuple):
    """A checkpoint. Of two at one step, the better is an exact one, then that of fewer batches, then the newer."""

    step: int
    exact: bool
    fewest_batches: int
    written: int
    path: Path


class RunName(Callback):
    """Marks checkpoints, as several runs may save into one folder. A run that has stopped early stays stopped."""

    def __init__(self, name: str, *, goes_on: bool) -> None:
        self.name, self.goes_on = name, goes_on

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.goes_on and moment.has_stopped_early(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {"version": _VERSION, "name": self.name}

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _unlock(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        _unlock(trainer)


def _unlock(trainer: Trainer) -> None:
    if trainer in _locks:
        _locks.pop(trainer).close()


def with_named_loggers(trainer: Namespace, name: str) -> Namespace:
    """The Trainer's config, with the name as each logger's version."""
    if not _NAME.fullmatch(name):
        raise ConfigError(f"--resume takes a name of up to 64 letters, digits, dots and dashes, but is {name!r}.")
    trainer = trainer.clone()
    if trainer.logger in (None, True):  # Lightning's default, spelled out
        kind = "TensorBoardLogger" if find_spec("tensorboard") or find_spec("tensorboardX") else "CSVLogger"
        arguments = Namespace(save_dir=str(trainer.default_root_dir or "."), version=None)
        trainer.logger = Namespace(class_path=f"lightning.pytorch.loggers.{kind}", init_args=arguments)
    listed = trainer.logger or []
    if not isinstance(listed, list):
        listed = [listed]
    if listed and "init_args.version" not in listed[0]:
        raise ConfigError(
            f"--resume names the first logger's version, and {listed[0].class_path} has none. List another first."
        )
    for logger in listed:
        if "init_args.version" in logger:
            logger.init_args.version = name
        if logger.class_path.endswith("WandbLogger") and not logger.init_args.get("name"):
            logger.init_args.name = name
    return trainer


def latest_checkpoint(trainer: Trainer, folder: Path, name: str, *, trusted: bool) -> Resumable | None:
    """The run's latest checkpoint, in its folder or wherever its callbacks save.

    So that it stays the latest, the run is locked first.
    """
    places = {Path(each.dirpath) for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None)}  # type: ignore[attr-defined]
    remote = [place for place in (folder, *places) if ":/" in str(place)[2:]]
    if remote:
        raise ConfigError(f"--resume looks for checkpoints on disk, and not in {remote[0]}. Give --ckpt_path instead.")
    if trainer.is_global_zero:
        _locks[trainer] = lock_run(folder, name)
    own = set(folder.rglob("*.ckpt"))
    stops = [Path(each.path) for each in callbacks(trainer) if isinstance(each, GracefulStop) and each.path]
    elsewhere = {path for place in places for path in place.rglob("*.ckpt")}
    elsewhere |= {stop for stop in stops if stop.exists()}
    contents = {path: result_or_damage(read_checkpoint, path, trusted) for path in sorted(own | elsewhere)}
    unread = {path: error for path, error in contents.items() if isinstance(error, DataError)}
    readable = {path: content for path, content in contents.items() if path not in unread}
    latest = max(_resumable(readable, own, name), default=None)
    for path, error in unread.items():
        if latest is None and path in own:  # starting over would hide that the run had come further
            raise DataError(f"The run {name!r} cannot go on. {error} {_ADVICE}")
        warnings.warn(f"--resume passes over a file. {error}", stacklevel=1)
    return latest


def _resumable(contents: dict[Path, Any], own: set[Path], name: str) -> Iterator[Resumable]:
    for path, content in contents.items():
        is_of_the_run = run_name_in(content, path) == name or path in own
        if is_of_the_run and "optimizer_states" in content:
            batches, written = batches_in_checkpoint(content), path.stat().st_mtime_ns
            yield Resumable(content["global_step"], moment.is_exact(content), -batches, written, path)


def run_name_in(checkpoint: dict[str, Any], path: Path) -> str | None:
    mark = checkpoint.get(_KEY)
    if not mark:
        return None
    check_version(f"The run's name in {path}", mark, _VERSION)
    return mark["name"]


def read_checkpoint(path: Path, trusted: bool = False, *, with_values: bool = False) -> dict[str, Any]:
    """A checkpoint whose tensors have no values, or ones that are read from the file only when they are used.

    It is `trusted` only where the user has set `weights_only` to false.
    """
    try:
        device = "cpu" if with_values else "meta"
        content = torch.load(path, map_location=device, weights_only=not trusted, mmap=with_values)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise DataError(
            f"{path} is damaged, is no checkpoint, or holds objects that are unsafe to load ({type(error).__name__})."
        ) from error
    if not isinstance(content, dict) or "state_dict" not in content:
        raise DataError(f"{path} is not a Lightning checkpoint.")
    return content


def refuse_another_model(model: LightningModule, checkpoint: Path, name: str, *, trusted: bool) -> None:
    """Refuse a model that shares no weight's name with the checkpoint. It may add or rename some as it loads them."""
    saved, own = read_checkpoint(checkpoint, trusted)["state_dict"].keys(), model.state_dict().keys()
    shares_no_name = saved and own and saved.isdisjoint(own)
    if shares_no_name and model.strict_loading and not is_overridden("on_load_checkpoint", model):
        raise ConfigError(f"The run {name!r} trained another model, as {checkpoint} shows. Give --resume a new name.")


def keep_earlier_metrics(trainer: Trainer) -> None:
    """Rename an earlier metrics.csv, which a `CSVLogger` would delete."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            earlier = Path(logger.log_dir, "metrics.csv")
            if earlier.exists():
                earlier.rename(new_file(earlier.parent, "metrics", ".csv"))


def new_file(folder: Path, stem: str, suffix: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / (f"{stem}-{number}{suffix}" if number else stem + suffix) for number in count())
    return next(path for path in paths if not path.exists())
