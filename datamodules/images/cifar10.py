"""CIFAR-10 as Caffe's `convert_cifar_data` stores it, with the usual ResNet recipe."""

import os
from pathlib import Path
from typing import Any, Literal

from feedline.datamodules.images.datamodule import LMDBDataModule, SizeArgument, StatisticArgument
from feedline.errors import ConfigError
from feedline.sources import PathSources


class CIFAR10DataModule(LMDBDataModule):
    """`LMDBDataModule` preset for CIFAR-10. There is no validation set unless you ask for one.

    Args:
        root: The folder that holds cifar10_train_lmdb and cifar10_test_lmdb.
        test: Other test sets, in place of cifar10_test_lmdb.
    """

    def __init__(
        self,
        *,
        root: str | os.PathLike,
        test: PathSources = None,
        mean: StatisticArgument = (125.3, 123.0, 113.9),
        std: StatisticArgument = (63.0, 62.1, 66.7),
        crop: SizeArgument = 32,
        pad: int = 4,
        mirror: bool = True,
        center: Literal["floor", "ceil"] = "ceil",
        **options: Any,
    ) -> None:
        if "train" in options:
            raise ConfigError("CIFAR10DataModule trains on root/cifar10_train_lmdb. For others, use LMDBDataModule.")
        super().__init__(
            train=Path(root, "cifar10_train_lmdb"),
            test=Path(root, "cifar10_test_lmdb") if test is None else test,
            mean=mean,
            std=std,
            crop=crop,
            pad=pad,
            mirror=mirror,
            center=center,
            **options,
        )
        del self.hparams["train"]  # it follows from root, also when load_from_checkpoint is given another
