import gc
import os
import shutil
import subprocess
import sys

import lmdb
import numpy as np
import pytest

from feedline import DataError
from feedline.datamodules import LMDBDataModule
from feedline.testing.probe import quiet_trainer
from support.lmdbs import datum, image_file, random_images, write_datums, write_entries
from support.training import Recorder

IMAGES = random_images(20, (3, 32, 32))


def read_all(path, **options):
    return np.concatenate([batch["image"] for batch in LMDBDataModule(test=path, **options).test_dataloader()])


def test_paths_that_are_no_database(tmp_path):
    (tmp_path / "level").mkdir()
    for name in ("level/CURRENT", "level/MANIFEST-000002", "zero.mdb"):
        (tmp_path / name).touch()
    (tmp_path / "notes.txt").write_text("no database\n" * 2000)
    write_datums(tmp_path / "real_lmdb", IMAGES)
    before = sorted(tmp_path.rglob("*"))
    for name, message in {
        "absent": "no file or folder at .*absent",
        "": "holds no data.mdb. Give one of the LMDBs inside it: real_lmdb",
        "level": "is a LevelDB",
        "zero.mdb": "zero.mdb is empty",
        "notes.txt": "notes.txt is not an LMDB",
    }.items():
        with pytest.raises(DataError, match=message):
            read_all(tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == before


def test_every_truncation_is_an_error_and_not_a_signal(tmp_path):
    content = (write_datums(tmp_path / "db", IMAGES) / "data.mdb").read_bytes()
    for size in [100, 4096, *range(8192, len(content), 3000), len(content) - 1]:
        (tmp_path / f"{size}.mdb").write_bytes(content[:size])
        with pytest.raises(DataError, match=rf"{size}.mdb is (truncated|not an LMDB, or its header is cut)"):
            read_all(tmp_path / f"{size}.mdb")


def test_a_sound_database_that_lacks_its_last_free_pages_is_read(tmp_path):
    with lmdb.open(str(tmp_path / "db"), map_size=2**26, lock=False) as database:
        for round_number, image in enumerate(IMAGES[:6]):
            with database.begin(write=True) as writer:
                writer.put(b"%d" % round_number, datum(image))
                for number in range(40):
                    writer.put(b"x%d" % number, bytes(5000))
                for number in range(40):
                    writer.delete(b"x%d" % number)
        counted = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
    assert (tmp_path / "db/data.mdb").stat().st_size < counted
    assert np.array_equal(read_all(tmp_path / "db"), IMAGES[:6])


def test_reading_opens_the_file_read_only_and_adds_nothing(tmp_path):
    path = write_datums(tmp_path / "db", IMAGES)
    (tmp_path / "link").symlink_to(path)
    content = (path / "data.mdb").read_bytes()
    (path / "data.mdb").chmod(0o444)
    path.chmod(0o555)
    data = LMDBDataModule(train=path, val=tmp_path / "link", test=path / "data.mdb", mean="compute")
    data.setup()
    data.setup()
    assert all(data.batch(split, [3])["label"] == 3 for split in ("train", "val", "test"))
    assert os.listdir(path) == ["data.mdb"] and (path / "data.mdb").read_bytes() == content
    if sys.platform == "linux":  # permissions do not bind root, so ask how the file is open
        handles = [entry.path for entry in os.scandir("/proc/self/fd") if str(path) in os.path.realpath(entry)]
        assert handles and not any(os.lstat(handle).st_mode & 0o200 for handle in handles)


@pytest.mark.parametrize("change", ["cut", "written"])
def test_a_database_that_changes_midway_is_an_error(tmp_path, change):
    data = LMDBDataModule(train=write_datums(tmp_path / "db", IMAGES))
    list(data.train_dataloader())
    if change == "cut":
        os.truncate(tmp_path / "db/data.mdb", 0)
    else:
        script = f"import lmdb\nwith lmdb.open({str(tmp_path / 'db')!r}).begin(write=True) as w: w.delete(b'00000001')"
        subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(DataError, match="changed while"):
        list(data.train_dataloader())


def test_dropping_a_module_closes_its_database(tmp_path):
    gc.disable()
    try:
        read_all(write_datums(tmp_path / "db", IMAGES[:2]))
        assert len(read_all(write_datums(tmp_path / "db", IMAGES))) == 20
    finally:
        gc.enable()


def test_a_database_replaced_under_its_name_is_read_anew(tmp_path):
    old = LMDBDataModule(test=write_datums(tmp_path / "db", IMAGES))
    old.setup()
    shutil.rmtree(tmp_path / "db")
    assert np.array_equal(read_all(write_datums(tmp_path / "db", IMAGES[5:])), IMAGES[5:])
    assert np.array_equal(old.batch("test", range(20))["image"], IMAGES)


SMALL = random_images(20)
DAMAGED = {
    "cut": datum(SMALL[0], 0)[:-20],
    "wrong shape": b"\x08\x04" + datum(SMALL[0], 0)[2:],
    "empty": b"",
    "cut JPEG": datum(image_file(SMALL[0], "JPEG")[:-30], 0),
    "cut PNG": datum(image_file(SMALL[0])[:-60], 0),
    "no image": datum(b"<html>", 0),
}


@pytest.mark.parametrize("position", [0, 7])
@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_record_is_named_or_skipped(tmp_path, damage, position):
    entries = {b"%02d" % number: datum(image, number) for number, image in enumerate(SMALL)}
    path = write_entries(tmp_path / "db", entries | {b"%02d" % position: DAMAGED[damage]})
    with pytest.raises(DataError, match=rf"db: record {position} \(key '0{position}'\).*on_error='skip'"):
        quiet_trainer(max_epochs=1).fit(Recorder(), LMDBDataModule(train=path, num_workers=2))

    data = LMDBDataModule(train=path, on_error="skip", batch_size=19, mean="compute", val_fraction=0.5)
    with pytest.warns(UserWarning, match=rf"(?s)Skipping 1 of the 20 .*record {position} "):
        data.setup("fit")
    served = [int(label) for batch in [*data.train_dataloader(), *data.val_dataloader()] for label in batch["label"]]
    assert sorted(served) == [number for number in range(20) if number != position]
    assert list(data.skipped["train"]) == [position]
