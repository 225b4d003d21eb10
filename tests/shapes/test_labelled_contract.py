"""The contract, on clouds that have labels and features."""

from pathlib import Path

import pytest

from feedline.datamodules import PointCloudDataModule
from feedline.testing import DataModuleContract
from support.labelled_clouds import KITTI, write_scans


@pytest.mark.slow
class TestLabelledScans(DataModuleContract):
    module = PointCloudDataModule
    start_method = "forkserver"

    def arguments(self, folder):
        scans = write_scans(folder / "set", 15)
        options = {"fields": KITTI, "points": 16, "rotate": True, "up": "z", "jitter": 0.01}
        return {"train": scans, "val": scans, "predict": scans, **options}

    def expected(self, index):
        return {"name": f"sequences/00/velodyne/{index:06}"}

    def raw_sample(self, data, place):
        return Path(data.records("predict").main.describe(place))
