"""Parquet whose folders stand for columns, as Hive, Spark and pyarrow write it."""

import io

import pytest
from PIL import Image

from feedline import ConfigError, DataError
from feedline.datamodules import ImageDataModule

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

NAMES = ["cat", "freight_train", "sea lion/seal"]


def write(root, by, labels=NAMES, **options):
    """Each picture's shade is its row."""
    rows = []
    for row in range(14):
        Image.new("RGB", (4, 4), (row,) * 3).save(file := io.BytesIO(), "png")
        split = "train" if row < 10 else "val"
        rows.append({"image": file.getvalue(), "label": labels[row % 3], "split": split, "site": row % 2})
    table = pa.Table.from_pylist(rows).select(["image", *by])
    pq.write_to_dataset(table, root, partition_cols=by, **options)
    return root


def module(train, **options):
    return ImageDataModule(train=train, dtype="uint8", batch_size=2, num_workers=0, **options)


def by_row(loader, key="label"):
    pairs = (zip(batch["image"][:, 0, 0, 0].tolist(), batch[key].tolist(), strict=True) for batch in loader)
    return {row: value for batch in pairs for row, value in batch}


@pytest.mark.parametrize("form", ["folder", "pattern", "folders", "named"])
def test_folders_give_the_labels(tmp_path, form):
    root = write(tmp_path / "set", ["label"], basename_template="part-{i}-00000-of-00001.parquet")
    source = {"pattern": f"{root}/*/*.parquet", "folders": sorted(root.iterdir())}.get(form, root)
    data = module(source, columns={"label": "label"} if form == "named" else None)
    assert by_row(data.train_dataloader()) == {row: row % 3 for row in range(14)}
    assert data.classes == NAMES


def test_folders_give_splits_numbers_and_fields(tmp_path):
    root = write(tmp_path / "set", ["split", "label", "site"], labels=[0, 2, 10])
    data = module(root, val=root, columns={"site": "site"})
    assert by_row(data.train_dataloader()) == {row: [0, 2, 10][row % 3] for row in range(10)}
    assert by_row(data.val_dataloader(), "site") == {row: row % 2 for row in range(10, 14)}


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(DataError, match="has no label"):
        module(write(tmp_path / "null", ["label"], labels=["a", "b", None])).setup()
    with pytest.raises(DataError, match="has no column besides its files"):
        module(write(tmp_path / "label=above" / "bare", []), columns={"label": "label"}).setup()


def test_a_run_from_before_the_rule_is_refused_by_its_name(tmp_path):
    root = write(tmp_path / "set", ["label"])
    next(iter((old := module(root, columns={"label": None})).train_dataloader()))
    state = old.state_dict()
    del state["stream"]["rules"]
    (data := module(root)).load_state_dict(state | {"position": 2})
    with pytest.raises(ConfigError, match="the rule for 'partitions'"):
        next(iter(data.train_dataloader()))
