"""The help of the Trainer's commands. LightningCLI's own runs to over 500 lines."""

from importlib.resources import files
from textwrap import fill

_HELP = """\
usage: feedline {command} [--config FILE] [OPTION ...]

Runs Trainer.{command} through LightningCLI. Later options override earlier ones.

  -c, --config FILE      a YAML file, or a shipped config:
{shipped}
  --model CLASS          a LightningModule, such as my_models.Net
  --model.OPTION VALUE   one of its arguments
  --data CLASS           a DataModule, such as LMDBDataModule
  --data.OPTION VALUE    one of its arguments, such as --data.batch_size 64
  --trainer.OPTION VALUE one of the Trainer's, such as --trainer.devices 2
  --seed_everything N    the random seed
{own}
  --print_config         print the whole config as YAML, and exit

The other options:

  --data.help CLASS      those of a DataModule
  --model.help CLASS     those of a model
  --help-all             the Trainer's, and all the rest

For example:

  feedline {command} {example}"""

_FIT = """\
  --resume NAME          start the run NAME, or go on from its latest checkpoint
  --ckpt_path FILE       go on from this checkpoint, in a new run"""
_EVALUATION = "  --ckpt_path FILE       the checkpoint to load"


def shipped_configs() -> dict[str, str]:
    """The path of each, by its name."""
    found = (file for file in files("feedline.configs").iterdir() if file.name.endswith(".yaml"))
    return dict(sorted((file.name.removesuffix(".yaml"), str(file)) for file in found))


def short_help(command: str) -> str:
    shipped = fill(", ".join(shipped_configs()), 80, initial_indent=" " * 25, subsequent_indent=" " * 25)
    if command == "fit":
        own, example = _FIT, "--config cifar10 --data.root cifar --resume first"
    else:
        own, example = _EVALUATION, "--config RUN/config.yaml --ckpt_path RUN/checkpoints/NAME.ckpt"
    return _HELP.format(command=command, shipped=shipped, own=own, example=example)
