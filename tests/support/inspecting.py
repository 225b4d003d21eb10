"""Running `feedline inspect` on made-up files, and opening the config that it writes."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import yaml

from feedline import datamodules
from feedline.cli import main
from support import corpora
from support.pictures import encoded, write_files


def photo(number, kind="PNG", shape=(16, 16, 3)):
    return encoded(np.random.default_rng(number).integers(0, 256, shape, np.uint8), kind)


def sound(number, rate=8000):
    return corpora.encoded(np.random.default_rng(number).integers(-9999, 9999, (200, 1), np.int16), rate=rate)


KINDS = {"png": photo, "wav": sound, "xyz": lambda n: "".join(f"{n / 16} {k / 9} 0\n" for k in range(9)).encode()}


def files(suffix, counts, start=0):
    folders = [folder for folder, count in counts.items() for _ in range(count)]
    return {f"{folder}/{n}.{suffix}": KINDS[suffix](n) for n, folder in enumerate(folders, start)}


def table(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [*header, *rows]).encode()


class Inspected:
    """Whatever the source, the report holds each warning of its config once."""

    def __init__(self, capsys, members, path="set", *options):
        write_files(Path("set"), members)
        assert main(["inspect", path, *options]) == 0
        self.text, errors = capsys.readouterr()
        self.config = yaml.safe_load(self.text)
        self.arguments = self.config["data"]["init_args"]
        self.warnings = [line[11:] for line in self.text.splitlines() if line.startswith("# WARNING: ")]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.data = getattr(datamodules, self.config["data"]["class_path"].split(".")[-1])(**self.arguments)
            self.data.setup()
        for message in (str(each.message) for each in caught if each.category is UserWarning):
            assert self.warnings.count(message.replace("\n  ", " ")) == 1
        assert "Warning" not in errors

    def counts(self, split):
        return Counter(self.data.classes[label] for label in self.data.field(split, "label"))

    def fit(self):
        Path("mine.yaml").write_text(self.text)
        quick = ["--trainer.fast_dev_run=true", "--trainer.logger=false", "--trainer.accelerator=cpu"]
        assert main(["fit", "--config=mine.yaml", *quick]) == 0
