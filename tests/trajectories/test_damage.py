"""Each fault is named with its file and its episode."""

import codecs
import shutil

import h5py
import imagecodecs.numcodecs
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from feedline import DataError, StorageError
from feedline.datamodules import TrajectoryDataModule
from feedline.testing import plain
from support import trajectories as made
from support.trajectories import CAMERA, FORMATS, pictures, write_video
from support.trajectory_edits import edit_json, replace, with_nan

VIDEO, ROWS = f"videos/chunk-000/{CAMERA}/episode_000001.mp4", "data/chunk-000/episode_000001.parquet"


def edit_table(path, name, change):
    columns = pq.read_table(path).to_pydict()
    columns[name] = change(columns[name])
    pq.write_table(pa.table(columns), path)


def cut(path):
    path.write_bytes(path.read_bytes()[: -path.stat().st_size // 4])


def set_ends(root, ends):
    zarr.open_array(root / "meta/episode_ends")[:] = ends


def shorten_second_stretch(root):
    write_video(root / f"videos/{CAMERA}/chunk-000/file-000.mp4", pictures([*range(12), *range(14, 17)]))
    for end, times in {"from": [0, 0.5, 1.2, 0], "to": [0.5, 1.2, 1.5, 0.7]}.items():
        edit_table(next(root.glob("meta/*/*/*")), f"videos/{CAMERA}/{end}_timestamp", lambda _, times=times: times)


V2, V3 = "LeRobot v2.0 video", "LeRobot v3.0 video"
IN_EPISODE_1 = {
    "no video": (V2, lambda root: (root / VIDEO).unlink(), f"{VIDEO}, of episode 1, is missing.*keys="),
    "short video": (
        V2,
        lambda root: write_video(root / VIDEO, pictures(range(7))),
        f"episode 1 in .*{VIDEO}: it ends after 7 frames",
    ),
    "cut video": (V2, lambda root: cut(root / VIDEO), f"episode 1 in .*{VIDEO}"),
    "other rate": (V2, lambda root: write_video(root / VIDEO, pictures(range(18)), 20), "20 frames a second, where 10"),
    "other size": (
        V2,
        lambda root: write_video(root / VIDEO, pictures(range(9))[:, :8]),
        "8x24 pictures, and meta/info.json",
    ),
    "no rows": (V2, lambda root: (root / ROWS).unlink(), f"no file at .*{ROWS}, where .*data_path puts episode 1"),
    "few rows": (
        V2,
        lambda root: pq.write_table(pq.read_table(root / ROWS)[:8], root / ROWS),
        f"{ROWS}: it has fewer rows than the 9",
    ),
    "NaN": (V2, lambda root: edit_table(root / ROWS, "action", with_nan), "episode 1 of .*'action' is nan at frame 4"),
    "null": (V2, lambda root: edit_table(root / ROWS, "action", lambda rows: [None, *rows[1:]]), "empty cells"),
    "ragged": (
        V2,
        lambda root: edit_table(root / ROWS, "action", lambda rows: [[1.0], *rows[1:]]),
        "rows of 1 and of 3",
    ),
    "order": (V2, lambda root: edit_table(root / ROWS, "frame_index", lambda rows: rows[::-1]), "out of order"),
    "trimmed": (
        V3,
        lambda root: edit_table(
            root / "data/chunk-000/file-000.parquet", "timestamp", lambda rows: [*rows[:5], *np.add(rows[5:], 1)]
        ),
        "timestamps are not the times of its frames",
    ),
    "task": (
        V2,
        lambda root: edit_table(root / ROWS, "task_index", lambda rows: [7] * 9),
        "task_index 7, which .*tasks.jsonl",
    ),
    "short stretch": (
        V3,
        shorten_second_stretch,
        "episode 1 in .*file-000.mp4: it has 7 frames there, and its rows need 9",
    ),
    "unequal": (
        "robomimic",
        lambda path: replace(path, "data/demo_1/obs/state", np.ones((8, 2))),
        "demo_1 of .*demos.hdf5: its 'obs/state' has 8 rows, and the episode has 9",
    ),
    "absent key": ("robomimic", lambda path: replace(path, "data/demo_1/obs/state"), "demo_1 .*no 'obs/state'"),
    "other shape": (
        "robomimic",
        lambda path: replace(path, "data/demo_1/actions", np.ones((9, 4))),
        r"demo_1 .*\[4\] a frame",
    ),
    "too large": (
        "robomimic",
        lambda path: replace(path, "data/demo_1/actions", np.full((9, 3), 1e300)),
        "'actions' is 1e\\+300",
    ),
    "other pictures": (
        "robomimic",
        lambda path: replace(path, "data/demo_1/obs/camera", pictures(range(9))[:, :9]),
        "demo_1 .*in place of 16x24",
    ),
    "unwritten": (
        "ALOHA",
        lambda root: replace(
            root / "episode_1.hdf5", "observations/images/top", shape=(9, 16, 24, 3), dtype="u1", chunks=True
        ),
        "episode_1.hdf5.*never written",
    ),
    "huge": (
        "ALOHA",
        lambda root: replace(root / "episode_1.hdf5", "action", shape=(2**40, 3), dtype="f4", chunks=True),
        "episode_1.hdf5: it declares 1099511627776 frames",
    ),
    "cut HDF5": ("ALOHA", lambda root: cut(root / "episode_1.hdf5"), "episode_1.hdf5: it is cut"),
    "no JPEG": (
        "compressed ALOHA",
        lambda root: replace(root / "episode_1.hdf5", "observations/images/top", np.ones((9, 50), "u1")),
        "episode_1.hdf5: the first frame of .*top' is damaged: 50 bytes",
    ),
    "lost chunk": (
        "Zarr",
        lambda root: (root / "data/img/2.0.0.0").unlink(),
        "episode 1 of .*chunk 2.0.0.0 of its 'img' is missing",
    ),
}


@pytest.mark.parametrize("name", IN_EPISODE_1)
def test_a_damaged_episode_is_named_or_skipped(name, tmp_path):
    format, damage, message = IN_EPISODE_1[name]
    source, names = FORMATS[format](tmp_path / "set")
    damage(source)
    with pytest.raises(DataError, match=f"{message}.*Set on_error='skip' to leave out the 1 damaged episode") as raised:
        TrajectoryDataModule(train=source).setup()
    assert not isinstance(raised.value, StorageError)
    with pytest.raises(DataError, match=message):
        list(TrajectoryDataModule(train=source, pack=False).train_dataloader())
    for pack in (False, True):
        with pytest.warns(UserWarning, match=message):
            batch = TrajectoryDataModule(train=source, on_error="skip", pack=pack, dtype="uint8").batch(
                "train", range(15)
            )
        assert batch[names.action][:, 0].tolist() == (rows := [*range(5), *range(14, 24)])
        assert np.array_equal(batch[names.camera].permute(0, 2, 3, 1), pictures(rows))


IN_THE_SET = {
    "version": (V2, lambda root: edit_json(root / "meta/info.json", codebase_version="v1.6"), "of LeRobot v1.6"),
    "count": (
        V3,
        lambda root: edit_json(root / "meta/info.json", total_episodes=5),
        "lists 4 episodes, and .* counts 5",
    ),
    "escape": (
        V2,
        lambda root: edit_json(root / "meta/info.json", data_path="../{episode_index}"),
        "leads out of the set",
    ),
    "template": (
        V2,
        lambda root: edit_json(root / "meta/info.json", data_path="{episode_index.real}"),
        "unknown fields",
    ),
    "ends fall": (
        "Zarr",
        lambda root: set_ends(root, [5, 4, 17, 24]),
        "set.zarr: its episode 1 runs from row 5 to row 4",
    ),
    "ends early": (
        "Zarr",
        lambda root: set_ends(root, [5, 14, 17, 22]),
        "'action' of .*24 rows.*episode, 3, end at row 22",
    ),
    "hidden file": ("Zarr", lambda root: (root / "data/state/.zarray").unlink(), "'state' has lost its hidden file"),
    "frame size": ("Zarr", lambda root: edit_json(root / "data/img/.zarray", shape=[24, 10**5, 10**5, 3]), "limit"),
    "chunk size": ("Zarr", lambda root: edit_json(root / "data/action/.zarray", chunks=[10**10, 3]), "limit"),
    "stray": ("robomimic", lambda path: replace(path, "data/notes", 1), "holds notes, where each episode"),
    "circle": ("robomimic", lambda path: replace(path, "data/demo_0/obs/loop", h5py.SoftLink("loop")), "in a circle"),
    "splits": (
        "ALOHA",
        lambda root: [made.write_aloha(root / name) for name in ("train", "val")],
        "episode_0.hdf5 belongs to none of the splits",
    ),
}


@pytest.mark.parametrize("name", IN_THE_SET)
def test_a_damaged_set_is_refused(name, tmp_path):
    format, damage, message = IN_THE_SET[name]
    source, _ = FORMATS[format](tmp_path / "set")
    damage(source)
    with pytest.raises(ValueError, match=message):
        TrajectoryDataModule(train=source).setup()


@pytest.mark.parametrize("codec", ["blosc", "zstd", "lz4", "zlib", None, "jpegxl", "jpeg2k", "png", "jpeg", "webp"])
def test_a_cut_chunk_is_refused_under_every_codec(codec, tmp_path):
    source, _ = made.write_zarr(tmp_path, [2])
    imagecodecs.numcodecs.register_codecs(verbose=False)
    name = codec if codec in numcodecs.registry.codec_registry else f"imagecodecs_{codec}"
    options = {"chunks": (1, *made.SIZE, 3), "compressors": codec and numcodecs.get_codec({"id": name})}
    zarr.open_group(source).create_array("data/img", data=pictures([0, 1]), overwrite=True, **options)
    TrajectoryDataModule(train=source).setup()
    content = (chunk := source / "data/img/1.0.0.0").read_bytes()
    for size in (0, 10, len(content) // 2, len(content) - 20):
        chunk.write_bytes(content[:size])
        with pytest.raises(DataError, match="episode 0 of .*chunk.* of its 'img' is"):
            TrajectoryDataModule(train=source, pack=False).batch("train", [1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_meta_files_as_editors_save_them(encoding, tmp_path):
    source, _ = FORMATS["LeRobot v2.1 pictures"](tmp_path)
    expected = plain(list(TrajectoryDataModule(train=source).train_dataloader()))
    for file in (source / "meta").iterdir():
        lines = file.read_text().splitlines()[:: -1 if file.suffix == ".jsonl" else 1]
        file.write_bytes(codecs.encode("\r\n\r\n".join(lines), encoding))
    assert plain(list(TrajectoryDataModule(train=source).train_dataloader())) == expected


@pytest.mark.parametrize("format", [V3, "robomimic", "Zarr"])
def test_files_that_vanish_in_a_run_are_a_storage_error(format, tmp_path):
    source, _ = FORMATS[format](tmp_path / "set")
    (data := TrajectoryDataModule(train=source, pack=False)).batch("train", [0])
    shutil.rmtree(tmp_path / "set")
    with pytest.raises(StorageError, match="vanished"):
        data.batch("train", [10])
