"""The `feedline` command. Each subcommand is imported when it runs, so `--help` is instant."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from feedline.cli.usage import short_help
from feedline.errors import FeedlineError

# name: (module, help)
_COMMANDS = {
    "fit": ("trainer", "train a model"),
    "validate": ("trainer", "evaluate on the validation sets"),
    "test": ("trainer", "evaluate on the test sets"),
    "predict": ("trainer", "write a table of what a model predicts for new data"),
    "inspect": ("inspect", "report on a source, save a preview and print a config"),
    "convert": ("convert", "write class folders, CIFAR-10 or MNIST to a Caffe LMDB"),
    "generate": ("generate", "write synthetic scenes or robot episodes"),
    "cache": ("cache", "list or remove packs, indexes and kept remote bytes"),
    "doctor": ("doctor", "print versions and devices, and check a config's batches on them"),
    "demo": ("demo", "train on handwritten digits, with no download and no login"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="feedline", epilog="`feedline COMMAND --help` lists its options.")
    parser.add_argument("--version", action="version", version=version("feedline"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    module, _ = _COMMANDS[command]
    if module == "trainer" and {"-h", "--help"} & set(arguments):
        print(short_help(command))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # as configs are, in any locale

    try:
        import_module(f"feedline.cli.{module}").run(command, arguments[1:])
    except FeedlineError as error:
        if os.environ.get("FEEDLINE_TRACEBACK"):
            raise
        print(f"feedline {command}: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as after `| head`
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
