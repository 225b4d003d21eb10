"""`feedline fit | validate | test | predict`: LightningCLI, with configs found by name."""

import pickle
import warnings
from itertools import count
from pathlib import Path
from typing import Any

import torch
import wandb
import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from wandb.errors import Error as WandbError

from feedline.cli.configs import Parser, constructor_errors, prepared
from feedline.errors import ConfigError, DataError
from feedline.media import as_text
from feedline.util.run_folder import run_folder


def run(command: str, arguments: list[str]) -> None:
    started_by_caller = wandb.run is not None
    run_command(command, arguments)
    if wandb.run is not None and not started_by_caller:
        wandb.finish()  # or a second command in this process would log into the same run


def run_command(command: str, arguments: list[str]) -> LightningCLI:
    warnings.filterwarnings("ignore", "LightningCLI's args parameter is intended")
    warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")  # between Lightning and torch
    try:
        cli = _CommandLine(
            args=[command, *prepared(arguments)],
            save_config_callback=_SaveConfigWithRun,
            save_config_kwargs={"save_to_log_dir": False},
            parser_class=Parser,
            parser_kwargs={"prog": "feedline"},
        )
    except (MisconfigurationException, WandbError) as error:
        raise ConfigError(str(error)) from error
    checkpoint = getattr(cli.trainer.checkpoint_callback, "best_model_path", None)
    if command == "fit" and checkpoint and cli.trainer.is_global_zero:
        print(f"Checkpoint: {as_text(checkpoint)}")
    return cli


class _CommandLine(LightningCLI):
    def parse_arguments(self, parser: Any, args: Any) -> None:
        super().parse_arguments(parser, args)
        checkpoint = self.config[self.config.subcommand].get("ckpt_path")
        if checkpoint and checkpoint not in ("best", "last", "hpc") and ":" not in str(checkpoint):
            _check_checkpoint(Path(checkpoint))
        if not checkpoint and self.config.subcommand != "fit":
            warnings.warn("There is no --ckpt_path, so the model has the weights that it starts with.", stacklevel=1)

    def predict(self, **arguments: Any) -> None:
        """Lightning would throw the predictions away."""
        predictions = self.trainer.predict(**arguments)
        folder = self.trainer.strategy.broadcast(run_folder(self.trainer) if self.trainer.is_global_zero else Path())
        if predictions is not None:
            rank = f"-rank{self.trainer.global_rank}" if self.trainer.world_size > 1 else ""
            torch.save(predictions, path := _new_file(folder, f"predictions{rank}", ".pt"))
            print(f"Predictions: {as_text(path)}")

    def instantiate_classes(self) -> None:
        with constructor_errors():
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        try:
            return super().instantiate_trainer(**kwargs)
        except ValueError as error:
            raise ConfigError(str(error)) from error


class _SaveConfigWithRun(SaveConfigCallback):
    """Lightning's own puts all W&B runs' configs in one place, which stops the second run."""

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        text = self.parser.dump(self.config, skip_none=False)
        for logger in trainer.loggers:
            logger.log_hyperparams({"data": yaml.safe_load(text).get("data")})
        _new_file(run_folder(trainer), "config", ".yaml").write_text(text, encoding="utf-8")


def _new_file(folder: Path, stem: str, suffix: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / (f"{stem}-{number}{suffix}" if number else stem + suffix) for number in count())
    return next(path for path in paths if not path.exists())


def _check_checkpoint(path: Path) -> None:
    if path.is_dir() and not any(path.glob("**/*.ckpt")):
        return  # a sharded strategy's own format
    if not path.is_file():
        raise DataError(f"There is no checkpoint file at {path}. Give the .ckpt file that fit printed.")
    try:
        content = torch.load(path, map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise DataError(
            f"{path} is damaged, is no checkpoint, or holds objects that are unsafe to load "
            f"({type(error).__name__}). Give another checkpoint."
        ) from error
    if not isinstance(content, dict) or "state_dict" not in content:
        raise DataError(f"{path} is not a Lightning checkpoint. Give the .ckpt file that fit printed.")
