import os
import pickle
import signal
import subprocess
import sys

import lmdb
import msgpack_numpy
import numpy as np
import pytest
import torch

from feedline import DataError
from feedline.datamodules import EpisodeDataModule
from feedline.datamodules.episodes import read_episode, write_episode
from support.episodes import episode_items, save_npy, write_root
from support.ranks import on_two_ranks


def test_a_pack_is_small_and_notices_a_changed_file(tmp_path):
    write_root(tmp_path / "root", [5, 5], size=(128, 128))
    make = lambda: EpisodeDataModule(train=tmp_path / "root", cache_dir=tmp_path / "cache")  # noqa: E731
    make().setup()
    stored, packed = (sum(file.stat().st_size for file in (tmp_path / name).glob("*/*")) for name in ("root", "cache"))
    assert stored > 70e6 and packed < 0.11 * stored
    changed = save_npy(tmp_path / "root/task+0/ep1.npy", episode_items(5, (128, 128), seed=9))
    assert torch.equal(make().batch("train", [1])["action"][0], torch.cat(changed[2]))


def count_files_read(folder):
    torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
    opened = []
    sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0]).rstrip("'")))
    torch.distributed.barrier()
    data = EpisodeDataModule(train=folder / "root", cache_dir=folder / "cache")
    return data.batch("train", range(40))["pcds"].sum(), sum(name.endswith(".npy") for name in opened)


KILLED_BUILD = """
import os, signal, sys
from pathlib import Path
from feedline.datamodules import EpisodeDataModule

def die_at_the_last_file(event, arguments):
    if event == "open" and "ep39.npy" in str(arguments[0]) and any(Path("cache").glob("*.draft/*.rows")):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_at_the_last_file)
EpisodeDataModule(train="root", cache_dir="cache", num_workers=0).setup()
"""


@pytest.mark.slow
def test_a_killed_build_is_redone_once_by_two_ranks(tmp_path):
    write_root(tmp_path / "root", [2] * 40)
    build = subprocess.run([sys.executable, "-c", KILLED_BUILD], cwd=tmp_path)
    assert build.returncode == -signal.SIGKILL and any(tmp_path.glob("cache/*.draft"))
    (first, read), (second, read_too) = on_two_ranks(count_files_read, tmp_path)
    assert first == second and sorted([read, read_too]) == [0, 40] and not any(tmp_path.glob("cache/*.draft"))


@pytest.mark.parametrize("suffix", ["npy", "pkl", "dat"])
def test_written_files_read_back(tmp_path, suffix):
    items = save_npy(tmp_path / "original.npy", episode_items(3))
    write_episode(tmp_path / f"copy.{suffix}", episode := read_episode(tmp_path / "original.npy"))
    np.testing.assert_equal(vars(read_episode(tmp_path / f"copy.{suffix}")), vars(episode))
    if suffix == "npy":
        loaded = np.load(tmp_path / "copy.npy", allow_pickle=True)
        assert torch.equal(torch.stack(loaded[1]), torch.stack(items[1])) and loaded[3][:3] == items[3][:3]


def write_msgpack(path, records):
    with lmdb.open(str(path)) as environment, environment.begin(write=True) as transaction:
        for key, value in records.items():
            transaction.put(key.encode(), msgpack_numpy.packb(value))


def test_unpadded_instructions_in_an_lmdb_get_a_mask(tmp_path):
    write_root(tmp_path / "root", [1])
    write_msgpack(tmp_path / "words", {"task+0": [np.full((7, 4), 2, np.float32)], "objects+0": [np.array([print])]})
    batch = EpisodeDataModule(train=tmp_path / "root", instructions=tmp_path / "words").batch("train", [0])
    assert batch["instr_mask"].tolist() == [[True] * 7 + [False] * 46]
    assert torch.equal(batch["instr"], 2.0 * batch["instr_mask"][..., None].expand(1, 53, 4))
    write_root(tmp_path / "root", [1], "objects+0")
    with pytest.raises(DataError, match="where numbers are expected"):
        EpisodeDataModule(train=tmp_path / "root", instructions=tmp_path / "words").setup()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"taskvars": ["task+1"]}, r"no folder 'task\+1'. It has task\+0"),
        ({"cameras": ["front"]}, "ep0.npy has no camera 'front'. It has left_shoulder, right_shoulder, wrist"),
        ({"instructions": "words.pkl"}, r"no instructions for 'task\+0'. It has other\+3"),
        ({"instructions": "absent.pkl"}, "absent.pkl"),
        ({}, r"ep1.npy has 4x4 pixels .* but .*ep0.npy has 6x8"),
    ],
)
def test_what_does_not_fit_is_named_and_never_skipped(tmp_path, monkeypatch, options, message, on_error):
    monkeypatch.chdir(tmp_path)
    write_root(tmp_path, [1])
    save_npy(tmp_path / "task+0/ep1.npy", episode_items(1, (4, 4)))
    (tmp_path / "words.pkl").write_bytes(pickle.dumps({"other": {3: torch.zeros(1, 2, 2)}}))
    with pytest.raises(DataError, match=message):
        EpisodeDataModule(train=tmp_path, on_error=on_error, **options).setup()


@pytest.mark.parametrize("pack", [True, False])
def test_a_cut_file_is_refused_or_skipped(tmp_path, pack):
    write_root(tmp_path, [3, 2, 1])
    os.truncate(tmp_path / "task+0/ep1.npy", 3000)
    with pytest.raises(DataError, match="ep1.npy: a cut or damaged pickle.*on_error='skip'"):
        EpisodeDataModule(train=tmp_path, pack=pack).setup()
    with pytest.warns(UserWarning, match="ep1.npy"):
        data = EpisodeDataModule(train=tmp_path, pack=pack, on_error="skip", max_episode_length=2, shuffle=False)
        assert next(iter(data.train_dataloader()))["frame_id"].tolist() == [[0, 1], [2, -1], [0, -1]]


def test_splits_must_agree_and_folders_count_once(tmp_path):
    write_root(tmp_path / "a", [1])
    write_root(tmp_path / "b", [1], cameras=("wrist", "right_shoulder", "left_shoulder"))
    with pytest.raises(DataError, match="camera order was 'left_shoulder"):
        EpisodeDataModule(train=tmp_path / "a", val=tmp_path / "b", cameras=None).setup()
    with pytest.raises(ValueError, match="in the source twice"):
        EpisodeDataModule(train=[tmp_path / "a", tmp_path / "a/task+0"]).setup()


def test_colours_on_another_scale_are_refused(tmp_path):
    for scale, message in ((lambda rgb: rgb / 2 + 0.5, "look like 0 to 1"), (lambda rgb: rgb * 255, "should lie on")):
        items = episode_items(1)
        items[1][0][:, 0] = scale(items[1][0][:, 0])
        save_npy(tmp_path / "ep0.npy", items)
        with pytest.raises(DataError, match=message):
            read_episode(tmp_path / "ep0.npy")


def test_files_that_name_no_cameras_must_be_asked_for_as_stored(tmp_path):
    items = episode_items(2)
    save_npy(tmp_path / "task+0/ep0.npy", [*items[:3], [], items[4]])
    with pytest.raises(DataError, match="does not name its cameras"):
        EpisodeDataModule(train=tmp_path).setup()
    with pytest.raises(DataError, match="gripper_map=False"):
        EpisodeDataModule(train=tmp_path, cameras=None).setup()
    batch = EpisodeDataModule(train=tmp_path, cameras=None, gripper_map=False).batch("train", [0])
    assert torch.equal(batch["rgbs"][0], torch.stack(items[1])[:, :, 0])
