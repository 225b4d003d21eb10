"""A small sound source for every reader. Each function returns the file to damage, the DataModule and its arguments."""

import gzip
import io
import pickle
from functools import partial
from pathlib import Path

import blosc
import imagecodecs
import msgpack
import msgpack_numpy
import numpy as np
import soundfile
import tifffile
import torch
import trimesh
from PIL import Image

from feedline.datamodules import (
    DetectionDataModule,
    EpisodeDataModule,
    Feature,
    ImageDataModule,
    LMDBDataModule,
    PointCloudDataModule,
    SceneDataModule,
    ScenePairDataModule,
    SequenceDataModule,
    TextDataModule,
    TrajectoryDataModule,
    VideoDataModule,
    VoxelDataModule,
)
from feedline.datamodules.scenes import generate_configurations, generate_scenes, write_scenes
from support import labelled_clouds, objects, pictures, shapes, texts, trajectories, videos
from support.corpora import write_corpus
from support.episodes import STORED_CAMERAS, episode_items, save_npy, write_root
from support.lmdbs import bytes_field, datum, image_file, number_field, random_images, write_datums, write_entries

WAVE = np.sin(np.arange(600) / 9) / 2
DEEP = np.random.default_rng(0).integers(0, 2**12, (6, 8, 3), np.uint16)
POINTS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)


def written(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def annotations(kind, name, *targets):
    root = objects.write(kind, objects.scenes(2))
    return root / name, DetectionDataModule, {"train": root, "targets": targets, "size": 32}


def documents(name, encode=bytes):
    content = texts.write_lines(Path("rows.jsonl"), texts.prose(6)).read_bytes()
    return written(name, encode(content)), TextDataModule, {"train": name, "tokenizer": "bytes", "length": 32}


def tokens(form, name):
    texts.write_tokens(form, Path("a.bin"), [range(5, 40), range(50, 60), range(90, 99)])
    return Path(name), TextDataModule, {"train": "a.bin", "length": 16}


def database(encode, count=6, side=8, extra=None, **options):
    entries = {b"%d" % n: encode(image, n) for n, image in enumerate(random_images(count, (3, side, side)))}
    if extra:
        entries |= {b"__keys__": extra(list(entries)), b"__len__": extra(count)}
    return write_entries(Path("lmdb"), entries, **options) / "data.mdb", LMDBDataModule, {"train": "lmdb"}


def container(kind, pattern):
    source = pictures.write_kind(kind, Path("set"))
    return min(Path("set").glob(pattern)), ImageDataModule, {"train": source, "resize": 9, "pack": False}


def image(name, encode):
    return written(f"images/{name}", encode()), ImageDataModule, {"train": "images", "resize": 9, "pack": False}


def turned(kind):
    exif = Image.Exif()
    exif[274] = 6
    return pictures.encoded(pictures.picture(0, (8, 6)), kind, exif=exif)


def mean_file(name, content):
    arguments = {"train": write_datums(Path("lmdb"), random_images(3)), "mean": name, "pixel_range": 255}
    return written(name, content), LMDBDataModule, arguments


def audio(format):
    return (
        written(f"audio/a.{format}", saved(soundfile.write, WAVE, 8000, format=format)),
        SequenceDataModule,
        {"train": "audio"},
    )


def corpus(layout, name):
    return Path(name), SequenceDataModule, {"train": write_corpus(layout, Path()), "pack": False}


def video(name, format):
    content = videos.h264(format, frames=videos.scene(12))
    return written(f"videos/{name}", content), VideoDataModule, {"train": "videos", "frames": 12}


def feature(name, content, dim):
    return written(f"f/{name}", content), SequenceDataModule, {"train": ["a"], "inputs": [Feature("f", name[1:], dim)]}


def beside_audio(name, content, argument):
    for stem in "ab":
        written(f"audio/{stem}.wav", saved(soundfile.write, WAVE, 8000, format="wav"))
    return (
        written(name, content),
        SequenceDataModule,
        {"train": "audio", "inputs": [Feature("audio", ".wav")], argument: name},
    )


def shape(name, content):
    return written(f"shapes/{name}", content), VoxelDataModule, {"train": "shapes", "voxel_size": 0.25}


def mesh(suffix, file_type=None, **options):
    return shape(f"a.{suffix}", trimesh.creation.box().export(file_type=file_type or suffix, **options))


def sampled(make):
    return make()[0], PointCloudDataModule, {"train": "shapes", "points": 8, "normals": True}


def labelled(name, content, **options):
    return written(f"shapes/{name}", content), PointCloudDataModule, {"train": "shapes", "points": 8, **options}


def scan(name):
    labelled_clouds.write_scans(Path("set"), 1)
    return next(Path("set").rglob(name)), PointCloudDataModule, {"train": "set", "fields": labelled_clouds.KITTI}


def part_list():
    root = labelled_clouds.write_parts(Path("set"))
    return root / "train_test_split/shuffled_train_file_list.json", PointCloudDataModule, {"train": "set", "points": 8}


def hdf5_clouds():
    points, normals = shapes.clouds(3, 8)
    file = shapes.write_hdf5(Path("a.h5"), data=points, normal=normals, label=[0, 1, 0])
    return file, PointCloudDataModule, {"train": "a.h5", "points": 8, "normals": True}


def grids(name, wrap=bytes):
    content = wrap(saved(np.save, np.random.default_rng(0).random((3, 4, 4, 4)) < 0.5))
    return written(name, content), VoxelDataModule, {"train": name}


def scenes(name, content, kind=SceneDataModule):
    write_scenes(name, content)
    return Path(name), kind, {"train": name, "render": 8}


def episode(suffix):
    items, path = episode_items(2, (2, 3)), Path(f"root/task+0/ep0.{suffix}")
    if suffix == "npy":
        save_npy(path, items)
    else:
        items[1] = torch.stack(items[1]).numpy()
        written(path, (blosc.compress if suffix == "dat" else bytes)(pickle.dumps([*items, items[2]], 4)))
    return path, EpisodeDataModule, {"train": "root", "trajectories": True}


def episode_database():
    shape, pixels = (3, 3, 2, 2, 3), [dict.fromkeys(STORED_CAMERAS, (1, 1))] * 3
    record = {"rgb": np.ones(shape, np.uint8), "pc": np.ones(shape), "action": np.ones((3, 8)), "gripper_pose": pixels}
    Path("root").mkdir()
    return (
        write_entries(Path("root/task+0"), {b"episode0": msgpack_numpy.packb(record)}) / "data.mdb",
        EpisodeDataModule,
        {"train": "root"},
    )


def instructions(stored_as):
    write_root(Path("root"), [1])
    if stored_as == "pickle":
        file = source = written("words.pkl", pickle.dumps({"task": {0: torch.ones(2, 3, 4)}}))
    else:
        source = write_entries(Path("words"), {b"task+0": msgpack_numpy.packb([np.ones((3, 4), np.float32)])})
        file = source / "data.mdb"
    return file, EpisodeDataModule, {"train": "root", "instructions": source}


def demonstrations(format, name):
    source, _ = trajectories.FORMATS[format](Path("set"), [5] if name.startswith(("data", "videos")) else [3, 2])
    return next(Path("set").glob(name)), TrajectoryDataModule, {"train": source, "pack": False}


XYZ = "".join(f"{x} {y} {z}\n" for x, y, z in POINTS.tolist())
BLOB = number_field(1, 1) + number_field(2, 3) + number_field(3, 8) + number_field(4, 8)
DAMAGED_IN = dict.fromkeys(pictures.KINDS, "*.*") | {
    "class folders": "*/*.png",
    "Parquet": "**/*.parquet",
    "Arrow": "*.arrow",
}
IMAGE_FILES = {
    "turned.jpg": partial(turned, "JPEG"),
    "turned.png": partial(turned, "PNG"),
    "deep.png": partial(imagecodecs.png_encode, DEEP),
    "deep.jpg": partial(imagecodecs.jpeg8_encode, DEEP, bitspersample=12),
    "deep.jp2": partial(imagecodecs.jpeg2k_encode, DEEP),
    "deep.avif": partial(imagecodecs.avif_encode, DEEP, bitspersample=12, speed=10),
    "deep.ppm": lambda: b"P6 8 6 4095\n" + DEEP.astype(">u2").tobytes(),
    "tiled.tif": partial(saved, tifffile.imwrite, DEEP, photometric="rgb", tile=(16, 16), compression="lzw"),
    "pages.tif": partial(saved, tifffile.imwrite, DEEP.T / 7, photometric="minisblack"),
    "stack.tif": partial(saved, tifffile.imwrite, DEEP.T, imagej=True, truncate=True),
}
SPECIMENS = {
    "raw Datums": partial(database, datum, 150, 4),
    "large Datums": partial(database, datum, 5, 32),
    "LMDB 1.0": partial(database, datum, 5, 32, lib_version=1),
    "float Datums": partial(database, lambda image, n: datum(image.astype(np.float32), n), 3, 3),
    **{
        f"{kind} Datums": partial(database, lambda image, n, kind=kind: datum(image_file(image, kind), n), 3)
        for kind in ("JPEG", "PNG")
    },
    "bare WEBP": partial(database, lambda image, n: image_file(image, "WEBP"), 3),
    "pickled pairs": partial(database, lambda image, n: pickle.dumps((image_file(image), n)), 3, extra=pickle.dumps),
    "msgpack pairs": partial(database, lambda image, n: msgpack.packb((image_file(image), n)), 3, extra=msgpack.packb),
    **{kind: partial(container, kind, pattern) for kind, pattern in DAMAGED_IN.items()},
    **{name: partial(image, name, encode) for name, encode in IMAGE_FILES.items()},
    "COCO": partial(annotations, "COCO", "annotations/instances_train2017.json", "masks", "keypoints"),
    "YOLO labels": partial(annotations, "YOLO", "labels/train/000.txt"),
    "YOLO data file": partial(annotations, "YOLO", "data.yaml"),
    "VOC": partial(annotations, "VOC", "Annotations/000.xml"),
    "table of objects": partial(annotations, "JSON Lines", "train/metadata.jsonl"),
    "binaryproto mean": partial(mean_file, "mean.binaryproto", BLOB + bytes_field(5, np.ones(192, "<f4").tobytes())),
    "npy mean": partial(mean_file, "mean.npy", saved(np.save, np.ones((3, 8, 8), np.float32))),
    **{format: partial(audio, format) for format in ("wav", "flac", "ogg", "mp3", "aiff")},
    "Kaldi segments": partial(corpus, "Kaldi segments", "data/train/segments"),
    "NeMo": partial(corpus, "NeMo", "train.json"),
    "lhotse": partial(corpus, "lhotse array", "cuts.json"),
    "Common Voice": partial(corpus, "Common Voice", "en/train.tsv"),
    "speech shard": partial(corpus, "shards", "shard-0.tar"),
    "speech table": partial(corpus, "Parquet", "set.parquet"),
    **{f"{name} video": partial(video, f"a.{name}", name.replace("mkv", "matroska")) for name in ("mp4", "mkv", "avi")},
    "npy features": partial(feature, "a.npy", saved(np.save, POINTS), 3),
    "raw features": partial(feature, "a.mgc", POINTS.tobytes(), 3),
    "name list": partial(beside_audio, "names.txt", "a\nb\n", "train"),
    "label table": partial(beside_audio, "labels.csv", "name,label\na,yes\nb,no\n", "labels"),
    "protocol": partial(beside_audio, "protocol.txt", "S1 a - - bonafide\nS2 b - A01 spoof\n", "labels"),
    **{suffix: partial(mesh, suffix) for suffix in ("off", "obj", "ply", "stl")},
    "ASCII ply": partial(mesh, "ply", encoding="ascii"),
    "ASCII stl": partial(mesh, "stl", "stl_ascii"),
    "xyz": partial(shape, "a.xyz", XYZ),
    "pcd": partial(
        shape, "a.pcd", f"VERSION .7\nFIELDS x y z\nCOUNT 1 1 1\nWIDTH 20\nHEIGHT 1\nPOINTS 20\nDATA ascii\n{XYZ}"
    ),
    "npy points": partial(shape, "a.npy", saved(np.save, POINTS)),
    "npz points": partial(shape, "a.npz", saved(np.savez_compressed, surface=POINTS, partial=POINTS[:5])),
    "sampled ply": partial(sampled, partial(mesh, "ply")),
    "concave off": partial(sampled, partial(shape, "a.off", "OFF\n4 1 0\n0 0 1\n1 .5 1\n2 0 1\n1 1 1\n4 0 1 2 3\n")),
    **{
        f"{form} pcd": partial(labelled, "a.pcd", labelled_clouds.pcd(labelled_clouds.table(), form))
        for form in ("binary", "binary_compressed")
    },
    "labelled ply": partial(labelled, "a.ply", labelled_clouds.ply(labelled_clouds.table(), "<")),
    "LiDAR scan": partial(scan, "velodyne/*.bin"),
    "LiDAR labels": partial(scan, "*.label"),
    "ShapeNetPart list": part_list,
    "HDF5 clouds": hdf5_clouds,
    "grids": partial(grids, "grids.npy"),
    "gzipped grids": partial(grids, "grids.npy.gz", partial(gzip.compress, mtime=0)),
    "sectioned scenes": lambda: scenes("scenes", generate_scenes("parts", 2)),
    "JSON scenes": lambda: scenes("scenes.json", generate_scenes("parts", 2)),
    "configuration list": lambda: scenes("list", generate_configurations(1, 2, 2), ScenePairDataModule),
    **{f"{suffix} episode": partial(episode, suffix) for suffix in ("npy", "pkl", "dat")},
    "LMDB episode": episode_database,
    "LeRobot info": partial(demonstrations, "LeRobot v2.1 pictures", "meta/info.json"),
    "LeRobot episode list": partial(demonstrations, "LeRobot v2.1 pictures", "meta/episodes.jsonl"),
    "LeRobot tasks": partial(demonstrations, "LeRobot v2.1 pictures", "meta/tasks.jsonl"),
    "LeRobot episode table": partial(demonstrations, "LeRobot v3.0 video", "meta/episodes/*/*"),
    "LeRobot rows": partial(demonstrations, "LeRobot v3.0 pictures", "data/*/*"),
    "LeRobot video": partial(demonstrations, "LeRobot v3.0 video", "videos/*/*/*"),
    **{name: partial(demonstrations, name, "*.hdf5") for name in ("robomimic", "LIBERO", "compressed ALOHA")},
    "Zarr header": partial(demonstrations, "Zarr", "*/data/img/.zarray"),
    "Zarr chunk": partial(demonstrations, "Zarr", "*/data/action/0.0"),
    "Zarr episode ends": partial(demonstrations, "Zarr", "*/meta/episode_ends/0"),
    "zipped Zarr": partial(demonstrations, "zipped Zarr", "*.zip"),
    "text rows": partial(documents, "a.jsonl"),
    "gzipped text rows": partial(documents, "a.jsonl.gz", partial(gzip.compress, mtime=0)),
    "llm.c tokens": partial(tokens, "llm.c", "a.bin"),
    "Megatron index": partial(tokens, "Megatron", "a.idx"),
    "RLDS shard": partial(demonstrations, "RLDS", "*.tfrecord-*"),
    "RLDS info": partial(demonstrations, "RLDS", "dataset_info.json"),
    "RLDS features": partial(demonstrations, "RLDS", "features.json"),
    **{f"{kind} instructions": partial(instructions, kind) for kind in ("pickle", "LMDB")},
}
