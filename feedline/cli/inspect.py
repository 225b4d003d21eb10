"""`feedline inspect`: what a source holds, a preview, and a config to start from."""

import argparse
import errno
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from feedline.cli.configs import PlainParser, data_parser, datamodule_from, prepared, yaml_value
from feedline.cli.pretrained import find_model, fine_tune, text_tokenizer
from feedline.cli.split_report import class_counts, describe_splits, left_out, open_splits
from feedline.cli.validation import NoValidationError, held_out_share
from feedline.datamodule import DataModule
from feedline.datamodules.detection import inspection as detection
from feedline.datamodules.episodes import inspection as episodes
from feedline.datamodules.images import inspection as images
from feedline.datamodules.point_clouds import inspection as point_clouds
from feedline.datamodules.scenes import inspection as scenes
from feedline.datamodules.sequences import inspection as sequences
from feedline.datamodules.text import inspection as text
from feedline.datamodules.trajectories import inspection as trajectories
from feedline.datamodules.video import inspection as video
from feedline.datamodules.voxels import inspection as voxels
from feedline.delivery.worker_count import default_workers
from feedline.errors import DataError
from feedline.inspection import Report, Source
from feedline.layouts.annotations import refuse_labels_alone
from feedline.previews.files import safe_name, save_media
from feedline.storage import open_source
from feedline.storage.failures import result_or_damage
from feedline.storage.network.urls import Access, locate
from feedline.storage.patterns import expand
from feedline.util.arguments import optional_whole_number

# Each has DESCRIPTION, recognises(source) and inspect(source).
_KINDS = (trajectories, episodes, scenes, detection, video, sequences, point_clouds, voxels, text, images)
_KNOWN = "; or ".join(kind.DESCRIPTION for kind in _KINDS)
_MOST_LISTED = 20
_NOT_CACHED = r"(?!feedline\.(storage|datamodules\.scenes\.readers))"
"""The modules that warn at every opening. The others warn only while an index or a pack is built."""
_SAMPLE: dict[str, Any] = {"type": int, "metavar": "N", "help": "read only N evenly spaced records"}


def run(command: str, arguments: list[str]) -> None:
    if any(argument.partition("=")[0] in ("-c", "--config", "--data") for argument in arguments):
        return _inspect_config(command, arguments)
    parser = PlainParser(
        prog=f"feedline {command}",
        description="Report on a source. The output is a config for `feedline fit`, with the report as its comments.",
        epilog="With --config FILE in place of a path, it reports on that config's splits.",
    )
    parser.add_argument("path", help=_KNOWN)
    parser.add_argument("--val", help="a validation source, in place of its own or a held-out share")
    parser.add_argument("--model", metavar="NAME", help="fine-tune this pretrained model of timm or transformers")
    parser.add_argument("--sample", **_SAMPLE)
    parser.add_argument("--output", type=Path, help="the folder for the preview; by default runs/inspect/PARENT-NAME")
    parser.add_argument("--storage_options", type=yaml_value, metavar="YAML", help="for fsspec, if it is a URL")
    options = parser.parse_args(arguments)
    with replace(Access.of(options.storage_options, None), lends_keys=True).in_force(None):
        _inspect_source(options)


def _inspect_source(options: argparse.Namespace) -> None:
    path: Any = locate(options.path)
    entry = next((entry for entry in map(open_source, expand(options.path)) if entry.exists), None)
    if entry is None:
        raise DataError(f"Cannot read {path}: {os.strerror(errno.ENOENT)}. Check the path.")
    pretrained = None if options.model is None else find_model(options.model)
    source = Source(
        path=str(path),
        entry=entry,
        val=options.val and str(locate(options.val)),
        most_records=optional_whole_number("--sample", options.sample, minimum=1),
        workers=default_workers(None) + 1,
        tokenizer=text_tokenizer(pretrained),
    )
    with _recording(source.warnings):
        warnings.filterwarnings("ignore", category=UserWarning, module=_NOT_CACHED)
        report = _kind_of(source).inspect(source)
        if pretrained:
            fine_tune(report, pretrained, source)
        tried = None if report.damaged else result_or_damage(_try_config, report, source)
        if not isinstance(tried, tuple):
            report.arguments["on_error"] = "skip"
            tried = _try_config(report, source)
        data, split_lines, problems = tried
        damaged, unread = left_out(data)
        config = _config(report, data)
    if pretrained and "model" not in config:
        raise DataError(f"{path} has no classes for {options.model} to learn. Put the samples in a folder for each.")
    damaged = [reason for reason in dict.fromkeys(report.damaged + damaged) if reason not in unread]
    folder = options.output or Path("runs", "inspect", safe_name(f"{path.parent.name}-{path.name}"))

    lines = [f"{name}: {fact}" for name, fact in report.facts.items()]
    for name, reasons in (("damaged", damaged), ("not read", unread)):
        lines += [f"{name}: {len(reasons):,}", *(f"  {reason}" for reason in reasons[:_MOST_LISTED])]
    lines += [*split_lines, f"preview: {', '.join(map(str, _save_preview(report, folder)))}"]
    usage = "Save this as FILE and run: feedline fit --config FILE --resume NAME"
    if "model" not in config:
        usage += " --model YOUR.Class"
    indented = [f"  {line}" for line in lines]
    for line in (str(path), *indented, *_warning_lines(source.warnings + problems), "", usage):
        print("#", _on_one_line(line))
    print(yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120), end="")


def _try_config(report: Report, source: Source) -> tuple[DataModule, list[str], list[str]]:
    """Complete the report's arguments, and give their DataModule, a line for each of its splits, and its warnings."""
    arguments, problems = dict(report.arguments), []
    if "val" not in arguments:
        try:
            arguments |= held_out_share(report.datamodule(**arguments), source)
        except NoValidationError as reason:
            problems.append(f"There is no validation, as {reason}, or give --val.")
    with _recording(problems):
        data = report.datamodule(**arguments)
        data.setup()
    compared = report.datamodule(**arguments | report.for_comparing) if report.for_comparing else data
    lines, leaks = describe_splits(compared, source.most_records, source.workers)
    report.arguments = arguments
    return data, lines, problems + leaks


def _inspect_config(command: str, arguments: list[str]) -> None:
    parser = data_parser(command, "Report on each split of a config, and on what leaks from training into the others.")
    parser.add_argument("--sample", **_SAMPLE)
    config = parser.parse_args(prepared(arguments))
    most_samples = optional_whole_number("--sample", config.sample, minimum=1)
    problems: list[str] = []
    with _recording(problems):
        lines, leaks = describe_splits(datamodule_from(parser, config), most_samples, default_workers(None) + 1)
    print(*map(_on_one_line, lines + _warning_lines(problems + leaks)), sep="\n")


@contextmanager
def _recording(messages: list[str]) -> Iterator[None]:
    """Add the block's warnings for the user to `messages`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    messages += [str(each.message) for each in caught if issubclass(each.category, UserWarning)]


def _warning_lines(messages: list[str]) -> list[str]:
    return ["WARNING: " + message.replace("\n  ", " ") for message in dict.fromkeys(messages)]


def _on_one_line(line: str) -> str:
    """The line with its control characters escaped, as a line break in a name must not end a comment."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def _kind_of(source: Source) -> Any:
    if images.is_lmdb(source.entry) and not episodes.recognises(source):  # an episode may be one too
        return images
    if point_clouds.recognises_hdf5(source):  # robot demonstrations come in the same container
        return point_clouds
    if video.is_list(source):
        return video
    if detection.is_annotation_file(source):
        return detection
    if text.is_corpus_file(source):  # it may mention other files, or lie among them
        return text
    if sequences.is_manifest(source):  # scenes take any JSON for theirs
        return sequences
    for kind in _KINDS:
        if kind.recognises(source):
            return kind
    if source.entry.is_folder:
        refuse_labels_alone(source.listing)
    raise DataError(f"{source.path} is no source that Feedline knows. Give {_KNOWN}.")


def _save_preview(report: Report, folder: Path) -> list[Path]:
    try:
        return [path for name, item in report.preview.items() for path in save_media(folder, name, [item])]
    except OSError as error:
        raise DataError(f"Cannot save the preview in {folder}: {error.strerror}. Choose one with --output.") from error


def _model(report: Report, data: DataModule) -> dict[str, Any]:
    """The config's entry for the example model, if there is one that suits the labels."""
    arguments = dict(report.model_arguments)
    if report.class_count_argument:
        classes = [class_counts(split) for split in open_splits(data).values()]
        if not all(classes):
            return {}
        arguments[report.class_count_argument] = max(len(data.classes or ()), max(map(max, classes)) + 1)
    return {"model": _instance(f"feedline.examples.{report.model}", **arguments)} if report.model else {}


def _instance(class_path: str, **arguments: Any) -> dict[str, Any]:
    return {"class_path": class_path, "init_args": arguments}


def _config(report: Report, data: DataModule) -> dict[str, Any]:
    cadences = ["VisualizeEvery", "SummarizeEvery"]
    if data.split_names("val"):
        cadences.insert(0, "ValidateEvery")
    callbacks = report.callbacks | {name: {"steps": 250} for name in cadences}
    return {
        "seed_everything": 0,
        **_model(report, data),
        "data": _instance(f"feedline.datamodules.{report.datamodule.__name__}", **report.arguments | report.spelled),
        "trainer": {
            "max_steps": 1000,
            "logger": _instance(
                "lightning.pytorch.loggers.WandbLogger", project="feedline", save_dir="runs", offline=True
            ),
            "callbacks": [_instance(f"feedline.callbacks.{name}", **options) for name, options in callbacks.items()],
        },
    }
