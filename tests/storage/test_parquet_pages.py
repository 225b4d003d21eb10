"""Large row groups that are read a few pages at a time."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline.errors import DataError
from feedline.storage.containers import parquet_pieces
from feedline.storage.containers.tables import Tables
from feedline.storage.failures import reading

PAGED = {"use_dictionary": False, "write_page_index": True, "data_page_size": 500, "write_batch_size": 11}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(parquet_pieces, "PIECE_BYTES", 1500)


def files(count=300):
    draws = np.random.default_rng(0)
    return [draws.bytes(size) + bytes(size) for size in draws.integers(0, 100, count)]


def opened(path):
    tables = Tables([path])
    tables.expect_files_in(["image"])
    return tables, tables.read_in_blocks().finest.numbers


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "brotli"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("kind", ["required", "optional", "struct"])
def test_pages_give_what_was_written(tmp_path, monkeypatch, compression, version, kind):
    expected = files()
    if kind != "required":
        expected[3] = expected[200] = None
        expected[50:70] = [None] * 20
    cells = list(expected)
    if kind == "struct":
        cells = [content if content is None else {"bytes": content, "path": "a"} for content in expected]
        cells[9] = expected[9] = {"bytes": None, "path": "b"}
    schema = pa.schema({"label": pa.int64()}).append(pa.field("image", pa.array(cells).type, kind != "required"))
    table, path = pa.table([list(range(300)), cells], schema=schema), tmp_path / "a.parquet"
    pq.write_table(
        table, path, 200, compression=compression, data_page_version=version, write_page_checksum=True, **PAGED
    )
    tables, pieces = opened(path)
    assert len(set(pieces)) > 5
    assert [tables.cell("image", row) for row in range(300)] == expected
    monkeypatch.delattr(Tables, "_row_group")
    again, rows = pickle.loads(pickle.dumps(tables)), [row for row in range(200) if isinstance(expected[row], bytes)]
    assert [again.cell("image", row) for row in rows] == [expected[row] for row in rows]


@pytest.mark.parametrize(
    "other", [{"use_dictionary": True}, {"write_page_index": False}, {"compression": "lz4"}], ids=str
)
def test_other_row_groups_are_read_whole(tmp_path, other):
    pq.write_table(pa.table({"image": files()}), tmp_path / "a.parquet", 200, **PAGED | other)
    tables, pieces = opened(tmp_path / "a.parquet")
    assert pieces.tolist() == [0] * 200 + [1] * 100
    assert [tables.cell("image", row) for row in range(300)] == files()


@pytest.mark.parametrize("has_checksums", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_damage_is_named(tmp_path, has_checksums):
    path, expected, refused = tmp_path / "a.parquet", files(100), 0
    pq.write_table(pa.table({"image": expected}), path, compression="none", write_page_checksum=has_checksums, **PAGED)
    sound = path.read_bytes()
    for place in [*range(4, 60), *range(len(sound) - 900, len(sound), 9 if has_checksums else 1)]:
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 21]) + sound[place + 1 :])
        try:
            with reading(path):
                tables, _ = opened(path)
                found = [tables.cell(tables.schema.names[0], row) for row in range(len(tables))]
        except DataError:
            refused += 1
        else:
            assert found == expected or not has_checksums
    assert refused > 10
