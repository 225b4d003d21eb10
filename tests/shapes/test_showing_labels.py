"""What previews and `feedline inspect` show of clouds and their labels."""

import numpy as np
import pytest
import yaml

from feedline.cli import main
from feedline.datamodules import PointCloudDataModule
from support import labelled_clouds as sets
from support.labelled_clouds import ply, table
from support.shapes import write

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks the classes")


def test_inspect_does_without_a_split_that_is_absent(tmp_path, capsys):
    root = sets.write_parts(tmp_path / "set")
    write(root / "train_test_split/shuffled_val_file_list.json", '["shape_data/01/absent"]')
    assert main(["inspect", str(root)]) == 0
    assert "The 'val' split is not used" in capsys.readouterr().out


def test_previews_colour_points_by_label(tmp_path):
    data = PointCloudDataModule(train=sets.write_parts(tmp_path), up="y")
    batch = data.batch("train", [0])
    media = data.preview(batch)
    pairs = np.unique(np.column_stack([batch["point_label"][0], media["cloud_0"].colors]), axis=0)
    assert len(pairs) == len(np.unique(pairs[:, 1:], axis=0)) == 2
    drawn = media["image"].pixels[:, :160].reshape(3, -1).T.astype(int)
    assert all(abs(drawn - colour).max(axis=1).min() < 25 for colour in pairs[:, 1:])


@pytest.mark.parametrize(
    ("write_set", "features"),
    [
        (sets.write_parts, 0),
        (sets.write_rooms, 3),
        (sets.write_scans, 1),
        (sets.write_blocks, 6),
        (lambda root: [write(root / f"{number}.ply", ply(table(number))) for number in range(3)], 4),
    ],
)
@pytest.mark.sampled(3)
def test_inspect_reports_labels_and_fields(tmp_path, capsys, write_set, features):
    write_set(tmp_path / "set")
    assert main(["inspect", str(tmp_path / "set")]) == 0
    printed = capsys.readouterr().out
    model = yaml.safe_load(printed)["model"]
    assert "point labels: " in printed and ("features: " in printed) == bool(features)
    assert model["class_path"].endswith("PointNetSegmenter") and model["init_args"]["feature_count"] == features
