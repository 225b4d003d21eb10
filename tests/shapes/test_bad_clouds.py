"""Malformed clouds are named, and PCD's compression is undone as another decoder does it."""

import struct

import imagecodecs
import numpy as np
import pytest

from feedline import DataError
from feedline.codecs.pcd import decode_pcd
from support.labelled_clouds import KITTI, pcd, ply, saved
from support.point_values import ROWS, module

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks the classes")


def test_lzf_equals_another_decoders():
    stored = np.random.default_rng(0).integers(3, size=(3, 500)).repeat(8, 1).astype("<f4")
    stored[2] = 1
    content = imagecodecs.lzf_encode(stored.tobytes())
    header = b"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 4000\nDATA binary_compressed\n"
    cloud = decode_pcd(header + struct.pack("<II", len(content), stored.nbytes) + content)
    assert len(content) < stored.nbytes / 4 and np.array_equal(cloud.points, stored.T)


COMPRESSED = pcd(ROWS, "binary_compressed")
HUGE = b"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS %d\nDATA binary_compressed\n"
BAD = [
    ("a.pcd", pcd(ROWS, "binary")[:-1], "cut short"),
    ("a.pcd", pcd(ROWS, "binary").replace(b"POINTS 30", b"POINTS 99999999999"), "cut short"),
    ("a.pcd", COMPRESSED[:-20], "cut short"),
    ("a.pcd", COMPRESSED.replace(b"POINTS 30", b"POINTS 29"), "says that it unpacks"),
    ("a.pcd", HUGE % 10**8 + struct.pack("<II", 4, 12 * 10**8) + bytes(4), "do not hold 100,000,000 points"),
    ("a.pcd", HUGE % (3 * 10**8) + struct.pack("<II", 4, 36 * 10**8) + bytes(4), "limit"),
    ("a.pcd", HUGE % 1 + struct.pack("<II", 2, 12) + b"\x20\x05", "damaged"),
    ("a.pcd", "FIELDS x y z f\nCOUNT 1 1 1 9999999999\nDATA ascii\n1 2 3 4", "limit"),
    ("a.xyz", "x y z label\n1 2 3 0.5", "0.5, and no whole number"),
    ("a.xyz", "x y z label\n1 2 3 wall", "is a word"),
    ("a.xyz", "x y z label class\n1 2 3 0 1", "'label', 'class' could each be"),
    ("a.xyz", "nan nan nan", "every point"),
    ("a.ply", ply(ROWS).replace(b"ushort", b"word"), "header has the line"),
    ("a.ply", ply(ROWS).replace(b"property uchar red\n", b""), "row 0 of 'vertex'"),
    ("a.bin", bytes(20), "20 bytes are no whole points"),
    ("a.npy", saved(np.save, np.ones((2, 5))), "5 columns, and fields names 4"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        module(tmp_path, name, content, fields=KITTI if name in ("a.bin", "a.npy") else None).setup()
