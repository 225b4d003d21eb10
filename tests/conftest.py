import gc
import logging
import os
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import standin
import support.children  # noqa: F401  (it prepares the fork server)
from feedline.datamodules import LMDBDataModule
from support.lmdbs import random_images, write_datums

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for its latest version

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if item.originalname in getattr(item.cls, "slow_tests", ()):  # inherited tests, which cannot be marked
            item.add_marker(pytest.mark.slow)
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that the test modules have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA device: `make test-cuda` runs this on a stand-in")
    if item.get_closest_marker("standin") and not standin.is_loaded():
        pytest.skip("only the stand-in CUDA runtime can see this")


@pytest.fixture(autouse=True)
def no_races(request):
    if request.node.get_closest_marker("cuda"):
        standin.activate()
    yield
    assert standin.take_faults() == []


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """Each test gets its own working folder and environment, with W&B offline."""
    import lightning  # noqa: F401  (importing it sets the log level)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    environment = dict(os.environ)
    home = tmp_path_factory.mktemp("home")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    os.environ.update({f"WANDB_{name}_DIR": str(home) for name in ("CONFIG", "CACHE", "DATA")})
    os.environ.update(XDG_CACHE_HOME=str(home), AWS_EC2_METADATA_DISABLED="true")
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()  # it remembers folders and settings
    os.environ.clear()
    os.environ.update(environment)


_REAL_DATA = os.environ.get("FEEDLINE_TEST_DATA") and Path(os.environ["FEEDLINE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def real_data():
    if not _REAL_DATA:
        pytest.skip("FEEDLINE_TEST_DATA does not name a folder of real files")
    return _REAL_DATA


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
