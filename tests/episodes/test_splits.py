"""Roots by split, and files that are not read."""

import pytest
import torch
import yaml

from feedline import DataError
from feedline.cli import main
from feedline.datamodules import EpisodeDataModule
from feedline.storage.cache import policy
from feedline.storage.cache.packs import Pack
from support.episodes import episode_items, save_npy, write_root


def lengths_of(data, *splits):
    return [data.field(split, "length").tolist() for split in splits]


def test_a_folder_of_roots_gives_each_split_its_own(tmp_path, capsys):
    source = tmp_path / "rlbench"
    for split, lengths in {"train": [1, 2], "valid": [3], "test": [4]}.items():
        write_root(source / split, lengths)
    assert main(["inspect", str(source), "--output", str(tmp_path / "previews")]) == 0
    data = EpisodeDataModule(**yaml.safe_load(capsys.readouterr().out)["data"]["init_args"])
    assert lengths_of(data, "train", "val", "test") == [[1, 2], [3], [4]]
    data = EpisodeDataModule(train=source, val=source, splits={"train": None, "val": "test"})
    with pytest.warns(UserWarning, match="1 of the 4 .* left out"):
        assert lengths_of(data, "train", "val") == [[1, 2, 3], [4]]


def test_all_chunks_of_an_evaluated_episode_leave_training(tmp_path):
    write_root(tmp_path / "all", [5, 1], "a+0")
    write_root(tmp_path / "all", [3], "b+0")
    (tmp_path / "held").mkdir()
    (tmp_path / "held/a+0").symlink_to(tmp_path / "all/a+0")
    data = EpisodeDataModule(train=tmp_path / "all", val=tmp_path / "held", max_episode_length=2)
    with pytest.warns(UserWarning, match="2 of the 3 .* left out"):
        assert data.field("train", "task").tolist() == ["b", "b"]


@pytest.mark.parametrize("stray", ["task+0/ep1 (copy).npy", "task_1/ep0.npy", "ep7.npy"])
def test_a_stray_episode_is_an_error_or_counted(tmp_path, stray):
    write_root(tmp_path, [2])
    (tmp_path / "task+0/variation_descriptions.pkl").touch()
    (tmp_path / "latest").symlink_to("nowhere")
    save_npy(tmp_path / stray, episode_items(3))
    with pytest.raises(DataError, match="named like.*on_error='skip' to leave out the 1 file"):
        EpisodeDataModule(train=tmp_path).setup()
    data = EpisodeDataModule(train=tmp_path, on_error="skip")
    with pytest.warns(UserWarning, match="Skipping 1 file"):
        assert lengths_of(data, "train") == [[2]]
    assert list(data.skipped["train"]) == [str(tmp_path / stray)]


def test_auto_packs_by_the_decoded_size(tmp_path, monkeypatch):
    write_root(tmp_path, [2] * 8, size=(32, 32))  # 737,280 bytes of colours and points
    batches = []
    for limit, packs in (700_000, False), (800_000, True):
        monkeypatch.setattr(policy, "MOST_AUTO_PACKED_BYTES", limit)
        data = EpisodeDataModule(train=tmp_path, pack="auto")
        batches.append(data.batch("train", range(8))["rgbs"])
        assert isinstance(data.dataset("train").dataset.store, Pack) == packs
    assert torch.equal(*batches)
