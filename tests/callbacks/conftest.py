import pytest

from feedline.datamodules import LMDBDataModule
from support.lmdbs import random_images, write_datums


@pytest.fixture(scope="session")
def databases(tmp_path_factory):
    """Databases by their size. Labels are indices."""
    folder = tmp_path_factory.mktemp("data")
    return {count: write_datums(folder / str(count), random_images(count, seed=count)) for count in (20, 11, 5)}


@pytest.fixture
def module(databases):
    """Makes DataModules with 5 batches a pass."""
    defaults = {"train": databases[20], "val": databases[5], "test": databases[11], "batch_size": 4}
    return lambda **options: LMDBDataModule(**defaults | {"mean": 128, "std": 64, "pad": 1, "mirror": True} | options)
