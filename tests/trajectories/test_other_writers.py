"""LeRobot and GR00T sets as other programs write them. What those projects' own readers open must open."""

import io
import json
import shutil

import av
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import DataError
from feedline.datamodules import TrajectoryDataModule
from support.trajectories import (
    CAMERA,
    FPS,
    LENGTHS,
    SIZE,
    TASKS,
    pictures,
    rows_by_episode,
    write_lerobot,
    write_video,
)

ROWS = np.arange(sum(LENGTHS))
EPISODES = np.arange(len(LENGTHS)).repeat(LENGTHS)
EPISODE_TABLE = "meta/episodes/chunk-000/file-000.parquet"


def whole(root, **options):
    data = TrajectoryDataModule(train=root, dtype="uint8", pack=False, **options)
    return data.batch("train", range(len(data.dataset("train"))))


def assert_aligned(root):
    batch = whole(root)
    assert batch["action"][:, 0].tolist() == ROWS.tolist()
    assert np.array_equal(batch[CAMERA].movedim(1, -1), pictures(ROWS))
    return batch


def edit_tables(root, pattern="data/*/*", **changes):
    """A change is a function of the table's columns, or None to remove one."""
    for path in root.glob(pattern):
        columns = pq.read_table(path).to_pydict()
        for name, change in changes.items():
            columns[name] = change and change(columns)
        pq.write_table(pa.table({name: each for name, each in columns.items() if each is not None}), path)


def edit_info(root, features=(), **changes):
    info = json.loads((root / "meta/info.json").read_text()) | changes
    info["features"] |= features
    (root / "meta/info.json").write_text(json.dumps(info))


def write_videos(root, rows_of, fps=FPS):
    """Of version 2, with the pictures of `rows_of(rows)` for each episode's."""
    for path, rows in zip(sorted(root.glob("videos/*/*/*")), rows_by_episode(), strict=True):
        write_video(path, pictures(rows_of(rows)), fps)


@pytest.fixture
def v2(tmp_path):
    return write_lerobot(tmp_path / "set", version="v2.1", video=True)[0]


@pytest.fixture
def v3(tmp_path):
    return write_lerobot(tmp_path / "set", version="v3.0", video=True)[0]


def test_a_groot_set_is_read_by_its_files_and_its_modalities(v2):
    annotation = "annotation.human.validity"
    modalities = {"video": {"top": {}}, "state": {"arm": {"start": 0, "end": 2}}, "annotation": {"human.validity": {}}}
    (v2 / "meta/modality.json").write_text(json.dumps(modalities))
    features = {
        "observation.state": {"dtype": "object", "shape": [44]},
        "unused": {"dtype": "video", "shape": [8, 8, 3]},
    }
    edit_info(v2, features, total_episodes=100)
    late = {"timestamp": lambda columns: np.add(columns["timestamp"], 1 / FPS)}
    edit_tables(v2, frame_index=None, **late, **{annotation: lambda columns: 1 - np.array(columns["task_index"])})
    batch = assert_aligned(v2)
    assert batch["observation.state"][:, 1].tolist() == (-ROWS).tolist()
    named = f"language.{annotation}"
    assert whole(v2, keys=["action", named])[named] == [TASKS[1 - episode % 2] for episode in EPISODES]


def test_rows_without_a_task_index_take_their_episodes_task(v2):
    lines = [
        {"episode_index": number, "length": length, "tasks": [f"t{number}"]} for number, length in enumerate(LENGTHS)
    ]
    (v2 / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    edit_tables(v2, task_index=None)
    assert whole(v2, keys=["action"])["task"] == [f"t{episode}" for episode in EPISODES]


def test_whole_numbers_may_have_a_point(v2):
    for file in v2.glob("meta/*.jsonl"):
        records = [json.loads(line, parse_int=float) for line in file.read_text().splitlines()]
        file.write_text("\n".join(map(json.dumps, records)))
    assert assert_aligned(v2)["task"] == [TASKS[episode % 2] for episode in EPISODES]


def test_a_video_with_a_frame_for_each_row_needs_no_true_times_rate_or_size(v2):
    edit_tables(v2, timestamp=lambda columns: np.multiply(columns["timestamp"], 1.13))
    edit_info(v2, {CAMERA: {"dtype": "video", "shape": [480, 640, 3]}}, codebase_version="2.1")
    write_videos(v2, lambda rows: rows, fps=25)
    assert_aligned(v2)


def test_timestamps_pick_the_frames_of_a_video_whose_first_rows_were_trimmed(v2):
    write_videos(v2, lambda rows: [90, 91, *rows, 92])
    edit_tables(v2, timestamp=lambda columns: np.add(columns["timestamp"], 2 / FPS))
    assert_aligned(v2)
    edit_tables(v2, timestamp=lambda columns: np.add(columns["timestamp"], 0.4 / FPS))
    with pytest.raises(DataError, match="timestamps are not the times of its frames"):
        whole(v2)


def test_timestamps_pick_the_frames_of_a_faster_video(v3):
    for number, rows in enumerate([ROWS[:17], ROWS[17:]]):
        frames = pictures(np.stack([rows, rows + 100], 1).ravel())
        write_video(v3 / f"videos/{CAMERA}/chunk-000/file-00{number}.mp4", frames, 2 * FPS)
    assert_aligned(v3)


def test_timestamps_may_count_from_the_start_of_a_shared_video(v3):
    edit_tables(v3, timestamp=lambda columns: np.array(columns["index"]) % 17 / FPS)
    with pytest.raises(DataError, match="timestamps are not the times of its frames"):
        whole(v3)
    edit_tables(v3, EPISODE_TABLE, **{f"videos/{CAMERA}/from_timestamp": lambda _: [0.0] * 4})
    assert_aligned(v3)


def test_an_episodes_end_in_its_video_is_not_relied_on(v3):
    end = f"videos/{CAMERA}/to_timestamp"
    edit_tables(v3, EPISODE_TABLE, **{end: lambda columns: np.subtract(columns[end], 1 / FPS)})
    assert_aligned(v3)
    edit_tables(v3, EPISODE_TABLE, **{end: None, "length": None})
    shutil.copy(v3 / "meta/tasks.parquet", v3 / "meta/episodes/stray.parquet")
    assert_aligned(v3)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("data/file_index", [0, 0, 0, 1]),
        ("data/file_index", [0, 0, 5, 5]),
        ("dataset_from_index", [0, 0, 0, 0]),
        ("length", [4, 8, 2, 6]),
    ],
)
def test_rows_are_found_where_meta_misplaces_them(name, wrong, tmp_path):
    root, _ = write_lerobot(tmp_path, version="v3.0", video=False)
    edit_tables(root, EPISODE_TABLE, **{name: lambda _: wrong})
    assert_aligned(root)


def test_texts_are_served_from_strings_subtasks_and_language_columns(v3):
    pq.write_table(pa.table({"subtask_index": [0, 1], "subtask": ["reach", "grasp"]}), v3 / "meta/subtasks.parquet")
    kinds = {"note": "string", "subtask_index": "int64", "language_events": "language"}
    edit_info(v3, {name: {"dtype": kind, "shape": [1]} for name, kind in kinds.items()})
    edit_tables(
        v3,
        note=lambda columns: [f"ö{row}" if row else None for row in columns["index"]],
        subtask_index=lambda columns: np.array(columns["index"]) % 2,
        language_events=lambda columns: [[{"style": "vqa", "content": f"{row}?"}] for row in columns["index"]],
    )
    batch = whole(v3)
    assert (batch["note"][:2], batch["subtask"][:3]) == (["", "ö1"], ["reach", "grasp", "reach"])
    assert json.loads(batch["language_events"][7]) == [{"style": "vqa", "content": "7?"}]


def codes(rows):
    y, x = np.indices(SIZE)
    return (np.asarray(rows)[..., None, None] * 150 + y * 30 + x).astype(np.uint16)


@pytest.mark.parametrize(
    ("details", "metres"),
    [
        ({"info": {"is_depth_map": True}}, lambda share: 3.51 * (13.5 / 3.51) ** share - 3.5),
        ({"video_info": {"video.is_depth_map": True}}, lambda share: 3.51 * (13.5 / 3.51) ** share - 3.5),
        (
            {"info": {"is_depth_map": True, "video.use_log": False, "video.depth_min": 1, "video.depth_max": 3}},
            lambda share: 1 + 2 * share,
        ),
    ],
)
def test_a_depth_video_gives_millimetres(details, metres, v2):
    edit_info(v2, {CAMERA: {"dtype": "video", "shape": [*SIZE, 1], **details}})
    for path, rows in zip(sorted(v2.glob("videos/*/*/*")), rows_by_episode(), strict=True):
        with av.open(path, "w", format="matroska") as output:
            stream = output.add_stream("ffv1", FPS, height=SIZE[0], width=SIZE[1], pix_fmt="gray12le")
            for frame in codes(rows):
                output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray12le")))
            output.mux(stream.encode())
    millimetres = 1000 * metres(codes(ROWS)[:, None] / 4095)
    np.testing.assert_allclose(whole(v2)[CAMERA], millimetres, atol=0.51)
    assert whole(v2, crop=8)[CAMERA].shape == (len(ROWS), 1, 8, 8)  # although its name does not say "depth"


@pytest.mark.parametrize(
    ("stored", "format", "details", "factor"),
    [
        (codes, "PNG", {"is_depth_map": True, "depth_unit": "mm"}, 1),
        (lambda row: np.float32(codes(row) / 1024), "TIFF", {"is_depth_map": True, "depth_unit": "m"}, 1000),
        (lambda row: pictures(row)[..., 0], "PNG", {}, 1 / 255),
    ],
)
def test_images_that_are_not_in_colour_have_lerobots_units(stored, format, details, factor, tmp_path):
    def cell(row):
        PIL.Image.fromarray(stored(row)).save(file := io.BytesIO(), format)
        return {"bytes": file.getvalue()}

    root, _ = write_lerobot(tmp_path, version="v3.0", video=False)
    edit_info(root, {CAMERA: {"dtype": "image", "shape": [*SIZE, 1], "info": details}})
    edit_tables(root, **{CAMERA: lambda columns: list(map(cell, columns["index"]))})
    np.testing.assert_allclose(whole(root)[CAMERA], stored(ROWS)[:, None] * factor, rtol=1e-6)
