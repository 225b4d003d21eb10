import pytest

from feedline.datamodules import LMDBDataModule
from support.lmdbs import random_images, write_datums


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    """22 records whose labels are their indices."""
    return write_datums(tmp_path_factory.mktemp("data") / "db", random_images(22))


@pytest.fixture
def module(database):
    """Makes DataModules with 6 augmented batches a pass."""
    return lambda **options: LMDBDataModule(**{"train": database, "batch_size": 4, "pad": 2, "mirror": True} | options)
