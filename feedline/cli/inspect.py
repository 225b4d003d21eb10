"""`feedline inspect`: what a source holds, a preview, and a config to start from."""

import argparse
import errno
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from feedline.cli.configs import data_parser, datamodule_from, prepared
from feedline.cli.split_report import describe_splits
from feedline.datamodule import DataModule
from feedline.datamodules.episodes import inspection as episodes
from feedline.datamodules.images import file_inspection as image_files
from feedline.datamodules.images import inspection as images
from feedline.datamodules.point_clouds import inspection as point_clouds
from feedline.datamodules.scenes import inspection as scenes
from feedline.datamodules.sequences import inspection as sequences
from feedline.datamodules.trajectories import inspection as trajectories
from feedline.datamodules.voxels import inspection as voxels
from feedline.errors import DataError
from feedline.inspection import Report
from feedline.previews.files import safe_name, save_media
from feedline.sampling.ranks import default_workers
from feedline.storage import open_source
from feedline.storage.network.urls import Access, locate
from feedline.util.arguments import optional_whole_number

# Each has DESCRIPTION, recognises(entry) and inspect(path, most_records, workers).
_SOURCES = (trajectories, episodes, scenes, images, sequences, point_clouds, voxels, image_files)
_MOST_DAMAGED_LISTED = 20
_SAMPLE: dict[str, Any] = {"type": int, "metavar": "N", "help": "read only N evenly spaced records"}


def run(command: str, arguments: list[str]) -> None:
    if any(argument.partition("=")[0] in ("-c", "--config", "--data") for argument in arguments):
        return _inspect_config(command, arguments)
    parser = argparse.ArgumentParser(
        prog=f"feedline {command}",
        description="Report on a source. The output is a config for `feedline fit`, with the report as its comments.",
        epilog="With --config FILE in place of a path, it reports on that config's splits.",
    )
    parser.add_argument("path", help="; or ".join(source.DESCRIPTION for source in _SOURCES))
    parser.add_argument("--val", help="a validation source, in place of a held-out share")
    parser.add_argument("--sample", **_SAMPLE)
    parser.add_argument("--output", type=Path, help="the folder for the preview; by default runs/inspect/PARENT-NAME")
    parser.add_argument("--storage_options", type=yaml.safe_load, metavar="YAML", help="for fsspec, if it is a URL")
    options = parser.parse_args(arguments)
    with replace(Access.of(options.storage_options, None), lends_keys=True).in_force(None):
        _inspect_source(options)


def _inspect_source(options: argparse.Namespace) -> None:
    path: Any = locate(options.path)
    most_records = optional_whole_number("--sample", options.sample, minimum=1)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", category=UserWarning, module=r"(?!feedline\.storage)"
        )  # the report says those
        report = _source_of(path).inspect(path, most_records, default_workers(None) + 1)
        if options.val:
            report.arguments.pop("val_fraction", None)
            report.arguments.pop("episodes", None)
            report.arguments["val"] = str(locate(options.val))
        # The labels of all records are read for this, which --sample is there to avoid.
        splits = (
            []
            if most_records and not options.val
            else _split_lines(report.datamodule(**report.arguments | report.for_comparing), most_records)
        )
    previews = _save_preview(
        report, options.output or Path("runs", "inspect", safe_name(f"{path.parent.name}-{path.name}"))
    )

    lines = [str(path), *(f"  {name}: {fact}" for name, fact in report.facts.items())]
    lines += [f"  damaged: {len(report.damaged):,}", *(f"    {text}" for text in report.damaged[:_MOST_DAMAGED_LISTED])]
    lines += [f"  {line}" for line in splits]
    lines += [f"  preview: {', '.join(map(str, previews))}", ""]
    lines += [
        "Save this as FILE and run: feedline fit --config FILE --resume NAME"
        + ("" if report.model else " --model YOUR.Class")
    ]
    for line in lines:
        print("#", _on_one_line(line))
    print(yaml.safe_dump(_config(report), sort_keys=False, default_flow_style=None, width=120), end="")


def _inspect_config(command: str, arguments: list[str]) -> None:
    parser = data_parser(command, "Report on each split of a config, and on what leaks from training into the others.")
    parser.add_argument("--sample", **_SAMPLE)
    config = parser.parse_args(prepared(arguments))
    most_samples = optional_whole_number("--sample", config.sample, minimum=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* are in both")  # the report says so
        print(*map(_on_one_line, _split_lines(datamodule_from(parser, config), most_samples)), sep="\n")


def _split_lines(data: DataModule, most_samples: int | None) -> list[str]:
    lines, problems = describe_splits(data, most_samples, default_workers(None) + 1)
    return [*lines, *(f"WARNING: {problem}" for problem in problems)]


def _on_one_line(text: str) -> str:
    """A line break in a name must not end a comment."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _source_of(path: Path) -> Any:
    if point_clouds.recognises_hdf5(str(path)):
        return point_clouds
    if not (entry := open_source(path)).exists:
        if set(path.name) & set("*?{"):
            return next((each for each in (trajectories, sequences) if each.recognises_pattern(str(path))), image_files)
        raise DataError(f"Cannot read {path}: {os.strerror(errno.ENOENT)}. Check the path.")
    if sequences.is_manifest(entry):  # before scenes, which take any JSON for theirs
        return sequences
    if (source := next((source for source in _SOURCES if source.recognises(entry)), None)) is None:
        known = "; or ".join(source.DESCRIPTION for source in _SOURCES)
        raise DataError(f"{path} is no source that Feedline knows. Give {known}.")
    return source


def _save_preview(report: Report, folder: Path) -> list[Path]:
    try:
        return [path for name, item in report.preview.items() for path in save_media(folder, name, [item])]
    except OSError as error:
        raise DataError(f"Cannot save the preview in {folder}: {error.strerror}. Choose one with --output.") from error


def _config(report: Report) -> dict[str, Any]:
    def instance(class_path: str, **arguments: Any) -> dict[str, Any]:
        return {"class_path": class_path, "init_args": arguments}

    cadences = ["ValidateEvery"] * bool({"val", "val_fraction"} & report.arguments.keys()) + [
        "VisualizeEvery",
        "SummarizeEvery",
    ]
    callbacks = report.callbacks | {name: {"steps": 250} for name in cadences}
    return {
        "seed_everything": 0,
        **({"model": report.model} if report.model else {}),
        "data": instance(f"feedline.datamodules.{report.datamodule.__name__}", **report.arguments),
        "trainer": {
            "max_steps": 1000,
            "logger": instance(
                "lightning.pytorch.loggers.WandbLogger", project="feedline", save_dir="runs", offline=True
            ),
            "callbacks": [instance(f"feedline.callbacks.{name}", **options) for name, options in callbacks.items()],
        },
    }
