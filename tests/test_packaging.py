import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from feedline.errors import MissingExtraError
from feedline.util.extras import import_extra

ROOT = Path(__file__).parents[1]


def test_the_wheel_lists_every_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    on_disk = set()
    for package, folder in settings["package-dir"].items():
        for marker in (ROOT / folder).rglob("__init__.py"):
            on_disk.add(".".join((package, *marker.relative_to(ROOT / folder).parts[:-1])))
    assert on_disk == set(settings["packages"])


def test_help_loads_no_heavy_library():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "feedline", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "convert" in run.stdout and "feedline.cli" in imported
    assert not imported & {"torch", "lightning", "numba", "numpy"}


def test_a_missing_extra_is_named():
    with pytest.raises(MissingExtraError, match=r"absent_decoder.*\[images\]"):
        import_extra("absent_decoder", extra="images")


@pytest.mark.parametrize("folder", ["callbacks", "datamodules", "examples"])
def test_a_folder_of_the_checkout_cannot_be_imported_a_second_time(folder):
    run = subprocess.run([sys.executable, "-c", f"import {folder}"], cwd=ROOT, capture_output=True, text=True)
    assert f"ImportError: Import feedline.{folder}, not {folder}." in run.stderr
