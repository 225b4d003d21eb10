"""Small clouds whose points have labels and features, in each form that they are published in."""

import io
import json
import struct

import imagecodecs
import numpy as np

from support.shapes import clouds, write, write_hdf5

KITTI = ["x", "y", "z", "intensity"]
COLOURS = ["red", "green", "blue"]
ROOMS = ["Area_1/office_1", "Area_1/office_2", "Area_5/hallway_1"]
OBJECTS = {"ceiling_1": 0, "chair_1": 8, "chair_2": 8, "stairs_1": 12}

_FIELDS = [*((name, "<f4") for name in KITTI), *((name, "u1") for name in COLOURS), ("label", "<u2")]


def table(seed=0, count=30):
    random, rows = np.random.default_rng(seed), np.zeros(count, _FIELDS)
    for name in rows.dtype.names:
        rows[name] = random.uniform(-1, 1, count) if name in KITTI else random.integers(256, size=count)
    return rows


def columns(rows, names):
    return np.column_stack([rows[name] for name in names])


def text(rows, separator=" "):
    return "".join(separator.join(map(repr, row)) + "\n" for row in rows.tolist())


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def pcd(rows, form):
    """As PCL writes it: with packed colours, and with padding where whole records are stored."""
    fields = {name: rows[name] for name in KITTI}
    fields["rgb"] = (columns(rows, COLOURS) @ [2**16, 2**8, 1]).astype("<u4")
    if form == "binary":
        fields["_"] = np.zeros(len(rows), "u1")
    fields["label"] = rows["label"]
    sizes = " ".join(str(each.itemsize) for each in fields.values())
    kinds = " ".join("F" if name == "rgb" else each.dtype.kind.upper() for name, each in fields.items())
    header = f"# .PCD v0.7\nFIELDS {' '.join(fields)}\nSIZE {sizes}\nTYPE {kinds}\nWIDTH {len(rows)}\nHEIGHT 1\n"
    header = f"{header}POINTS {len(rows)}\nDATA {form}\n".encode()
    records = np.rec.fromarrays(list(fields.values()))
    if form == "binary_compressed":
        raw = b"".join(each.tobytes() for each in fields.values())
        packed = imagecodecs.lzf_encode(raw, out=2 * len(raw) + 64)
        return header + struct.pack("<II", len(packed), len(raw)) + packed + bytes(9)
    return header + (records.tobytes() if form == "binary" else text(records).encode())


def ply(rows, order=None):
    form = {None: "ascii", "<": "binary_little_endian", ">": "binary_big_endian"}[order]
    kinds = {"f": "float", "B": "uchar", "H": "ushort"}
    properties = "".join(f"property {kinds[rows[name].dtype.char]} {name}\n" for name in rows.dtype.names)
    header = f"ply\nformat {form} 1.0\nelement vertex {len(rows)}\n{properties}end_header\n".encode()
    return header + (rows.astype(rows.dtype.newbyteorder(order)).tobytes() if order else text(rows).encode())


def write_scans(root, count=3):
    """As SemanticKITTI, with instances in the labels' upper halves."""
    for number in range(count):
        rows = table(number)
        write(root / f"sequences/00/velodyne/{number:06}.bin", columns(rows, KITTI).tobytes())
        write(root / f"sequences/00/labels/{number:06}.label", (rows["label"].astype("<u4") + 7 * 2**16).tobytes())
        write(root / f"sequences/00/voxels/{number:06}.bin", bytes(16))
    write(root / "sequences/00/poses.txt", "1 0 0 0\n")
    return root


def part(number):
    """Position, normal and part."""
    (points,), (normals,) = clouds(1, 20, number)
    return np.column_stack([points, normals, number % 2 * 2 + (points[:, 1] > 0)]).astype(np.float64)


def write_parts(root, train=4):
    """As ShapeNetPart. Even shapes are tables, odd ones mugs, and the last two are for testing."""
    names = [f"{['01', '02'][number % 2]}/s{number:02}" for number in range(train + 2)]
    for number, name in enumerate(names):
        write(root / f"{name}.txt", text(part(number)))
    write(root / "synsetoffset2category.txt", "Table\t01\nMug\t02\n")
    for split, own in {"train": [*names[:train], names[0]], "test": names[train:]}.items():
        listed = json.dumps([f"shape_data/{name}" for name in own])
        write(root / f"train_test_split/shuffled_{split}_file_list.json", listed)
    return root


def room_object(room, number):
    return columns(table(10 * room + number, 5), ["x", "y", "z", *COLOURS]).astype(np.float64)


def write_rooms(root):
    """As S3DIS."""
    for room, path in enumerate(ROOMS):
        objects = [text(room_object(room, number)) for number in range(len(OBJECTS))]
        for name, content in zip(OBJECTS, objects, strict=True):
            write(root / path / f"Annotations/{name}.txt", content)
        write(root / path / f"{path.partition('/')[2]}.txt", "".join(objects))
    return root


def write_blocks(root):
    """As S3DIS in HDF5: twelve files of one block each, four to a room."""
    random = np.random.default_rng(0)
    data, labels = random.random((12, 16, 9), np.float32), random.integers(13, size=(12, 16), dtype=np.uint8)
    for number in range(12):
        write_hdf5(root / f"ply_data_all_{number}.h5", data=data[number, None], label=labels[number, None])
    write(root / "room_filelist.txt", "".join(4 * f"{room.replace('/', '_')}\n" for room in ROOMS))
    return data, labels
