"""What `feedline cache` lists."""

from pathlib import Path

from feedline.storage.cache.items import cache_items
from feedline.storage.cache.row_index import RowIndex


def test_an_index_of_rows_is_listed_as_an_index():
    RowIndex("jpeg-index-1", ["photographs"], None, Path("cache")).save({0: b"a"})
    assert [item.kind for item in cache_items(Path("cache"))] == ["index"]
