"""`feedline fit | validate | test | predict`: LightningCLI, with configs found by name."""

import os
import tempfile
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

from feedline.callbacks import GracefulStop, PredictionWriter
from feedline.cli import named_runs
from feedline.cli.best_checkpoint import SameCheckpoint
from feedline.cli.configs import Parser, constructor_errors, prepared
from feedline.cli.data_help import data_help
from feedline.cli.evaluation import Evaluation
from feedline.cli.given_paths import put_paths
from feedline.cli.last_checkpoint import LastCheckpoint
from feedline.cli.model_flags import ModelFlags
from feedline.cli.stored_runs import StoredRun
from feedline.datamodule import DataModule
from feedline.errors import ConfigError, DataError
from feedline.lightning_internals import callbacks, move_callback, requeue_signal
from feedline.media import as_text
from feedline.predictions.output import checked_path, refuse_existing
from feedline.storage.writing import new_path
from feedline.util.hparams import describe_changes, holds_keys, plain_arguments, with_plain_urls
from feedline.util.run_folder import logger_folder, run_folder


def run(command: str, arguments: list[str]) -> None:
    asked_help = data_help(arguments)
    if asked_help:
        print(asked_help)
        return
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
        if command == "fit":
            return _Training(command, arguments)
        asked = Evaluation.of(command, arguments)
        if asked.output:
            checked_path(asked.output)
        with tempfile.TemporaryDirectory(prefix="feedline-") as scratch:
            return _Evaluating(asked, StoredRun.of(asked, Path(scratch)) if asked.run else None)
    except (MisconfigurationException, WandbError) as error:
        raise ConfigError(str(error)) from error


class _CommandLine(LightningCLI):
    """What all four commands share: flags for the model win over a checkpoint, and mistakes get one line."""

    def __init__(self, command: str, arguments: list[str], *, saves_config: bool = True) -> None:
        super().__init__(
            args=[command, *prepared(arguments)],
            save_config_callback=_SaveConfigWithRun if saves_config else None,
            save_config_kwargs={"save_to_log_dir": False},
            parser_class=Parser,
            parser_kwargs={"prog": "feedline"},
        )

    def add_arguments_to_parser(self, parser: Any) -> None:
        parser.add_argument("--resume", type=str | None, metavar="NAME", help="The run to start, go on with or use.")

    def take_options(self, options: Any, name: str | None) -> None:
        """Settle the parsed options. `name` is that of `--resume`."""
        raise NotImplementedError

    def parse_arguments(self, parser: Any, args: Any) -> None:
        super().parse_arguments(parser, args)
        options = self.config[self.config.subcommand]
        name = options.pop("resume", None)  # or the run's saved config would go on with the run
        self.take_options(options, name)
        self._model_flags = ModelFlags.of(args, deepcopy(options.model))
        self._checkpoint = options.get("ckpt_path")
        self._for_other_class = None
        if self._model_flags.names_class and self._checkpoint and Path(self._checkpoint).is_file():
            stored = named_runs.read_checkpoint(Path(self._checkpoint))
            self._for_other_class = self._model_flags.arguments_for_other_class(stored)
        if self._for_other_class is not None:
            options.ckpt_path = None  # or Lightning would import the checkpoint's class, which may be gone

    def before_instantiate_classes(self) -> None:
        """Put back what the flags say of the model, which Lightning has replaced with the checkpoint's arguments."""
        command = str(self.subcommand)
        if self._for_other_class is not None:
            model = {"class_path": self.config[command].model.class_path, "init_args": self._for_other_class}
            self.config = self.parser.parse_object({command: {"model": model}}, self.config)
            self.config[command].ckpt_path = self._checkpoint
        self._model_flags.put_into(self.config[command].model)

    def instantiate_classes(self) -> None:
        with constructor_errors():
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        try:
            return super().instantiate_trainer(**kwargs)
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error)) from error


class _Training(_CommandLine):
    """`feedline fit`."""

    def take_options(self, options: Any, name: str | None) -> None:
        self._name = name
        if name is None:
            _check_checkpoint(options.get("ckpt_path"))
        else:  # it may be long gone, and the model's arguments must be the same on each start
            self._first_checkpoint = options.get("ckpt_path")
            options.ckpt_path = None

    def instantiate_classes(self) -> None:
        self._given_trainer = self.config.fit.trainer
        if self._name is not None:
            self.config.fit.trainer = named_runs.with_named_loggers(self._given_trainer, self._name)
        super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self._name is not None:
            self.config.fit.trainer = self._given_trainer  # as it is to be saved
            made = self.config_init.fit.trainer
            root = made.default_root_dir or "."
            logger = made.logger[0] if isinstance(made.logger, list) and made.logger else made.logger
            # Lightning keeps the checkpoints of a SLURM requeue there, and resumes from any that it finds.
            kwargs["default_root_dir"] = logger_folder(logger, root) if logger else Path(root, self._name)
        return super().instantiate_trainer(**kwargs)

    def fit(self, **arguments: Any) -> None:
        trainer = self.trainer
        trusted = arguments.get("weights_only") is False
        stop = next((each for each in callbacks(trainer) if isinstance(each, GracefulStop)), None)
        if stop is None and (trainer.checkpoint_callback or self._name):
            stop = GracefulStop()
            move_callback(trainer, stop, 0)
        if stop is not None:
            stop.how_to_resume = "To go on, give that file as --ckpt_path."
        folder = stopped = None
        if self._name is not None and stop is not None:
            folder = os.path.join(trainer.default_root_dir, "checkpoints")  # a ModelCheckpoint's may serve several runs
            if not stop.path and not requeue_signal(trainer):
                stopped = os.path.join(folder, "stopped.ckpt")
                stop.path = stopped
            stop.how_to_resume = "To go on, run the same command again."
            arguments["ckpt_path"] = self._join_named_run(self._name, trusted=trusted)
        _warn_of_changed_model(self.model, arguments["ckpt_path"], trusted=trusted)
        move_callback(trainer, LastCheckpoint(folder, stopped), 0)
        trainer.fit(**arguments)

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


class _Evaluating(_CommandLine):
    """`feedline validate`, `test` and `predict`."""

    def __init__(self, asked: Evaluation, run: StoredRun | None) -> None:
        self._asked, self._run = asked, run
        stored = [f"--config={run.config}"] if run else []
        super().__init__(asked.command, [*stored, *asked.words()], saves_config=run is None)

    def take_options(self, options: Any, name: str | None) -> None:
        if self._run is not None:
            options.ckpt_path = None  # the run's config has the model's arguments already
        elif name is not None:
            raise ConfigError(f"The config names the run {name!r}. To {self._asked.command} it, add --resume {name}.")
        elif options.get("ckpt_path"):
            _check_checkpoint(options.ckpt_path)
        else:
            warnings.warn(
                "There is no --ckpt_path or --resume, so the model has the weights that it starts with.", stacklevel=1
            )

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        put_paths(self.config[self._asked.command].get("data"), self._asked)

    def validate(self, **arguments: Any) -> None:
        self.trainer.validate(**self._completed(arguments))

    def test(self, **arguments: Any) -> None:
        self.trainer.test(**self._completed(arguments))

    def predict(self, **arguments: Any) -> None:
        trainer = self.trainer
        output: Any = self._asked.output
        if not output and self._run and not self._writers():
            output = named_runs.new_file(self._run.folder, "predictions", ".csv")
        if output:
            writer = PredictionWriter(output, self._asked.overwrite)
            if trainer.world_size == 1:  # before the data is opened, which may take long
                refuse_existing(writer.path, self.datamodule, overwrite=writer.overwrite)
            move_callback(trainer, writer, len(callbacks(trainer)))
        if self._writers() and arguments.get("return_predictions") is None:
            arguments["return_predictions"] = False
        predictions = trainer.predict(**self._completed(arguments))
        if predictions is not None:
            self._save(predictions)
        for each in self._writers():
            if trainer.is_global_zero and each.path.exists():
                print(f"Predictions: {as_text(each.path)}")

    def _writers(self) -> list[PredictionWriter]:
        return [each for each in callbacks(self.trainer) if isinstance(each, PredictionWriter)]

    def _save(self, predictions: Any) -> None:
        """Save the predictions, which Lightning would throw away."""
        trainer = self.trainer
        folder = trainer.strategy.broadcast(run_folder(trainer) if trainer.is_global_zero else Path())
        rank = f"-rank{trainer.global_rank}" if trainer.world_size > 1 else ""
        path = named_runs.new_file(folder, f"predictions{rank}", ".pt")
        with new_path(path) as draft:
            torch.save(predictions, draft)
        print(f"Predictions: {as_text(path)}")

    def _completed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The Trainer's arguments, with the run's checkpoint."""
        command, role = self._asked.command, self._asked.role
        if isinstance(self.datamodule, DataModule) and not self.datamodule.split_names(role):
            raise ConfigError(f"There is no '{role}' data. Give its path, as in: feedline {command} … PATH")
        if self._run is None:
            return arguments
        choice = self._run.choice
        warnings.filterwarnings("ignore", "The dirpath has changed|Be aware that when using `ckpt_path`")
        move_callback(self.trainer, SameCheckpoint(choice), 0)
        if self.trainer.is_global_zero:
            print(as_text(choice.describe()), flush=True)
        return arguments | {"ckpt_path": str(choice.copy or choice.path)}


class _SaveConfigWithRun(SaveConfigCallback):
    """Saves the config in its run's folder. Lightning's own puts all W&B runs' in one place, which stops the second."""

    _file_name: str | None = None

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        config = self.config.clone()
        config.pop("resume", None)
        text = self.parser.dump(with_plain_urls(config), skip_none=False)
        folder = run_folder(trainer)
        for logger in trainer.loggers:
            logger.log_hyperparams({"data": yaml.safe_load(text).get("data")})
        file = next((each for each in folder.glob("config*.yaml") if each.read_bytes() == text.encode()), None)
        if file is None:
            file = named_runs.new_file(folder, "config", ".yaml")
            file.write_bytes(text.encode())
        self._file_name = file.name

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Note the config's name, as a run may have several, and the newest may be that of a start that failed."""
        checkpoint[named_runs.CONFIG_KEY] = self._file_name


def _check_checkpoint(given: Any, trusted: bool = False) -> None:
    if not given or given in ("best", "last", "hpc") or ":" in str(given):
        return
    path = Path(given)
    if path.is_dir() and not any(path.glob("**/*.ckpt")):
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
        changes = describe_changes(saved, plain_arguments(model.hparams))
        if changes:
            warnings.warn(
                f"The model is built with other arguments than the checkpoint's: {changes}. The optimizer and its "
                "schedule still come from the checkpoint, the learning rate included.",
                stacklevel=1,
            )
