"""One set of labelled pictures, in each kind of container."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

CLASSES = ["cat", "dog", "owl"]


def picture(number, size=None):
    """[H, W, 3], smooth enough to be a likely JPEG."""
    height, width = size or (20 + 3 * (number % 4), 31 - 2 * (number % 5))
    coarse = np.random.default_rng(number).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def encoded(pixels, kind="PNG", **options):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_files(root, members):
    for name, content in dict(members).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def tar_bytes(members, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            content = content.encode() if isinstance(content, str) else content
            (header := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def zip_bytes(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def table_bytes(columns, kind="parquet", features=None):
    table = pa.table(columns).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features or {}}})}
    )
    if kind == "parquet":
        pq.write_table(table, file := io.BytesIO(), row_group_size=4)
    else:
        with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
            writer.write_table(table, max_chunksize=4)
    return file.getvalue()


def class_files(count=15):
    """Picture n is of class n // 5."""
    return {f"{CLASSES[n // 5]}/{n:02}.png": encoded(picture(n)) for n in range(count)}


def shard_members(numbers):
    return {
        f"{n:02}.{field}": content
        for n in numbers
        for field, content in (("png", encoded(picture(n))), ("cls", str(n // 5)))
    }


def _table(kind):
    def columns(numbers):
        return {
            "img": [{"bytes": encoded(picture(n)), "path": f"{n:02}.png"} for n in numbers],
            "kind": [n // 5 for n in numbers],
        }

    features = {"img": {"_type": "Image"}, "kind": {"_type": "ClassLabel", "names": CLASSES}}
    return {
        f"part-{number}.{kind}": table_bytes(columns(numbers), kind, features)
        for number, numbers in enumerate([range(9), range(9, 15)])
    }


def _listed(rows, name):
    return {f"images/{n:02}.png": encoded(picture(n)) for n in range(15)} | {name: "".join(rows)}


# The files of each kind, and the source among them.
KINDS = {
    "class folders": lambda: (class_files(), ""),
    "CSV": lambda: (
        _listed(["file_name,label\n", *(f"images/{n:02}.png,{CLASSES[n // 5]}\n" for n in range(15))], "metadata.csv"),
        "",
    ),
    "JSONL": lambda: (
        _listed((json.dumps({"id": f"{n:02}", "label": n // 5}) + "\n" for n in range(15)), "train.jsonl"),
        "train.jsonl",
    ),
    "zip": lambda: ({"set.zip": zip_bytes({f"set/{name}": each for name, each in class_files().items()})}, "set.zip"),
    "a tar of folders": lambda: (
        {"set.tar": tar_bytes({f"./{name}": each for name, each in reversed(class_files().items())})},
        "set.tar",
    ),
    "shards": lambda: (
        {"s-08.tar": tar_bytes(shard_members(range(9))), "s-09.tar": tar_bytes(shard_members(range(9, 15)))},
        "s-{08..09}.tar",
    ),
    "a compressed shard": lambda: ({"set.tgz": tar_bytes(shard_members(range(15)), "w:gz")}, "set.tgz"),
    "a tar of tars": lambda: (
        {
            "set.tar": tar_bytes(
                {
                    f"{name}.tar": tar_bytes({key[4:]: each for key, each in class_files().items() if name in key})
                    for name in CLASSES
                }
            )
        },
        "set.tar",
    ),
    "Parquet": lambda: (_table("parquet"), ""),
    "Arrow": lambda: (_table("arrow"), "*.arrow"),
}


def write_kind(kind, root):
    files, source = KINDS[kind]()
    return write_files(root, files) / source
