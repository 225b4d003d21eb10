"""`ImageDataModule` with the defaults of Caffe's databases, and of CIFAR-10."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from feedline.datamodules.images.datamodule import ImageDataModule, SizeArgument, StatisticArgument
from feedline.datamodules.images.formats.schema import ImageSchema
from feedline.datasets.sources import PathSources
from feedline.errors import ConfigError

MEAN, STD = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)
CLASS_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class LMDBDataModule(ImageDataModule):
    """`ImageDataModule` preset for LMDB databases: crops are centred as in Caffe, and batches have no `name`.

    A source is a folder that holds data.mdb, or a single file. `label` is int64 [B], or a list of strings for text
    recognition.

    Args:
        center: Which way a central crop's offset is rounded. Caffe's is "floor", and torchvision's "round".
    """

    schema = ImageSchema(only_databases=True)
    _names_samples = False

    def __init__(self, *, center: Literal["floor", "ceil", "round"] = "floor", **options: Any) -> None:
        super().__init__(center=center, **options)


class CIFAR10DataModule(LMDBDataModule):
    """`LMDBDataModule` preset for CIFAR-10 as Caffe stores it, with the usual ResNet recipe.

    There is no validation set unless you ask for one.

    Args:
        root: The folder that holds cifar10_train_lmdb and cifar10_test_lmdb.
        test: Other test sets, in place of cifar10_test_lmdb.
    """

    def __init__(
        self,
        *,
        root: str | os.PathLike,
        test: PathSources = None,
        mean: StatisticArgument = MEAN,
        std: StatisticArgument = STD,
        crop: SizeArgument = 32,
        pad: int = 4,
        mirror: bool = True,
        center: Literal["floor", "ceil", "round"] = "ceil",
        classes: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        if "train" in options:
            raise ConfigError("CIFAR10DataModule trains on root/cifar10_train_lmdb. For others, use LMDBDataModule.")
        bgr = options.get("output_order") == "bgr"
        super().__init__(
            train=Path(root, "cifar10_train_lmdb"),
            test=Path(root, "cifar10_test_lmdb") if test is None else test,
            mean=_in_output_order(mean, MEAN, bgr),
            std=_in_output_order(std, STD, bgr),
            crop=crop,
            pad=pad,
            mirror=mirror,
            center=center,
            classes=classes or CLASS_NAMES,
            **options,
        )
        self.leave_unsaved("train")  # it follows from root, also when load_from_checkpoint is given another


def _in_output_order(value: Any, preset: tuple[float, ...], bgr: bool) -> Any:
    return preset[::-1] if bgr and isinstance(value, list | tuple) and tuple(value) == preset else value
