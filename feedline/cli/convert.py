"""`feedline convert`: write a database that Caffe and Feedline both read."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from feedline.datamodules.images.convert.conversion import Conversion, Original, class_folders, torchvision_split
from feedline.datamodules.images.convert.writer import write_lmdb
from feedline.delivery.worker_count import default_workers
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.layouts.vocabulary import CLASSES_FILE, read_classes_file
from feedline.media import as_text
from feedline.storage import open_source
from feedline.storage.failures import result_or_damage
from feedline.storage.writing import refuse_to_overwrite
from feedline.util.arguments import as_path, as_size
from feedline.util.threads import map_on_threads


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"feedline {command}", description="Write images to a new Caffe LMDB.")
    add = parser.add_argument
    add(
        "source",
        type=Path,
        help="a folder with one folder for each class, or torchvision's root for --dataset",
    )
    add("output", type=Path, help="the new LMDB, or with --dataset the folder for its train and test LMDBs")
    add("--dataset", choices=("cifar10", "mnist"), type=str.lower, help="convert this torchvision dataset")
    add("--download", action="store_true", help="let torchvision download the dataset into SOURCE")
    add("--classes", type=Path, metavar="LMDB", help="number the classes as in this converted database")
    add("--resize", type=int, nargs="+", metavar="PIXELS", help="a side, or height and width")
    add("--gray", action="store_true", help="store one channel")
    add("--encoded", action="store_true", help="store image files, not raw pixels: smaller, slower to read")
    add("--bgr", action="store_true", help="store raw pixels as BGR, as Caffe's pretrained models expect")
    add("--no-exif", action="store_true", help="ignore EXIF orientation, and store the pixels as the files do")
    add("--shuffle", action="store_true", help="store in a fixed random order, as Caffe itself never shuffles")
    add("--skip-damaged", action="store_true", help="leave out files that cannot be decoded, and name them")
    options = parser.parse_args(arguments)
    source, output = options.source.expanduser(), options.output.expanduser()
    resize = options.resize[0] if options.resize and len(options.resize) == 1 else options.resize
    conversion = Conversion(
        channels=1 if options.gray or options.dataset == "mnist" else 3,
        resize=as_size("--resize", resize),
        encoded=options.encoded,
        bgr=options.bgr,
        exif=not options.no_exif,
    )
    write = partial(_write, conversion=conversion, shuffle=options.shuffle, skip=options.skip_damaged)

    if options.dataset:
        outputs = {split: output / f"{options.dataset}_{split}_lmdb" for split in ("train", "test")}
        for path in outputs.values():
            refuse_to_overwrite(path)
        splits = {split: torchvision_split(options.dataset, source, split, options.download) for split in outputs}
        for split, path in outputs.items():
            write(path, *splits[split])
    else:
        if output.resolve().is_relative_to(source.resolve()):
            raise ConfigError(f"{output} lies inside {source}, where it would count as a class. Put it elsewhere.")
        refuse_to_overwrite(output)
        classes = options.classes and read_classes_file(as_path(options.classes))
        if options.classes and not classes:
            raise ConfigError(f"{options.classes} has no {CLASSES_FILE}. Give a database that convert wrote.")
        write(output, *class_folders(open_source(source), classes))


def _write(
    path: Path, originals: Sequence[Original], classes: list[str], *, conversion: Conversion, shuffle: bool, skip: bool
) -> None:
    if shuffle:
        originals = [originals[index] for index in Draws(0, 0, np.arange(len(originals))).shuffled(len(originals))]
    damaged: list[DataError] = []

    def sound(samples: Iterable[Any]) -> Iterator[Any]:
        for sample in samples:
            if not isinstance(sample, DataError):
                yield sample
                continue
            damaged.append(sample)
            if not skip:
                raise DataError(f"{sample} Or add --skip-damaged.")
            if len(damaged) == len(originals):
                raise DataError(str(sample))

    convert = partial(result_or_damage, conversion.apply)
    with (
        closing(map_on_threads(convert, originals, default_workers(None) + 1)) as samples,
        tqdm(samples, desc=as_text(path.name), total=len(originals), unit="image") as progress,
    ):
        write_lmdb(path, sound(progress), bgr=conversion.bgr, classes=classes)
    for error in damaged:
        print(f"Left out: {as_text(error)}")
    listed = ", ".join(map(repr, classes[:10]))
    if len(classes) > 10:
        listed += ", ..."
    print(f"Wrote {len(originals) - len(damaged):,} images to {as_text(path)}, in {len(classes):,} classes: {listed}")
