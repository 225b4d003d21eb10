import gc
import shutil

import pytest

from feedline.cli import main
from feedline.datamodules import ImageDataModule
from feedline.testing import plain
from support.pictures import write_files, write_kind
from support.sources import KINDS, write_source


@pytest.fixture
def cache(tmp_path, capsys):
    def run(*arguments):
        gc.collect()
        capsys.readouterr()
        assert main(["cache", *arguments, f"--cache_dir={tmp_path / 'cache'}"]) == 0
        return capsys.readouterr().out.splitlines()

    return run


def test_it_lists_and_removes_what_is_ours_and_not_in_use(tmp_path, cache):
    source, options = write_kind("a compressed shard", tmp_path), {"resize": 4, "cache_dir": tmp_path / "cache"}
    write_files(tmp_path / "cache", {"my-notes.txt": "mine", "remote-work/a": "mine"})
    expected = plain((data := ImageDataModule(train=source, pack=True, **options)).batch("train", [3]))
    assert [line.split()[2] for line in cache()[:-1]] == ["unpacked", "pack"] and repr(str(source)) in cache(
        "list", "pack"
    )[1]

    assert sum("in use" in line for line in cache("remove", "--all")) == 2
    assert plain(data.batch("train", [3])) == expected
    del data
    assert cache("remove", "images-2")[-1].startswith("Removed 1 item(s)") and len(cache()) == 2
    assert main(["cache", "remove"]) == 1 and cache("remove", "--all") and cache()[-1].startswith("0 item(s)")
    assert (tmp_path / "cache/my-notes.txt").exists() and (tmp_path / "cache/remote-work/a").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_that_loses_a_file_keeps_one_pack_once_the_old_is_let_go(kind, tmp_path, cache):
    def packs():
        return sum(line.split()[2] == "pack" for line in cache()[:-1])

    indexes = int(kind == "speech")  # which keeps its lengths too
    module, files = write_source(kind, root := tmp_path / "set", count=3)
    old = [module(train=root, cache_dir=tmp_path / "cache")]
    old[0].setup()
    files[0].unlink()
    module(train=root, cache_dir=tmp_path / "cache").setup()
    assert packs() == 2 and len(cache()) == 3 + indexes
    old.clear()
    assert packs() == 1 and len(cache()) == 2 + indexes
    module(train=shutil.copytree(root, tmp_path / "other"), cache_dir=tmp_path / "cache").setup()
    assert packs() == 2 and len(cache()) == 3 + 2 * indexes


def test_two_splits_of_one_table_keep_a_pack_each(tmp_path, cache):
    write_kind("CSV", tmp_path)
    rows = (f"images/{n:02}.png,{n % 2},{'train' if n else 'val'}\n" for n in range(15))
    write_files(tmp_path, {"metadata.csv": "file,label,split\n" + "".join(rows)})
    ImageDataModule(train=tmp_path, val=tmp_path, resize=4, pack=True, cache_dir=tmp_path / "cache").setup()
    assert len(cache()) == 3
