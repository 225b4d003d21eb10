"""Where a source could be read in two ways, it is read as meant or the guess is named."""

import warnings

import pytest
import torch

from feedline import DataError
from feedline.datamodules import ImageDataModule
from support.lmdbs import write_entries
from support.pictures import encoded, picture, table_bytes, tar_bytes, write_files

PNG = encoded(picture(0))
ABC = dict.fromkeys(["a.png", "b.png", "c.png"], PNG)


def pictures(*names):
    return dict.fromkeys(names, PNG)


def read(root, files, split="train", **options):
    sources = {role: root / options.pop(role) for role in ("train", "val") if role in options}
    write_files(root, files)
    data = ImageDataModule(**sources, resize=4, **options)
    batch = data.batch(split, range(len(data.dataset(split))))
    return {key: values.tolist() if isinstance(values, torch.Tensor) else values for key, values in batch.items()}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (pictures("0.png", "1.png") | {"t.csv": "id,img,label\n0,1.png,7\n1,0.png,8"}, {"name": ["1.png", "0.png"]}),
        (ABC | {"t.csv": "file,split,label\na,train,1\nb,val,2\nc,Training,3"}, {"label": [1, 3]}),
        (ABC | {"t.csv": "file,label\na,x|y\nb,y\nc,\"['y', 'x']\""}, {"label": [[1, 1], [0, 1], [1, 1]]}),
        (ABC | {"t.csv": "file,tags\na,wet hot\nb,wet\nc,wet"}, {"label": [[1, 1], [0, 1], [0, 1]]}),
        (ABC | {"t.csv": 'file\ttext\na\t"open\nb\t12"\nc\tx'}, {"text": ['"open', '12"', "x"]}),
        (ABC | {"t.csv": 'file\ttext\na\t"Stop" sign\n'}, {"text": ['"Stop" sign']}),
    ],
)
def test_tables_are_read_as_meant(tmp_path, files, expected):
    with warnings.catch_warnings(action="error"):
        assert read(tmp_path, files, train="t.csv").items() >= expected.items()


@pytest.mark.parametrize("table", ["id,label\ngone,cat\na,dog\n", "gone,cat\na,dog\nb,cat\n", "x,y\ngone,cat\na,cat\n"])
def test_the_row_of_a_missing_file_is_no_header(tmp_path, table):
    with pytest.raises(DataError, match="'gone' of .* is listed, but"):
        read(tmp_path, ABC | {"t.csv": table}, train="t.csv")


def test_a_missing_file_is_not_taken_from_another_split(tmp_path):
    with pytest.raises(DataError, match="'2' of .* is listed, but"):
        read(tmp_path, pictures("train/2.png", "test/1.png") | {"test.csv": "id,label\n1,a\n2,b"}, train="test.csv")


SHARD = tar_bytes({"a.png": PNG, "a.cls": "1", "a.json": '{"caption": "x"}'})


@pytest.mark.parametrize(
    ("files", "source", "message", "count"),
    [
        (ABC | {"t.csv": "a.png,A dog\nb.png,A cat\nc.png,Birds"}, "t.csv", "no two rows share a value", 3),
        (pictures("train/a.png", "test/b.png") | {"marks.csv": "a,x"}, "", "marks.csv is not read", 1),
        (pictures("images/a.png") | {"train.csv": "a,x"}, "", "train.csv is not read", 1),
    ],
)
def test_a_guess_is_named(tmp_path, files, source, message, count):
    with pytest.warns(UserWarning, match=message):
        assert len(read(tmp_path, files, train=source)["name"]) == count


def test_a_pattern_that_matches_several_splits_gives_the_arguments_own(tmp_path):
    files = {"train-0.tar": SHARD, "val-0.tar": tar_bytes({"b.png": PNG, "b.cls": "1"})}
    assert read(tmp_path, files, train="*.tar")["name"] == ["a"]
    assert ImageDataModule(train=f"{tmp_path}/*.tar", splits={"train": None}).field("train", "name").tolist() == [
        "a",
        "b",
    ]


def test_a_shard_that_names_no_split_beside_ones_that_do_is_not_dropped(tmp_path):
    with pytest.raises(DataError, match="more.tar names no split"):
        read(tmp_path, {"train-0.tar": SHARD, "training-1.tar": SHARD, "more.tar": SHARD}, train="")


def test_a_tables_numbers_name_the_class_folders(tmp_path):
    files = pictures("t/1/a.png", "t/2/a.png", "t/10/a.png") | ABC | {"v.csv": "file,label\na.png,1\nb.png,2\nc.png,10"}
    with pytest.warns(UserWarning, match="taken for names of the classes"):
        assert read(tmp_path, files, "val", train="t", val="v.csv")["label"] == [0, 2, 1]


@pytest.mark.parametrize(
    ("trained", "held", "expected"), [("1.5 2", "1 2", "[1.0, 2.0]"), ("x|y y", "y x", "[[0.0, 1.0], [1.0, 0.0]]")]
)
def test_all_splits_have_labels_of_one_type(tmp_path, trained, held, expected):
    tables = {
        name: "file,label\na,{}\nb,{}".format(*each.split()) for name, each in (("t.csv", trained), ("v.csv", held))
    }
    assert str(read(tmp_path, ABC | tables, "val", train="t.csv", val="v.csv")["label"]) == expected
    with pytest.raises(DataError, match="Store them alike"):
        read(tmp_path, {}, "val", train="v.csv", val="t.csv")


def test_class_folders_train_beside_a_table_whose_column_is_named(tmp_path):
    files = pictures("t/x/a.png", "t/y/a.png") | ABC | {"v.txt": "a.png\ty\t3\nb.png\tx\t4"}
    assert read(tmp_path, files, "val", train="t", val="v.txt", columns={"label": "1"})["label"] == [1, 0]


def test_a_table_names_the_masks(tmp_path):
    files = ABC | {"m.png": encoded(picture(0)[..., 0] * 0 + 3), "t.csv": "image,seg\na.png,m.png"}
    assert read(tmp_path, files, train="t.csv", columns={"mask": "seg"})["mask"] == [[[3] * 4] * 4]


def test_several_tars_of_class_folders(tmp_path):
    files = {"0.tar": tar_bytes(pictures("x/a.png", "z/b.png")), "1.tar": tar_bytes(pictures("y/c.png", "z/d.png"))}
    assert read(tmp_path, files, train="{0..1}.tar")["label"] == [0, 2, 1, 2]


def test_a_misspelt_key_of_json_is_refused(tmp_path):
    with pytest.raises(DataError, match="names 'json.captoin'"):
        read(tmp_path, {"a.tar": SHARD}, train="a.tar", columns={"text": "json.captoin"})


def test_tables_that_number_their_classes_differently_are_refused(tmp_path):
    def table(*names):
        return table_bytes({"image": [PNG], "label": [0]}, features={"label": {"_type": "ClassLabel", "names": names}})

    with pytest.raises(DataError, match="b.parquet names other classes"):
        read(tmp_path, {"a.parquet": table("x", "y"), "b.parquet": table("y", "x")}, train="*.parquet")


def test_read_record_may_keep_a_few_and_its_pack_follows_it(tmp_path):
    write_entries(tmp_path / "db", {b"%04d" % number: b"x" for number in range(1000)})
    for shown in (1, 2):

        def reader(key, _, shown=shown):
            return {"image": encoded(picture(shown))} if 1 <= int(key) <= 10 else None

        packed, direct = (read(tmp_path, {}, train="db", read_record=reader, pack=pack) for pack in (True, False))
        assert packed == direct and len(direct["name"]) == 10
