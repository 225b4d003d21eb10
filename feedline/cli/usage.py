"""The help of the Trainer's commands. LightningCLI's own runs to over 500 lines."""

from importlib.resources import files
from textwrap import fill

_HELP = """\
usage: feedline {command} {usage}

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
_EVALUATION = """\
  --resume NAME          take the config and the best checkpoint of this run,
                         given by its name or its folder
  --ckpt_path FILE       the checkpoint to load, or with --resume also "last"
  PATH                   the data: a file, a folder, a pattern or a URL
  --source NAME          the module of a mixture that reads it"""
_PREDICT = f"""\
{_EVALUATION}
  --output FILE          one row for each sample: .csv, .jsonl, .parquet or
                         .xlsx, or .json for COCO's results
  --overwrite            replace earlier predictions in that file"""


def shipped_configs() -> dict[str, str]:
    """The path of each shipped config, by its name."""
    found = (file for file in files("feedline.configs").iterdir() if file.name.endswith(".yaml"))
    return dict(sorted((file.name.removesuffix(".yaml"), str(file)) for file in found))


def short_help(command: str) -> str:
    shipped = fill(", ".join(shipped_configs()), 80, initial_indent=" " * 25, subsequent_indent=" " * 25)
    usage = "[--resume NAME] [PATH ...] [OPTION ...]"
    own = _EVALUATION
    example = "--resume first"
    if command == "fit":
        usage = "[--config FILE] [OPTION ...]"
        own = _FIT
        example = "--config cifar10 --data.root cifar --resume first"
    elif command == "predict":
        own = _PREDICT
        example = "--resume first new_photos --output predictions.csv"
    return _HELP.format(command=command, usage=usage, shipped=shipped, own=own, example=example)
