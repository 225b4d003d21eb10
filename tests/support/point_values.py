"""Opening one cloud, and checking that its values follow its points."""

import numpy as np
import torch

from feedline.datamodules import PointCloudDataModule
from support.labelled_clouds import table
from support.shapes import write

ROWS = table()


def module(folder, name, content, **options):
    return PointCloudDataModule(train=write(folder / "set" / name, content).parent, **{"points": 50} | options)


def assert_follow(batch, points, labels=None, features=None, place=0):
    rows = batch["point_index"][place].numpy()
    assert np.array_equal(batch["points"][place], points[rows].astype(np.float32))
    for key, stored, dtype in (("point_label", labels, torch.int64), ("features", features, torch.float32)):
        assert (key in batch) == (stored is not None)
        if stored is not None:
            assert batch[key].dtype == dtype and np.array_equal(batch[key][place], stored[rows])


def untidy(content):
    return b"\xef\xbb\xbf" + content.replace(b"\n", b" \r\n\r\n")
