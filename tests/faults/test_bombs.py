"""Small files that stand for gigabytes are refused under a memory cap, and nothing waits for ever."""

import bz2
import gzip
import json
import os
import resource
import tarfile
import threading
import time
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numcodecs
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import DataError, StorageError
from feedline.codecs.text import decode_yaml
from feedline.datamodules import ImageDataModule, SequenceDataModule, TrajectoryDataModule
from feedline.storage.cache.indexes import kept_index
from feedline.storage.containers.tables import Tables
from support import children
from support.pictures import encoded, picture, tar_bytes, write_files

PNG = encoded(picture(0, (4, 4)))
MEGABYTE = bytes(2**20)
BOMBS = {}


def bomb(write):
    BOMBS[write.__name__] = write
    return write


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), pa.array([value]))


def parquet(columns, **options):
    pq.write_table(pa.table(columns), "a.parquet", **{"store_schema": False, "compression": "zstd"} | options)
    return ImageDataModule, "a.parquet"


def arrow(columns, new=pa.ipc.new_stream, batches=1, **options):
    batch = pa.record_batch(columns)
    with new("a.arrow", batch.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for _ in range(batches):
            writer.write_batch(batch)
    return ImageDataModule, "a.arrow"


def beside_a_shard(name, text):
    return ImageDataModule, write_files(Path("set"), {"train-0.tar": tar_bytes({"0.png": PNG}), name: text.encode()})


def replay_buffer(ends, width=2, compressor=None, chunk=None):
    def header(shape, dtype, chunks, compressor):
        fixed = {"zarr_format": 2, "fill_value": 0, "order": "C", "filters": None}
        return json.dumps(fixed | {"shape": shape, "dtype": dtype, "chunks": chunks, "compressor": compressor}).encode()

    files = {
        "meta/episode_ends/.zarray": header([len(ends)], "<i8", [len(ends)], None),
        "meta/episode_ends/0": np.array(ends, "<i8").tobytes(),
        "data/action/.zarray": header([ends[-1], width], "<f4", [100, width], compressor and {"id": compressor}),
    }
    return TrajectoryDataModule, write_files(Path("set.zarr"), files | ({"data/action/0.0": chunk} if chunk else {}))


@bomb
def parquet_dictionary_of_files():
    return parquet({"image": repeated(PNG + MEGABYTE, 4000)})


@bomb
def parquet_dictionary_of_labels():
    return parquet({"image": repeated(PNG, 4000), "label": repeated("a" * 2**20, 4000)})


@bomb
def parquet_dictionary_in_one_list():
    return parquet({"image": [PNG], "label": pa.ListArray.from_arrays([0, 4000], repeated("a" * 2**20, 4000))})


@bomb
def parquet_dictionary_of_paths_that_are_short_enough_to_share():
    parts = [repeated(PNG, 10_000), repeated("a" * 400_000, 10_000)]
    return parquet({"image": pa.StructArray.from_arrays(parts, ["bytes", "path"])})


@bomb
def parquet_long_row_among_empty_ones():
    lists = pa.ListArray.from_arrays([0] + [40_000_000] * 1000, np.zeros(40_000_000, np.uint8))
    return parquet({"image": repeated(PNG, 1000), "label": lists})


@bomb
def parquet_row_count():
    return parquet({"image": pa.chunked_array([repeated(PNG, 2**20)] * 16)})


@bomb
def parquet_page_that_the_footer_hides():
    found = parquet(
        {"image": [PNG + MEGABYTE * 2]}, data_page_version="1.0", use_dictionary=False, write_statistics=False
    )
    content = Path("a.parquet").read_bytes()
    assert content[4:7] == b"\x15\x00\x15" and content[11] == 0x15  # the unpacked size lies between, in four bytes
    Path("a.parquet").write_bytes(content[:7] + b"\xfe\xff\xff\xff\x0f" + content[11:])
    return found


@bomb
def compressed_arrow_stream():
    return arrow({"image": [PNG + MEGABYTE * 16]}, batches=80, compression="zstd")


@bomb
def compressed_arrow_file():
    return arrow({"image": [PNG + MEGABYTE * 16]}, pa.ipc.new_file, batches=80, compression="zstd")


@bomb
def arrow_dictionary():
    return arrow({"image": [PNG] * 4000, "label": repeated("a" * 2**20, 4000)})


@bomb
def arrow_list_of_nothing():
    nothing = pa.Array.from_buffers(pa.null(), 10**9, [None])
    return arrow({"image": [PNG], "label": pa.ListArray.from_arrays([0, 10**9], nothing)})


@bomb
def sparse_zarr():
    return replay_buffer([4_000_000 * (number + 1) for number in range(1000)], width=64)


@bomb
def zarr_chunk_in_gzip():
    return replay_buffer([100], compressor="gzip", chunk=gzip.compress(MEGABYTE * 8) * 250)


@bomb
def zarr_chunk_in_zstd():
    return replay_buffer([100], compressor="zstd", chunk=numcodecs.Zstd().encode(MEGABYTE * 8) * 250)


@bomb
def zarr_chunk_in_blosc():
    chunk = numcodecs.Blosc().encode(MEGABYTE)
    return replay_buffer([100], compressor="blosc", chunk=chunk[:4] + (2**31 - 99).to_bytes(4, "little") + chunk[8:])


@bomb
def yaml_aliases():
    levels = [f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}]" for n in range(30)]
    return beside_a_shard("README.md", "\n".join(["---", "k0: &k0 a", *levels, "configs: [{data_files: *k30}]", "---"]))


@bomb
def braces_in_metadata():
    return beside_a_shard("info.json", json.dumps({"splits": {"train": {"filenames": "{0..99999}-{0..99999}.tar"}}}))


@bomb
def braces_in_many_splits():
    return beside_a_shard("info.json", json.dumps({"splits": {n: {"filenames": "{0..99999}"} for n in range(1000)}}))


@bomb
def gzip_manifest():
    Path("a.jsonl.gz").write_bytes(gzip.compress(b'{"audio_filepath": "a.wav", "text": "a"}\n' * 200_000) * 300)
    return SequenceDataModule, "a.jsonl.gz"


@bomb
def table_of_empty_cells():
    Path("a.png").write_bytes(PNG)
    Path("a.jsonl").write_text("".join(f'{{"file_name": "a.png", "c{n % 9000}": 1}}\n' for n in range(30_000)))
    return ImageDataModule, "a.jsonl"


@bomb
def tar_header():
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**32
    Path("a.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT) + bytes(10240))
    return ImageDataModule, "a.tar"


@bomb
def deep_names():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for number in range(4):
            archive.writestr(f"{number}/{'a/' * 30_000}a.png", PNG)
    return ImageDataModule, "a.zip"


@bomb
def zip_member():
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/a.png", PNG + MEGABYTE)
        archive.filelist[0].file_size = 2**31 - 1
    return ImageDataModule, "a.zip"


def refusal(name):
    warnings.simplefilter("ignore")
    module, source = BOMBS[name]()
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
    try:
        module(train=source, num_workers=0, cache_dir="cache").batch("train", [0])
    except DataError as error:
        yield str(error)


@pytest.mark.parametrize("name", BOMBS)
@pytest.mark.sampled(5)
def test_a_bomb_meets_a_limit_before_it_takes_the_memory(name):
    [message] = children.results(refusal, name)
    assert "limit" in message or "unpacks to more" in message


def test_ordinary_aliases_and_compression_are_read():
    assert decode_yaml("a: &a {b: [1]}\nc: {<<: *a}") == {"a": {"b": [1]}, "c": {"b": [1]}}
    for new in (pa.ipc.new_stream, pa.ipc.new_file):
        _, source = arrow({"image": [PNG] * 3, "label": repeated("cat", 3)}, new, batches=2, compression="lz4")
        assert ImageDataModule(train=source).batch("train", range(6))["label"].tolist() == [0] * 6
    _, source = parquet({"image": [PNG] * 2, "label": [["cat", "dog"], ["dog"]]})
    assert ImageDataModule(train=source).batch("train", [0, 1])["label"].tolist() == [[1, 1], [0, 1]]
    Path("a.tar.bz2").write_bytes(bz2.compress(tar_bytes({"cat/a.png": PNG, "dog/b.png": PNG}), 1))
    assert ImageDataModule(train="a.tar.bz2").classes == ["cat", "dog"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "parquet with pages of version 2", "arrow"])
def test_masks_as_lists_are_read(kind):
    masks = np.zeros((600, 2**16), np.uint8)
    masks[np.arange(600), np.arange(600)] = 7
    columns = {"mask": pa.FixedSizeListArray.from_arrays(masks.ravel(), 2**16)}
    if kind == "arrow":
        _, source = arrow(columns, compression="zstd")
    else:
        _, source = parquet(columns, data_page_version="2.0" if "2" in kind else "1.0")
    assert Tables([Path(source)]).cell("mask", 599) == masks[599].tolist()


@pytest.mark.slow
def test_a_prompt_or_a_silence_that_rows_repeat_is_held_once():
    prompt, silence = "Say what you hear. " * 80, bytes(32_000)
    prompts = Tables([Path(parquet({"prompt": repeated(prompt, 200_000)})[1])])
    column = prompts.column("prompt")
    assert column == [prompt] * 200_000 and len(set(map(id, column))) == 1
    assert prompts.cell("prompt", 0) == prompts.cell("prompt", 199_999) == prompt
    clips = pa.DictionaryArray.from_arrays(np.arange(10_000, dtype=np.int32) % 2, [silence, silence + b"1"])
    files = Tables([Path(parquet({"audio": clips})[1])])
    assert [files.cell("audio", row) for row in (0, 9998, 9999)] == [silence, silence, silence + b"1"]


@pytest.mark.parametrize("name", ["set/a/b.png", "set/metadata.csv", "a.tar", "a.zip", "a.parquet", "a.arrow", "a.mdb"])
@pytest.mark.parametrize("kind", ["named pipe", "device"])
def test_a_pipe_or_a_device_is_named(name, kind):
    write_files(Path("set"), {"a/a.png": PNG})
    if kind == "device":
        os.symlink("/dev/null", name)
    else:
        os.mkfifo(name)
    with pytest.raises(DataError, match=f"{name}: it is a {kind}"):
        list(ImageDataModule(train=name.partition("/")[0], num_workers=0).train_dataloader())


def test_a_stalled_index_holds_up_no_other_and_leaves_no_lock():
    def stalled():
        has_begun.set()
        return {"was_released": np.array(may_end.wait(30))}, False

    has_begun, may_end = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(kept_index, "shards", ["first"], stalled, bool, "cache")
        has_begun.wait(30)
        kept_index("shards", ["second"], lambda: ({}, False), bool, "cache")
        may_end.set()
    assert first.result()["was_released"] and not os.listdir("cache")


@pytest.mark.parametrize("name", ["a.tar", "a.parquet"])
@pytest.mark.parametrize("is_renamed", [True, False])
def test_a_replaced_shard_never_gives_new_pixels_with_old_labels(name, is_renamed):
    def write(path, label):
        image = encoded(np.full((2, 2, 3), label, np.uint8), "BMP")
        if name == "a.tar":
            Path(path).write_bytes(tar_bytes({"0.bmp": image, "0.cls": b"%d" % label}))
        else:
            pq.write_table(pa.table({"image": [image], "label": [label]}), path, compression="none")
        os.utime(path, (0, 0))

    def label_and_pixel(data):
        batch = data.batch("train", [0])
        return batch["label"].item(), batch["image"].max().item()

    write(name, 1)
    (data := ImageDataModule(train=name)).setup()
    os.chmod(name, 0o600)
    assert label_and_pixel(data) == (1, 1)
    time.sleep(0.02)  # the clock of files moves in steps
    write("next" if is_renamed else name, 2)
    if is_renamed:
        os.replace("next", name)
    with pytest.raises(StorageError, match="changed while it was being read"):
        label_and_pixel(data)
    assert label_and_pixel(ImageDataModule(train=name)) == (2, 2)
