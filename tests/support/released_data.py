"""The tiny data of the recorded runs, in every container."""

import json
import random
from pathlib import Path

import numpy as np

from feedline.cli import main
from feedline.datamodules.scenes import generate_configurations, generate_scenes, write_scenes
from support import corpora, shapes, trajectories
from support.corpora import lines
from support.episodes import write_root
from support.lmdbs import random_images, write_datums
from support.pictures import CLASSES, encoded, table_bytes, tar_bytes, write_files, zip_bytes

TRAIN, VAL, TEST = range(18), range(18, 24), range(24, 30)


def shuffled(items):
    """So that a stored order differs from the sorted one."""
    items = list(items)
    random.Random(len(items)).shuffle(items)
    return items


def picture(number):
    return encoded(np.random.default_rng(number).integers(0, 256, (4 + number % 2, 4 + number % 3, 3), np.uint8))


def mask(number):
    return encoded(np.random.default_rng(number).integers(0, 4, (4 + number % 2, 4 + number % 3), np.uint8))


def class_folders(numbers, root=""):
    """Names are unpadded and of both cases, and some lie deeper, so that only one way of sorting gives their order."""
    stems = ["{}", "B{}", "a {}", "more/{}", "more-{}"]
    return {f"{root}{CLASSES[n % 3]}/{stems[n % 5].format(n)}.png": picture(n) for n in shuffled(numbers)}


def shard(numbers):
    members = {}
    for n in shuffled(numbers):
        members |= {f"{n}.png": picture(n), f"{n}.cls": str(n % 3), f"{n}.txt": f"picture {n}"}
    return tar_bytes(members)


def image_table(numbers, kind="parquet"):
    numbers = shuffled(numbers)
    columns = {
        "image": [{"bytes": picture(n), "path": f"{n}.png"} for n in numbers],
        "label": [n % 3 for n in numbers],
        "caption": [f"picture {n}" for n in numbers],
    }
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": CLASSES[::-1]}}
    return table_bytes(columns, kind, features)


def write_images(folder):
    root = class_folders(TRAIN, "train/") | class_folders(VAL, "val/") | class_folders(TEST, "test/")
    write_files(folder / "root", root)
    write_files(folder / "damaged", class_folders(TRAIN) | {"dog/cut.png": picture(99)[:60]})
    write_files(folder / "masks", {f"{n}.png": mask(n) for n in TRAIN})

    rows = shuffled(TRAIN)
    tables = {
        "train.csv": ["id,breed,tame,young", *(f"{n},{CLASSES[n % 3]},{n % 2},{n // 9}" for n in rows)],
        "splits.csv": [
            "file,label,split",
            *(f"files/{n}.png,{CLASSES[n % 3]},{'train' if n < 14 else 'valid'}" for n in rows),
        ],
        "tags.csv": ["file,label", *(f"files/{n}.png,{'|'.join(CLASSES[n % 3 :])}" for n in rows)],
        "list.txt": [f"files/{n}.png {n // 8}" for n in rows],
        "missing.csv": ["file,label", *(f"files/{n}.png,{n % 3}" for n in shuffled(range(19)))],
    }
    write_files(folder / "table", {name: lines(table) for name, table in tables.items()})
    write_files(folder / "table/files", {f"{n}.png": picture(n) for n in TRAIN})
    captions = lines({"file_name": f"{n}.png", "text": f"café {n}"} for n in rows)
    write_files(folder / "captioned", {f"{n}.png": picture(n) for n in TRAIN} | {"metadata.jsonl": captions})

    members = {}
    for n in rows:
        members |= {f"{n}.left.png": picture(n), f"{n}.seg.png": mask(n), f"{n}.json": json.dumps({"class": n % 3})}
    inner = {f"{CLASSES[k]}.tar": tar_bytes({f"{n}.png": picture(n) for n in rows if n % 3 == k}) for k in (2, 0, 1)}
    containers = {
        "root.zip": zip_bytes(root),
        "folders.tar": tar_bytes(class_folders(TRAIN)),
        "nested.tar": tar_bytes(inner),
        "members.tar": tar_bytes(members),
        "shards/train-0.tar": shard(TRAIN[:10]),
        "shards/train-1.tar": shard(TRAIN[10:]),
        "shards/validation-0.tar": shard(VAL),
        "parquet/data/train-00000-of-00002.parquet": image_table(TRAIN[:10]),
        "parquet/data/train-00001-of-00002.parquet": image_table(TRAIN[10:]),
        "parquet/data/validation-00000-of-00001.parquet": image_table(VAL),
        "set.arrow": image_table(TRAIN, "arrow"),
    }
    write_files(folder, containers)
    write_datums(folder / "lmdb", random_images(18, (3, 4, 4)), [n % 3 for n in TRAIN])
    main(["convert", str(folder / "root/train"), str(folder / "converted"), "--encoded"])


def clip(number):
    return corpora.encoded(np.random.default_rng(number).integers(-9999, 9999, 4 * (4 + number * 5 % 7), np.int16))


def write_speech(folder):
    layouts = {
        "libri": "LibriSpeech",
        "tar": "packed folder",
        "lj": "LJSpeech",
        "voice": "Common Voice",
        "kaldi": "Kaldi",
        "segments": "Kaldi segments",
        "nemo": "NeMo",
        "cuts": "lhotse cuts",
        "supervisions": "lhotse supervisions",
        "audiofolder": "audiofolder",
        "shards": "shards",
        "parquet": "Parquet",
    }
    for name, layout in layouts.items():
        corpora.write_corpus(layout, folder / name)
    utterances = shuffled(corpora.nemo())
    write_files(folder / "nemo", {"first.json": lines(utterances[:9]), "second.json": lines(utterances[9:])})

    names = {n: f"{['ann', 'Bob', 'ann-b'][n // 7]}/{n}" for n in shuffled(range(16))}
    clips = {f"{name}.wav": clip(n) for n, name in names.items()}
    write_files(folder / "folder", clips | {f"{name}.lab": f"word {n}\n" for n, name in names.items()})
    write_files(folder / "damaged", clips | {"ann/cut.wav": clip(99)[:30]})
    for n, name in names.items():
        (folder / "frames" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / "frames" / name, np.random.default_rng(n).normal(3, 2, (4 + n * 5 % 7, 2)))

    root = {f"train/{CLASSES[n % 3]}_{n}.wav": clip(n) for n in shuffled(TRAIN)}
    root |= {f"dev/{['bat', 'cat'][n % 2]}_{n}.wav": clip(n) for n in VAL}
    write_files(folder / "root", root)
    table = [f"folder/{name}.wav,word {n},s{n % 5},{CLASSES[n % 3]}" for n, name in names.items()]
    files = {
        "root.zip": zip_bytes(root),
        "names.txt": lines(names.values()),
        "table.csv": lines(["path,text,speaker,label", *table]),
        "labels.csv": lines(["name,label", *(f"{name},{CLASSES[n % 3]}" for n, name in names.items())]),
        "protocol.txt": lines(f"S{n} {name} - {['- bonafide', 'A01 spoof'][n % 2]}" for n, name in names.items()),
    }
    write_files(folder, files)


def cloud(number):
    return lines(" ".join(f"{value:.3f}" for value in point) for point in shapes.clouds(1, 9, number)[0][0])


def write_shapes(folder):
    kinds = ["bed", "chair", "sofa"]
    modelnet = {}
    for n in shuffled(range(24)):
        split = "train" if n in TRAIN else "test"
        modelnet[f"{kinds[n % 3]}/{split}/{kinds[n % 3]}_{n}.off"] = shapes.box(n / 8)
    write_files(folder / "modelnet", modelnet)
    write_files(folder, {"modelnet.zip": zip_bytes({f"ModelNet/{name}": mesh for name, mesh in modelnet.items()})})

    train = {f"{kinds[n % 3]}/{n}.xyz": cloud(n) for n in shuffled(TRAIN)}
    write_files(folder / "root/train", train | {"names.txt": lines(list(train)[:15])})
    write_files(folder / "root/val", {f"{kinds[1 + n % 2]}/{n}.xyz": cloud(n) for n in VAL})
    write_files(folder / "damaged", train | {"chair/cut.off": shapes.box(0)[:40]})
    shapes.write_hdf5_set(folder / "hdf5")
    np.save(folder / "grids.npy", np.random.default_rng(0).random((12, 4, 4, 4)) < 0.2)


def write_data():
    """Writes into the working folder."""
    write_images(Path("images"))
    write_speech(Path("speech"))
    write_shapes(Path("shapes"))

    trajectories.write_lerobot(Path("robots/lerobot"), version="v3.0", video=False)
    trajectories.write_lerobot(Path("robots/older"), (4, 2, 3), version="v2.1", video=False)
    trajectories.write_robomimic(Path("robots/robomimic"))
    trajectories.write_aloha(Path("robots/aloha"))
    trajectories.write_zarr(Path("robots/zarr"))

    Path("cifar").mkdir()
    for name, count in (("train", 20), ("test", 5)):
        images = random_images(count, (3, 4, 4), seed=count)
        write_datums(Path(f"cifar/cifar10_{name}_lmdb"), images, [n % 10 for n in range(count)])
    write_scenes("scenes.txt", generate_scenes("select", 10))
    write_scenes("configurations.txt", generate_configurations(1, 2, 2))
    write_root(Path("episodes"), [1, 3, 2, 1, 3, 1, 2, 1], size=(2, 4))
