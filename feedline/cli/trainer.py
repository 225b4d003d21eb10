"""`feedline fit | validate | test | predict`: LightningCLI, with configs found by name."""

import os
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import wandb
import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from wandb.errors import Error as WandbError

from feedline.callbacks import GracefulStop
from feedline.cli import named_runs
from feedline.cli.configs import Parser, constructor_errors, prepared
from feedline.cli.last_checkpoint import LastCheckpoint
from feedline.cli.model_flags import ModelFlags
from feedline.errors import ConfigError, DataError
from feedline.lightning_internals import callbacks, move_callback, requeue_signal
from feedline.media import as_text
from feedline.util.hparams import describe_changes, holds_keys, plain_arguments, with_plain_urls
from feedline.util.run_folder import logger_folder, run_folder


def run(command: str, arguments: list[str]) -> None:
    started_by_caller = wandb.run is not None
    if holds_keys(arguments):
        os.environ["WANDB_X_DISABLE_META"] = "true"  # or W&B would record the command line
    run_command(command, ["--help" if argument == "--help-all" else argument for argument in arguments])
    if wandb.run is not None and not started_by_caller:
        wandb.finish()  # or a second command in this process would log into the same run


def run_command(command: str, arguments: list[str]) -> LightningCLI:
    warnings.filterwarnings("ignore", "LightningCLI's args parameter is intended")
    warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")  # between Lightning and torch
    try:
        return _CommandLine(
            args=[command, *prepared(arguments)],
            save_config_callback=_SaveConfigWithRun,
            save_config_kwargs={"save_to_log_dir": False},
            parser_class=Parser,
            parser_kwargs={"prog": "feedline"},
        )
    except (MisconfigurationException, WandbError) as error:
        raise ConfigError(str(error)) from error


class _CommandLine(LightningCLI):
    def add_arguments_to_parser(self, parser: Any) -> None:
        parser.add_argument(
            "--resume", type=str | None, metavar="NAME", help="For fit: start this run, or go on with it."
        )

    def parse_arguments(self, parser: Any, args: Any) -> None:
        super().parse_arguments(parser, args)
        command = self.config.subcommand
        options = self.config[command]
        self._name = options.pop("resume", None)  # or the run's saved config would go on with the run
        if self._name is not None and command != "fit":
            raise ConfigError(f"--resume is for fit. Give {command} a --ckpt_path.")
        checkpoint = options.get("ckpt_path")
        if self._name is None:
            _check_checkpoint(checkpoint)
        else:  # it may be long gone, and the model's arguments must be the same on each start
            self._first_checkpoint, options.ckpt_path = checkpoint, None
        if not checkpoint and command != "fit":
            warnings.warn("There is no --ckpt_path, so the model has the weights that it starts with.", stacklevel=1)
        self._model_flags = ModelFlags.of(args, deepcopy(options.model))
        self._checkpoint, self._for_other_class = options.get("ckpt_path"), None
        if self._model_flags.names_class and self._checkpoint and Path(self._checkpoint).is_file():
            stored = named_runs.read_checkpoint(Path(self._checkpoint))
            self._for_other_class = self._model_flags.arguments_for_other_class(stored)
        if self._for_other_class is not None:
            options.ckpt_path = None  # or Lightning would import the checkpoint's class, which may be gone

    def before_instantiate_classes(self) -> None:
        """By now Lightning has put the checkpoint's arguments in place of the model's."""
        command = str(self.subcommand)
        if self._for_other_class is not None:
            model = {"class_path": self.config[command].model.class_path, "init_args": self._for_other_class}
            self.config = self.parser.parse_object({command: {"model": model}}, self.config)
            self.config[command].ckpt_path = self._checkpoint
        self._model_flags.put_into(self.config[command].model)

    def instantiate_classes(self) -> None:
        self._given_trainer = self.config[str(self.subcommand)].trainer
        if self._name is not None:
            self.config.fit.trainer = named_runs.with_named_loggers(self._given_trainer, self._name)
        with constructor_errors():
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self._name is not None:
            self.config.fit.trainer = self._given_trainer  # as it is to be saved
            made = self.config_init.fit.trainer
            root, logger = (
                made.default_root_dir or ".",
                made.logger[0] if isinstance(made.logger, list) and made.logger else made.logger,
            )
            # Lightning keeps the checkpoints of a SLURM requeue there, and resumes from any that it finds.
            kwargs["default_root_dir"] = logger_folder(logger, root) if logger else Path(root, self._name)
        try:
            return super().instantiate_trainer(**kwargs)
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error)) from error

    def fit(self, **arguments: Any) -> None:
        trainer, trusted = self.trainer, arguments.get("weights_only") is False
        stop = next((each for each in callbacks(trainer) if isinstance(each, GracefulStop)), None)
        if stop is None and (trainer.checkpoint_callback or self._name):
            move_callback(trainer, stop := GracefulStop(), 0)
        if stop is not None:
            stop.how_to_resume = "To go on, give that file as --ckpt_path."
        folder = None
        if self._name is not None and stop is not None:
            folder = os.path.join(trainer.default_root_dir, "checkpoints")  # a ModelCheckpoint's may serve several runs
            stop.path = stop.path or (None if requeue_signal(trainer) else os.path.join(folder, "stopped.ckpt"))
            stop.how_to_resume = "To go on, run the same command again."
            arguments["ckpt_path"] = self._join_named_run(self._name, trusted=trusted)
        _warn_of_changed_model(self.model, arguments["ckpt_path"], trusted=trusted)
        move_callback(trainer, LastCheckpoint(folder), 0)
        trainer.fit(**arguments)

    def predict(self, **arguments: Any) -> None:
        """Lightning would throw the predictions away."""
        predictions = self.trainer.predict(**arguments)
        folder = self.trainer.strategy.broadcast(run_folder(self.trainer) if self.trainer.is_global_zero else Path())
        if predictions is not None:
            rank = f"-rank{self.trainer.global_rank}" if self.trainer.world_size > 1 else ""
            torch.save(predictions, path := named_runs.new_file(folder, f"predictions{rank}", ".pt"))
            print(f"Predictions: {as_text(path)}")

    def _join_named_run(self, name: str, *, trusted: bool) -> Any:
        """The checkpoint to go on from, if there is one."""
        warnings.filterwarnings("ignore", "(Checkpoint|Experiment logs) directory .* exists and is not empty")
        latest = named_runs.latest_checkpoint(self.trainer, Path(self.trainer.default_root_dir), name, trusted=trusted)
        move_callback(self.trainer, named_runs.RunName(name, goes_on=latest is not None), 0)
        if latest is None:
            _check_checkpoint(self._first_checkpoint, trusted)
        else:
            named_runs.refuse_another_model(self.model, latest.path, name, trusted=trusted)
        if self.trainer.is_global_zero:
            named_runs.keep_earlier_metrics(self.trainer)
            print(f"Run {name} goes on from step {latest.step}." if latest else f"Run {name} starts.", flush=True)
        return str(latest.path) if latest else self._first_checkpoint


class _SaveConfigWithRun(SaveConfigCallback):
    """Lightning's own puts all W&B runs' configs in one place, which stops the second run."""

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        config = self.config.clone()
        config.pop("resume", None)
        text, folder = self.parser.dump(with_plain_urls(config), skip_none=False), run_folder(trainer)
        for logger in trainer.loggers:
            logger.log_hyperparams({"data": yaml.safe_load(text).get("data")})
        if not any(earlier.read_bytes() == text.encode() for earlier in folder.glob("config*.yaml")):
            named_runs.new_file(folder, "config", ".yaml").write_bytes(text.encode())


def _check_checkpoint(given: Any, trusted: bool = False) -> None:
    if not given or given in ("best", "last", "hpc") or ":" in str(given):
        return
    if (path := Path(given)).is_dir() and not any(path.glob("**/*.ckpt")):
        return  # a sharded strategy's own format
    try:
        if not path.is_file():
            raise DataError(f"There is no checkpoint file at {path}.")
        named_runs.read_checkpoint(path, trusted)
    except DataError as error:
        raise DataError(f"{error} Give the .ckpt file that fit printed.") from error


def _warn_of_changed_model(model: LightningModule, checkpoint: Any, *, trusted: bool) -> None:
    if checkpoint and Path(checkpoint).is_file():
        saved = plain_arguments(named_runs.read_checkpoint(Path(checkpoint), trusted).get("hyper_parameters", {}))
        if changes := describe_changes(saved, plain_arguments(model.hparams)):
            warnings.warn(
                f"The model is built with other arguments than the checkpoint's: {changes}. The optimizer and its "
                "schedule still come from the checkpoint, the learning rate included.",
                stacklevel=1,
            )
