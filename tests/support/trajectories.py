"""The same small demonstrations in every format. Each value follows from its frame's place among all frames."""

import io
import json
from functools import partial
from typing import NamedTuple

import av
import h5py
import imagecodecs.numcodecs
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from support import rlds
from support.pictures import write_files, zip_bytes

LENGTHS, FPS, SIZE = (5, 9, 3, 7), 10, (16, 24)
TASKS = ["push the cup", "öffne die Tür"]
CAMERA = "observation.images.top"


class Names(NamedTuple):
    action: str
    state: str
    camera: str


def actions(rows):
    return np.stack([rows, np.sin(rows), 1 + 0 * rows], -1)


def states(rows):
    return np.stack([rows**2 / 7, -1.0 * rows], -1)


def pictures(rows):
    """uint8 [..., H, W, 3], with no two rows, columns or channels alike."""
    y, x, channel = np.indices((*SIZE, 3))
    return ((np.asarray(rows)[..., None, None, None] * 5 + y * 7 + x * 2 + channel * 60) % 256).astype(np.uint8)


def rows_by_episode(lengths=LENGTHS):
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def png(pixels):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_video(path, frames, fps=FPS, codec="libx264rgb", faststart=True, **options):
    """Lossless, unless the options say otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options={"movflags": "faststart"} if faststart else {}) as output:
        stream = output.add_stream(codec, fps, options or {"qp": "0", "g": "3", "preset": "ultrafast"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.thread_count = "rgb24" if codec == "libx264rgb" else "yuv420p", 1
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        output.mux(stream.encode())
    return path


def write_lerobot(root, lengths=LENGTHS, *, version, video):
    """Version 3.0 has two episodes in each data file, and three in each video. Episode n has the task n % 2."""
    is_v3, episodes = version == "v3.0", rows_by_episode(lengths)
    features = {"action": ["float32", [3]], "observation.state": ["float64", [2]], "timestamp": ["float32", [1]]}
    features |= {CAMERA: ["video" if video else "image", [*SIZE, 3]]}
    features |= {name: ["int64", [1]] for name in ("frame_index", "episode_index", "index", "task_index")}
    data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    videos = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    if is_v3:
        data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        videos = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    info = {"codebase_version": version, "fps": FPS, "total_episodes": len(lengths), "chunks_size": 3}
    info |= {"data_path": data, "video_path": videos}
    info["features"] = {name: {"dtype": kind, "shape": shape} for name, (kind, shape) in features.items()}
    write_files(root, {"meta/info.json": json.dumps(info, indent=1).encode()})

    tables, shots, records = {}, {}, []
    for number, rows in enumerate(episodes):
        columns = {"action": pa.array(actions(rows).tolist(), pa.list_(pa.float32(), 3))}
        columns |= {"observation.state": states(rows).tolist(), "timestamp": np.float32((rows - rows[0]) / FPS)}
        columns |= {"frame_index": rows - rows[0], "episode_index": 0 * rows + number, "index": rows}
        columns |= {"task_index": 0 * rows + number % 2}
        columns |= {} if video else {CAMERA: [{"bytes": png(each), "path": "frame.png"} for each in pictures(rows)]}
        fields = {"episode_chunk": number // 3, "episode_index": number, "chunk_index": 0, "video_key": CAMERA}
        tables.setdefault(data.format(**fields, file_index=number // 2), []).append(pa.table(columns))
        shot = shots.setdefault(videos.format(**fields, file_index=number // 3), [])
        record = {"episode_index": number, "length": len(rows)}
        if is_v3:
            record |= {"dataset_from_index": rows[0], "dataset_to_index": rows[-1] + 1}
            record |= {"data/chunk_index": 0, "data/file_index": number // 2}
            place = {"chunk_index": 0, "file_index": number // 3}
            place |= {"from_timestamp": len(shot) / FPS, "to_timestamp": (len(shot) + len(rows)) / FPS}
            record |= {f"videos/{CAMERA}/{name}": value for name, value in place.items()}
        records.append(record)
        shot += list(pictures(rows))

    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    if is_v3:
        tables["meta/episodes/chunk-000/file-000.parquet"] = [pa.Table.from_pylist(records)]
        tables["meta/tasks.parquet"] = [pa.Table.from_pylist(tasks)]
    else:
        for name, lines in {"episodes": records, "tasks": tasks}.items():
            (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for path, parts in tables.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.concat_tables(parts), root / path, row_group_size=6)
    for path, frames in shots.items() if video else ():
        write_video(root / path, frames)
    return root, Names("action", "observation.state", CAMERA)


def write_robomimic(root, lengths=LENGTHS, *, libero=False):
    root.mkdir(parents=True, exist_ok=True)
    with h5py.File(path := root / "demos.hdf5", "w") as file:
        for number, rows in enumerate(rows_by_episode(lengths)):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"], demo["obs/state"], demo.attrs["num_samples"] = actions(rows), states(rows), len(rows)
            packing = {} if libero else {"chunks": (2, 8, 8, 2), "compression": "gzip"}
            demo.create_dataset("obs/camera", data=pictures(rows)[:, :: -1 if libero else 1], **packing)
        if libero:
            file["data"].attrs["macros_image_convention"] = "opengl"
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": f'"{TASKS[0]}"'})
        else:
            file["mask/train"], file["mask/valid"] = np.array([b"demo_3", b"demo_0"]), np.array([b"demo_1"])
    return path, Names("actions", "obs/state", "obs/camera")


def write_aloha(root, lengths=LENGTHS, *, compressed=False):
    """In place of JPEG it has PNG, which loses nothing."""
    root.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(rows_by_episode(lengths)):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"], frames = np.float32(actions(rows)), states(rows), pictures(rows)
            if compressed:
                files = [png(each[..., ::-1]) for each in frames]
                frames = np.array(files, f"S{max(map(len, files)) + 9}").view(np.uint8).reshape(len(rows), -1)
            file["observations/images/top"] = frames
    return root, Names("action", "observations/qpos", "observations/images/top")


def write_zarr(root, lengths=LENGTHS, *, zipped=False, version=2):
    """Zipped, it has UMI's JPEG XL. Otherwise it has PushT's floats."""
    rows, group = np.arange(sum(lengths)), zarr.open_group(path := root / "set.zarr", mode="w", zarr_format=version)
    add = partial(group.create_array, config={"write_empty_chunks": True})
    add("meta/episode_ends", data=np.cumsum(lengths))
    add("data/action", data=np.float32(actions(rows)), chunks=(10, 3))
    add("data/state", data=states(rows), chunks=(7, 1))
    if zipped:
        imagecodecs.numcodecs.register_codecs(["imagecodecs_jpegxl"], verbose=False)
        codec = imagecodecs.numcodecs.Jpegxl(lossless=True, effort=1)
        add("data/img", data=pictures(rows), chunks=(1, *SIZE, 3), compressors=codec)
        files = {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}
        (path := root / "set.zarr.zip").write_bytes(zip_bytes(files))
    else:
        shards = {"shards": (8, *SIZE, 3)} if version == 3 else {}
        add("data/img", data=np.float32(pictures(rows)), chunks=(4, *SIZE, 3), **shards)
    return path, Names("action", "state", "img")


def rlds_episode(rows):
    observation = {"steps/observation/state": states(rows), "steps/observation/image": list(map(png, pictures(rows)))}
    return {"steps/action": actions(rows), "steps/is_last": rows == rows[-1], **observation}


def write_rlds(root, lengths=LENGTHS):
    """It has two episodes in each shard."""
    observation = rlds.group(state=rlds.tensor("float64", 2), image=rlds.image("uint8", *SIZE, 3))
    step = rlds.group(action=rlds.tensor("float32", 3), observation=observation, is_last=rlds.tensor("bool"))
    episodes = list(map(rlds_episode, rows_by_episode(lengths)))
    shards = [episodes[first : first + 2] for first in range(0, len(episodes), 2)]
    rlds.write_set(root, rlds.group(steps=rlds.sequence(step)), train=shards)
    return root, Names("action", "observation/state", "observation/image")


FORMATS = {
    "LeRobot v3.0 video": partial(write_lerobot, version="v3.0", video=True),
    "LeRobot v3.0 pictures": partial(write_lerobot, version="v3.0", video=False),
    "LeRobot v2.1 pictures": partial(write_lerobot, version="v2.1", video=False),
    "LeRobot v2.0 video": partial(write_lerobot, version="v2.0", video=True),
    "robomimic": write_robomimic,
    "LIBERO": partial(write_robomimic, libero=True),
    "ALOHA": write_aloha,
    "compressed ALOHA": partial(write_aloha, compressed=True),
    "Zarr": write_zarr,
    "zipped Zarr": partial(write_zarr, zipped=True),
    "Zarr 3": partial(write_zarr, version=3),
    "RLDS": write_rlds,
}
