"""The rules for splits, overlap and packs, for the sources whose rows are episodes."""

import pytest

from feedline import ConfigError, DataError
from feedline.datamodules import EpisodeDataModule, TrajectoryDataModule
from feedline.testing import plain
from support import trajectories
from support.episodes import write_root

LENGTHS = {"train": [2, 3, 4], "dev": [5], "test": [6]}
WRITERS = {
    "RLBench": write_root,
    "ALOHA": trajectories.write_aloha,
    "robomimic": lambda root, lengths: trajectories.write_robomimic(root, lengths, libero=True),
    "LeRobot": lambda root, lengths: trajectories.write_lerobot(root, lengths, version="v3.0", video=False),
    "Zarr": trajectories.write_zarr,
}


@pytest.fixture(params=WRITERS)
def module(request, tmp_path):
    """Makes DataModules, beside a root that has an episode of each length."""
    for split, lengths in LENGTHS.items():
        WRITERS[request.param](tmp_path / "root" / split, lengths)
    kind = EpisodeDataModule if request.param == "RLBench" else TrajectoryDataModule
    return lambda **options: kind(**options, num_workers=0)


def lengths(data, split):
    batch = data.batch(split, range(len(data.dataset(split))))
    counts = batch["padding_mask"].sum(1) if "padding_mask" in batch else batch["episode"].unique(return_counts=True)[1]
    return sorted(counts.tolist())


def test_a_source_gives_the_split_of_its_argument(module, tmp_path):
    root = tmp_path / "root"
    data = module(train=root, val=root, test=root)
    assert [lengths(data, split) for split in ("train", "val", "test")] == list(LENGTHS.values())
    assert lengths(module(val=root, splits={"val": "test"}), "val") == [6]
    with pytest.raises(DataError, match="no 'other' split"):
        module(val=root, splits={"val": "other"}).setup()


def test_what_evaluation_names_is_left_out_of_training(module, tmp_path):
    train, dev = tmp_path / "root/train", tmp_path / "root/dev"
    (tmp_path / "link").symlink_to(dev)
    with pytest.warns(UserWarning, match="also in 'val', and are left out"):
        assert lengths(module(train=[train, dev], val=tmp_path / "link"), "train") == [2, 3, 4]
    assert lengths(module(train=[train, dev], predict=dev), "train") == [2, 3, 4, 5]
    with pytest.warns(UserWarning, match="the same samples"):
        assert lengths(module(train=dev, val=tmp_path / "link"), "train") == [5]
    with pytest.raises(ConfigError, match="leaves none to train on"):
        module(train=dev, val=[train, dev]).setup()


def test_a_pack_changes_no_batch(module, tmp_path):
    epochs = [
        plain(list(module(train=tmp_path / "root", pack=pack).train_dataloader())) for pack in (False, True, "auto")
    ]
    assert epochs[0] == epochs[1] == epochs[2]
    with pytest.raises(ConfigError, match="pack must be one of"):
        module(train=tmp_path / "root", pack="never")
