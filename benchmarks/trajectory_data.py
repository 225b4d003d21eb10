"""Larger sets of demonstrations, made from small ones that the upstream programs wrote."""

import json
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.photo_data import photographs
from benchmarks.real_data import real_files
from feedline.codecs import decode_image

_DATA, _EPISODES = "data/chunk-000/file-{:03}.parquet", "meta/episodes/chunk-000/file-000.parquet"
_VIDEO, _CAMERA = "videos/{}/chunk-000/file-{:03}.mp4", "observation.image"


def original(name: str) -> Path:
    return real_files(f"trajectories/{name}", "a set of demonstrations")[0]


def pusht(folder: Path, copies: int, *, one_video: bool) -> Path:
    """PushT's three episodes, again and again. No frame is encoded anew."""
    source, root = original("lerobot_v30_pusht_video"), folder / f"pusht_{copies}_{one_video}"
    if root.exists():
        return root
    _copy_writable(source, root)
    rows, episodes = pq.read_table(source / _DATA.format(0)), pq.read_table(source / _EPISODES)
    info, video = json.loads((source / "meta/info.json").read_text()), f"videos/{_CAMERA}/"
    row_steps = {"episode_index": len(episodes), "index": len(rows)}
    steps = {"episode_index": len(episodes), "dataset_from_index": len(rows), "dataset_to_index": len(rows)}
    times = {f"{video}{end}_timestamp": len(rows) / info["fps"] for end in ("from", "to")}
    steps |= times if one_video else {f"{video}file_index": 1}
    pq.write_table(_repeated(rows, row_steps, copies), root / _DATA.format(0))
    pq.write_table(_repeated(episodes, steps, copies), root / _EPISODES)
    totals = {"total_episodes": copies * len(episodes), "total_frames": copies * len(rows)}
    (root / "meta/info.json").write_text(json.dumps(info | totals))
    for file in range(1 if one_video else copies):
        _join(source / _VIDEO.format(_CAMERA, 0), root / _VIDEO.format(_CAMERA, file), copies if one_video else 1)
    return root


def arm(folder: Path) -> Path:
    """A real arm's states and actions. Its videos are generated: pans over photographs, with LeRobot's AV1 settings."""
    source, root = original("lerobot_v30_so101_no_videos"), folder / "arm"
    if root.exists():
        return root
    _copy_writable(source, root)
    info = json.loads((root / "meta/info.json").read_text())
    cameras = [name for name, feature in info["features"].items() if feature["dtype"] == "video"]
    for number, camera in enumerate(cameras):
        path = root / _VIDEO.format(camera, 0)
        path.parent.mkdir(parents=True)
        with av.open(path, "w") as output:
            stream = output.add_stream("libsvtav1", info["fps"], {"g": "2", "crf": "30", "preset": "12"})
            stream.width, stream.height = 640, 480
            for frame in range(info["total_frames"]):
                if frame % 100 == 0:
                    photograph = decode_image(photographs()[frame // 100 * len(cameras) + number], 3)
                    scene = np.asarray(Image.fromarray(photograph).resize((740, 580), Image.Resampling.BICUBIC))
                view = np.ascontiguousarray(scene[frame % 100 :, frame % 100 :][:480, :640])
                output.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
            output.mux(stream.encode())
    return root


def short_episodes(folder: Path, count: int) -> Path:
    """LeRobot v2.1, which has a Parquet file and two videos for each episode. No frame is encoded anew."""
    source, root = original("lerobot_v21_video"), folder / f"short_episodes_{count}"
    if root.exists():
        return root
    _copy_writable(source / "meta", root / "meta")
    info = json.loads((root / "meta/info.json").read_text())
    cameras = [name for name, feature in info["features"].items() if feature["dtype"] == "video"]
    first = {"episode_chunk": 0, "episode_index": 0}
    rows = pq.read_table(source / info["data_path"].format(**first))
    for number in range(count):
        place = {"episode_chunk": number // 1000, "episode_index": number}
        data = root / info["data_path"].format(**place)
        data.parent.mkdir(parents=True, exist_ok=True)
        numbers = pa.array([number] * len(rows))
        pq.write_table(rows.set_column(rows.column_names.index("episode_index"), "episode_index", numbers), data)
        for camera in cameras:
            video = root / info["video_path"].format(video_key=camera, **place)
            video.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / info["video_path"].format(video_key=camera, **first), video)
    lines = (json.dumps({"episode_index": number, "length": len(rows)}) + "\n" for number in range(count))
    (root / "meta/episodes.jsonl").write_text("".join(lines))
    totals = {"total_episodes": count, "total_frames": count * len(rows), "chunks_size": 1000}
    (root / "meta/info.json").write_text(json.dumps(info | totals | {"splits": {"train": f"0:{count}"}}))
    return root


def lift(folder: Path, copies: int) -> Path:
    path = folder / f"lift_{copies}.hdf5"
    if not path.exists():
        with h5py.File(original("robomimic/lift_low_dim.hdf5")) as source, h5py.File(path, "w") as target:
            demos = target.create_group("data")
            demos.attrs.update(source["data"].attrs)
            for number, demo in enumerate(list(source["data"].values()) * copies):
                source.copy(demo, demos, f"demo_{number}")
    return path


def _copy_writable(source: Path, target: Path) -> None:
    for file in filter(Path.is_file, source.rglob("*")):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _repeated(table: pa.Table, steps: dict[str, float], copies: int) -> pa.Table:
    """Copies of a table, with the columns of `steps` raised by so much in each."""
    joined = pa.concat_tables([table] * copies)
    for name, step in steps.items():
        values = joined[name].to_numpy() + np.arange(copies).repeat(len(table)) * step
        joined = joined.set_column(joined.column_names.index(name), name, pa.array(values))
    return joined


def _join(source: Path, target: Path, copies: int) -> None:
    with av.open(target, "w") as output:
        for copy in range(copies):
            with av.open(source) as video:
                stored = video.streams.video[0]
                stream = output.streams[0] if copy else output.add_stream_from_template(stored, opaque=True)
                for packet in (each for each in video.demux(stored) if each.size):
                    packet.pts = packet.dts = packet.pts + copy * stored.duration
                    packet.stream = stream
                    output.mux(packet)
