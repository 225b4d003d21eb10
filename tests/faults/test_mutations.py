"""Every reader, given damaged files under a memory cap, serves data or raises DataError within seconds."""

import gzip
import io
import itertools
import os
import pickle
import re
import resource
import struct
import sys
import traceback
import warnings
import zipfile
import zlib
from functools import partial

import blosc
import numpy as np
import psutil
import pytest
import torch

from feedline import DataError, StorageError
from feedline.testing import plain
from support import children, specimens
from support.episodes import episode_items
from support.lmdbs import datum, image_file, random_images
from support.specimens import SPECIMENS

COUNT = int(os.environ.get("FEEDLINE_MUTATIONS", 24))
# A cut at the end of a row leaves these a sound, shorter file.
UNCOUNTED = (
    "raw features",
    "name list",
    "label table",
    "CSV",
    "JSONL",
    "protocol",
    "obj",
    "xyz",
    "configuration list",
    "NeMo",
    "Common Voice",
    "YOLO labels",
    "YOLO data file",
    "table of objects",
    "text rows",
)
# A cut within the last number, or in what follows the data, cannot be seen.
OPEN_ENDED = ("off", "concave off", "ASCII ply", "pcd", "sectioned scenes", "Kaldi segments")
READERS = re.compile(r"feedline\.(codecs|layouts|datamodules\.\w+\.(?!datamodule|dataset|kernel|geometry))")
CALLBACKS = (
    "_Bytes.seek",
    "_Guarded.seek",
    "_Guarded.readinto",
    "GridFile._open",
    "_FrameRun.__len__",  # cachetools takes a ValueError to mean that the value is too large
    "decode_xml.<locals>.start",
    "decode_xml.<locals>.add_text",
    "parsing",
    "VideoDecoder.close",
)  # called from C or by a finaliser, or resumed as generators


def mutated(content, number):
    """A cut, flipped bytes, or an absurd size, mostly where the file is not just zeros."""

    random, damaged = np.random.default_rng(number), bytearray(content)
    live = np.flatnonzero(np.frombuffer(content, np.uint8))
    place = int(random.choice(live[: random.choice([64, 400, len(live)])]))
    if number % 4 == 0:
        return content[: random.integers(len(content))]
    if number % 4 == 1:
        for spot in (place, *random.choice(live, random.integers(3))):
            damaged[spot] ^= random.choice([1 << random.integers(8), random.integers(1, 256)])
    elif number % 4 == 2 or not (digits := list(re.finditer(rb"\d+", content))[:20]):
        size = [b"\xff" * 4, b"\xff\xff\xff\x7f", b"\x7f\xff\xff\xff", b"\xff" * 7 + b"\x7f", b"\0" * 4][
            random.integers(5)
        ]
        damaged[place : place + len(size)] = size
    else:
        damaged[slice(*digits[random.integers(len(digits))].span())] = b"%d" % random.choice([-1, 0, 10**9, 10**18])
    return bytes(damaged)


def cap_memory():

    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)


def read_all(kind, arguments):

    try:
        return "data", plain(list(kind(**arguments, num_workers=0).train_dataloader()))
    except DataError as error:
        if isinstance(error.__cause__, MemoryError):
            return "out of memory", str(error)
        return "failed to read" if isinstance(error, StorageError) else "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)[:300]


def try_mutations(name):

    warnings.simplefilter("ignore")
    file, kind, arguments = SPECIMENS[name]()
    content, sound = file.read_bytes(), read_all(kind, arguments)
    assert sound[0] == "data", sound
    cap_memory()
    for number in range(COUNT):
        # A new file with a new time, as an open LMDB and a pack would otherwise pass for this one.
        file.with_name("next").write_bytes(mutated(content, number))
        file.with_name("next").replace(file)
        os.utime(file, (number, number))
        outcome, detail = read_all(kind, arguments)
        if outcome == "data" and number % 4 == 0 and detail != sound[1] and name not in UNCOUNTED + OPEN_ENDED:
            outcome = "misread a cut file"
        yield number, outcome, None if outcome in ("data", "misread a cut file") else detail


@pytest.mark.parametrize("name", SPECIMENS)
@pytest.mark.sampled(7)
def test_damaged_files(name):
    outcomes = children.results(try_mutations, name)
    assert [each for each in outcomes if each[1] not in ("data", "refused", "out of memory")] == []
    assert len(outcomes) == COUNT and any(outcome == "refused" for _, outcome, _ in outcomes)


@pytest.mark.parametrize(
    ("name", "sound", "damaged", "message"),
    [
        ("npy features", b"(20, 3), }        ", b"(1000000000, 3), }", "a.npy: it is cut short"),
        ("grids", b", 4, 4, 4), }            ", b"000000000000, 4, 4, 4), }", "grids.npy: it is cut short"),
        ("Arrow", b"bytes", b"b\xff\xffes", "part-0.arrow: a damaged table"),
    ],
)
def test_a_damaged_header_is_refused_in_setup(name, sound, damaged, message):
    file, kind, arguments = SPECIMENS[name]()
    file.write_bytes(file.read_bytes().replace(sound, damaged))
    with pytest.raises(DataError, match=message):
        kind(**arguments | {"pack": False}).setup()


def plant_bugs(name):
    """Makes each function of ours that reads this specimen fail in turn, as a bug in it would."""
    warnings.simplefilter("ignore")
    _, kind, arguments = SPECIMENS[name]()
    called, reached, runs = {}, set(), itertools.count()

    def read(watch):
        sys.settrace(watch)
        try:
            return read_all(kind, arguments | {"cache_dir": f"cache{next(runs)}", "on_error": "skip"})
        finally:
            sys.settrace(None)

    def note(frame, *_):
        module = frame.f_globals.get("__name__", "")
        if READERS.match(module) and not frame.f_code.co_name.startswith("<") and not called_by_a_parser(frame):
            called[frame.f_code] = f"{module}.{frame.f_code.co_qualname}"

    def fail_in(code, error, frame, *_):
        if frame.f_code is code and not called_by_a_parser(frame):
            reached.add(code)
            raise error("planted")

    read_all(kind, arguments)  # so that imports and compiling are done
    assert read(note)[0] == "data"
    for (code, function), error in zip(called.items(), itertools.cycle([ValueError, TypeError, RuntimeError])):
        outcome = read(partial(fail_in, code, error))
        if code in reached:  # some run only while reads are slow
            yield function, *outcome


def called_by_a_parser(frame):
    """A pickle or msgpack value chooses the arguments of our hooks, so what those raise is damage."""
    stack = (each.f_code.co_qualname for each, _ in traceback.walk_stack(frame.f_back))
    return not {"load_allowed", "decode_msgpack"}.isdisjoint(stack) or frame.f_code.co_qualname in CALLBACKS


@pytest.mark.parametrize("name", SPECIMENS)
@pytest.mark.sampled(37)
def test_a_bug_in_a_reader_is_not_taken_for_damage(name):
    outcomes = children.results(plant_bugs, name)
    assert len(outcomes) > 5
    assert [each for each in outcomes if each[1] != "crashed" or "planted" not in each[2]] == []


def try_bomb(name):

    def npy_header(shape, dtype):
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        return specimens.saved(np.lib.format.write_array_header_1_0, header)

    if name == "png":
        picture = bytearray(image_file(random_images(1)[0]))
        picture[16:24] = struct.pack(">II", 60_000, 60_000)
        picture[29:33] = struct.pack(">I", zlib.crc32(picture[12:29]))
        case = specimens.database(lambda image, n: datum(bytes(picture), n), 1)
    elif name == "gzip":
        zeros = gzip.compress(bytes(2**24)) * 200
        case = specimens.grids(
            "grids.npy.gz", lambda _: gzip.compress(npy_header((1, 1490, 1490, 1490), "|u1")) + zeros
        )
    elif name == "npz":
        with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as npz:
            npz.writestr("points.npy", npy_header((2**30, 3), "<f4") + bytes(2**24))
        case = specimens.shape("a.npz", archive.getvalue())
    elif name == "flac":
        case = specimens.audio("flac")
        content = bytearray(case[0].read_bytes())
        content[22:26] = b"\xff" * 4  # the count of samples
        case[0].write_bytes(content)
    elif name == "blosc":
        case = specimens.episode("dat")
        content = blosc.compress(bytes(2**20))
        case[0].write_bytes(content[:4] + struct.pack("<I", 2**31 - 100) + content[8:])
    else:
        case, items = specimens.episode("pkl"), episode_items(1)
        stretched = torch.zeros(1).expand(3, 2, 3, 10**5, 10**5)
        repeated = [[0] * 10_000, [torch.zeros(3, 2, 3, 128, 128)]]
        case[0].write_bytes(pickle.dumps([*(repeated if name == "repeats" else [[0], [stretched]]), *items[2:]]))
    cap_memory()
    yield read_all(*case[1:])


@pytest.mark.parametrize("name", ["png", "gzip", "npz", "flac", "blosc", "repeats", "strides"])
def test_bombs_are_refused_before_they_take_the_memory(name):
    [(outcome, detail)] = children.results(try_bomb, name)
    assert outcome == "refused", detail
