import pytest

from feedline.datamodules import LMDBDataModule
from support.lmdbs import random_images, write_datums


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return write_datums(tmp_path_factory.mktemp("data") / "lmdb", random_images(24))


@pytest.fixture
def module(database):
    """Makes DataModules with 6 batches a pass."""
    return lambda **options: LMDBDataModule(train=database, **{"batch_size": 4} | options)
