"""The rules where containers meet: tables beside folders, sidecars in a tar, loose files beside shards."""

import os
import warnings

import numpy as np
import pytest
import torch

from feedline import ConfigError, DataError
from feedline.datamodules import SequenceDataModule
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support import corpora
from support.pictures import table_bytes, tar_bytes, write_files
from support.records import PETS, Sample, cases

WITH_CLASS_FOLDERS = ["images", "clouds", "voxels", "own"]
TREE = {1: "train/cat", 2: "train/dog", 3: "test/cat", 4: "test/dog"}


def files_of(case, folders):
    return {f"{folder}/{number}{case.kind.suffix}": case.kind.content(number) for number, folder in folders.items()}


def table_of(case, root, header, rows):
    """A CSV whose rows start with a sample's number."""
    files = files_of(case, {row[0]: "files" for row in rows})
    lines = [",".join([f"files/{number}{case.kind.suffix}", *map(str, rest)]) for number, *rest in rows]
    return write_files(root, files | {"set.csv": corpora.lines([f"file_name,{header}", *lines])}) / "set.csv"


class Labels(Probe):
    def test_step(self, batch, batch_idx):
        self.labels = batch["label"].tolist()


# splits


@cases("folder")
def test_a_tar_with_sidecars_keeps_its_splits_and_classes(case, tmp_path):
    members = {}
    for name, content in files_of(case, TREE).items():
        members |= {f"set/{name}": content, f"set/{os.path.splitext(name)[0]}.txt": "words"}
    tar = write_files(tmp_path, {"set.tar": tar_bytes(members)}) / "set.tar"
    data = case.module(train=tar, test=tar)
    assert (case.served(data, "train"), case.served(data, "test")) == ([1, 2], [3, 4])
    if case.kind.has_class_folders:
        assert case.served(data, "test", "label") == {3: 0, 4: 1}
    as_shard = case.module({case.kind.key: case.kind.suffix[1:]}, train=tar)
    assert case.served(as_shard, "train") == [1, 2]


@cases("folder")
@pytest.mark.parametrize("table", ["metadata.csv", "train.csv"])
def test_a_table_in_the_root_describes_the_split_folders(case, tmp_path, table):
    files = files_of(case, {1: "train", 2: "train", 3: "test"})
    rows = [f"train/{number}{case.kind.suffix},{label}" for number, label in ((1, "dog"), (2, "cat"))]
    root = write_files(tmp_path / "root", files | {table: corpora.lines(["file_name,label", *rows])})
    data = case.module(train=root, predict=root)
    assert case.served(data, "train", "label") == {1: 1, 2: 0} and case.served(data, "predict") == [3]
    write_files(root, files_of(case, {5: "train"}))
    with pytest.raises(DataError, match=f"5{case.kind.suffix} has no row in {table}"):
        case.module(train=root).setup()


@cases("folder")
def test_a_table_that_names_no_file_leaves_a_split_folder_alone(case, tmp_path):
    files = files_of(case, {1: "train", 2: "train", 3: "test"}) | {"labels.csv": "number,class\n70,cat\n80,dog\n"}
    assert case.served(case.module(train=write_files(tmp_path / "root", files)), "train") == [1, 2]


@cases("folder")
def test_a_folders_own_table_gives_its_splits_and_labels(case, tmp_path):
    rows = [(1, "dog", "train"), (2, "cat", "train"), (3, "cat", "test")]
    table_of(case, tmp_path / "root", "label,split", rows).rename(tmp_path / "root/metadata.csv")
    assert case.served(case.module(train=tmp_path / "root"), "train", "label") == {1: 1, 2: 0}


@cases("folder")
def test_a_list_of_files_is_read_whole_with_its_classes(case, tmp_path):
    root = write_files(tmp_path / "root", files_of(case, TREE))
    data = case.module(train=[root / name for name in files_of(case, TREE)])
    assert case.served(data, "train") == [1, 2, 3, 4]
    if case.kind.has_class_folders:
        assert case.served(data, "train", "label") == {1: 0, 2: 1, 3: 0, 4: 1}


@cases("CSV")
def test_rows_of_no_usual_split_are_never_lost_unsaid(case, tmp_path):
    def trained(*splits, **options):
        table = table_of(case, tmp_path / "-".join(splits), "split", list(enumerate(splits, 1)))
        return case.served(case.module(train=table, **options), "train")

    assert trained("train", "Train.", "\uff54rain", "val") == [1, 2, 3]
    with pytest.raises(DataError, match="names no split"):
        trained("train", "val", "")
    with pytest.warns(UserWarning, match="whose split is 'holdout'"):
        assert trained("train", "holdout") == [1]
    with pytest.raises(DataError, match="no 'train' split. It has 'trainval', 'test'"):
        trained("trainval", "test")
    with pytest.raises(ConfigError, match="one name"):
        trained("train", "restval", splits={"train": ["train", "restval"]})


@cases("CSV", "JSON Lines", "shards", "Parquet", "folder")
@pytest.mark.filterwarnings("ignore:.*left out of training")
def test_a_column_of_official_folds_names_the_splits(case):
    source = case.write([Sample(number, lang=str(number % 3)) for number in range(1, 7)])
    data = case.module({"split": "lang"}, train=source, val=source, splits={"train": None, "val": 1})
    assert case.served(data, "val") == [1, 4] and case.served(data, "train", "split") == {2: 2, 3: 0, 5: 2, 6: 0}


@cases("CSV", kinds=["images", "speech"])
def test_a_kept_table_serves_any_split(case, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.layouts.readers.manifests.LEAST_KEPT_BYTES", 0)
    table = table_of(case, tmp_path / "root", "partition", [(1, 0), (2, 0), (3, 1)])
    data = case.module(train=table)
    assert case.served(data, "train") == [1, 2, 3] and "label" not in data.batch("train", [0])
    assert case.served(case.module(train=table, splits={"train": "0"}), "train") == [1, 2]


# Overlap


@cases("CSV")
@pytest.mark.filterwarnings("ignore:.*left out of training")
def test_indices_that_overlap_would_shift_are_refused(case):
    table = case.write(PETS)
    val = table.parent / f"files/001{case.kind.suffix}"
    with pytest.raises(ConfigError, match="remove subset"):
        case.module(train=table, val=val, subset=[1]).setup()


@cases("CSV")
def test_training_needs_no_test_set_but_one_that_is_there_must_be_read(case, tmp_path):
    table = case.write(PETS)
    assert case.served(case.module(train=table, test=tmp_path / "absent"), "train") == [1, 2, 3]
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    with pytest.warns(UserWarning, match="taken to share no sample"):
        assert case.served(case.module(train=table, test=tmp_path / "unmounted"), "train") == [1, 2, 3]
    (test := table.with_name("held.csv")).write_text(f"file_name,class,target\nfiles/001{case.kind.suffix},a,b\n")
    with pytest.raises(DataError, match="could each be the label"):
        case.module(train=table, test=test).setup("fit")


@cases("Parquet", kinds=["images"])
def test_a_picture_that_is_stored_once_for_each_caption_stays_on_one_side(case, tmp_path):
    cells = [{"bytes": case.kind.content(row % 10), "path": None} for row in range(30)]
    write_files(tmp_path, {"set.parquet": table_bytes({"image": cells, "text": list(map(str, range(30)))})})
    data = case.module(train=tmp_path / "set.parquet", val_fraction=0.3)
    train, val = case.served(data, "train"), case.served(data, "val")
    assert (len(train), len(val)) == (21, 9) and not set(train) & set(val)


@cases("Parquet", kinds=["images", "speech", "clouds"])
def test_cells_that_hold_paths_stand_for_those_files(case, tmp_path):
    files = files_of(case, {1: "files", 2: "files"})
    cells = [{"bytes": None, "path": name} for name in files]
    table = write_files(tmp_path, files | {"set.parquet": table_bytes({case.kind.key: cells})}) / "set.parquet"
    with pytest.warns(UserWarning, match="left out of training"):
        assert case.served(case.module(train=table, val=tmp_path / cells[0]["path"]), "train") == [2]
    assert case.served(case.module(train=table, pack=True), "train") == [1, 2]
    (changed := tmp_path / cells[0]["path"]).write_bytes(case.kind.content(9))
    os.utime(changed, (1, 1))
    assert case.served(case.module(train=table, pack=True), "train") == [2, 9]


# columns


@cases("CSV", kinds=["images", "speech"])
def test_a_key_keeps_its_values_and_has_trainings_type(case, tmp_path):
    train = table_of(
        case, tmp_path / "train", "who,serial", [(1, "090", 100000001), (2, "110", 100000002), (3, "7", "")]
    )
    val = table_of(case, tmp_path / "val", "who,serial", [(4, "110", 5)])
    data = case.module({"who": "who", "serial": "serial", "label": None}, train=train, val=val, group_by="who")
    with pytest.warns(UserWarning, match="value.* of 'who' are in both"):
        data.setup()
    np.testing.assert_array_equal(data.field("train", "serial"), [100000001, 100000002, np.nan])
    assert case.served(data, "val", "who") == {4: "110"} and data.batch("val", [0])["serial"].dtype == torch.float64


@cases("JSON Lines", kinds=["images", "speech"])
def test_lists_of_one_length_join_those_of_another(case):
    sources = [case.write([Sample(1, lang=[1, 2]), Sample(2, lang=[3])]), case.write([Sample(3, lang=[4, 5])])]
    assert case.served(case.module({"box": "lang"}, train=sources), "train", "box") == {1: [1, 2], 2: [3], 3: [4, 5]}
    assert case.module({"box": "lang"}, train=sources[0], val=sources[1]).batch("val", [0])["box"] == [[4, 5]]


@cases("folder", kinds=["speech"])
def test_the_first_folder_may_be_a_column(case, tmp_path):
    root = write_files(tmp_path / "root", files_of(case, {1: "yes", 2: "no"}))
    assert case.served(case.module({"label": "folder"}, train=root), "train", "label") == {1: 1, 2: 0}


@cases("folder", kinds=["images"])
def test_a_header_may_leave_the_names_untitled_as_celebas_does(case, tmp_path):
    titles = [f"Trait_{letter}" for letter in "ABCDEFGHIJ"]
    lines = ["2", " ".join(titles), "1.png " + " 1 -1" * 5, "2.png " + " -1  1" * 5]
    root = write_files(tmp_path / "root", files_of(case, {1: "img", 2: "img"}) | {"list.txt": corpora.lines(lines)})
    data = case.module({"label": None, "trait": "Trait_B"}, train=root / "list.txt")
    assert case.served(data, "train", "trait") == {1: -1, 2: 1}


@cases("folder", kinds=["images"])
def test_a_late_caption_in_a_list_of_files_is_found(case, tmp_path):
    files = files_of(case, dict.fromkeys(range(10, 50), "all"))
    root = write_files(tmp_path / "root", files | {"all/49.txt": "last"})
    with pytest.warns(UserWarning, match="39 sample.* have no text"):
        assert case.served(case.module(train=[root / name for name in files]), "train", "text")[49] == "last"


# classes


@cases("CSV")
@pytest.mark.filterwarnings("ignore:.*lacks the classes", "ignore:.*are taken for names")
@pytest.mark.parametrize(
    ("trained", "classes", "tested", "expected"),
    [(["1", "10", "2", "x"], ["1", "10", "2", "x"], "x", [3]), (["a|b", "b"], None, "b", [[0, 1]])],
)
def test_a_checkpoint_tells_the_form_of_the_labels(case, trained, classes, tested, expected):
    train = case.write([Sample(number, label=label) for number, label in enumerate(trained)])
    quiet_trainer(max_steps=1, callbacks=[every_step("run")]).fit(Probe(), case.module(train=train, classes=classes))
    data = case.module(test=case.write([Sample(7, label=tested)]))
    quiet_trainer().test(model := Labels(), data, ckpt_path="run/1.ckpt", verbose=False)
    assert model.labels == expected


@cases("folder", kinds=WITH_CLASS_FOLDERS)
@pytest.mark.filterwarnings("ignore:.*lacks the classes", "ignore:.*are taken for names")
def test_a_table_means_a_checkpoints_numbered_folders_by_their_names(case, tmp_path):
    train = write_files(tmp_path / "folders", files_of(case, {1: "1", 2: "10", 3: "2"}))
    quiet_trainer(max_steps=1, callbacks=[every_step("run")]).fit(Probe(), case.module(train=train))
    data = case.module(test=table_of(case, tmp_path / "table", "label", [(4, 1), (5, 2)]))
    quiet_trainer().test(model := Labels(), data, ckpt_path="run/1.ckpt", verbose=False)
    assert model.labels == [0, 2]


@cases("folder", kinds=WITH_CLASS_FOLDERS)
@pytest.mark.filterwarnings("ignore:.*lacks the classes")
def test_the_folder_of_a_known_class_has_that_label(case):
    train, val = case.write(PETS), case.write([Sample(7, label="hen"), Sample(8, label="dog")])
    assert case.served(case.module(train=train, val=[val / "hen", val / "dog"]), "val", "label") == {7: 2, 8: 1}


@cases("CSV", kinds=["speech"])
def test_spoof_stays_first_over_several_tables(case):
    sources = [case.write([Sample(1, label="bonafide")]), case.write([Sample(2, label="spoof")])]
    assert case.served(case.module(train=sources), "train", "label") == {1: 1, 2: 0}


@cases("folder", kinds=["speech"])
def test_speakers_that_a_checkpoint_has_not_seen_come_after_its_own(case, tmp_path):
    train = write_files(tmp_path / "a", files_of(case, {1: "bo", 2: "cy"}))
    test = write_files(tmp_path / "b", files_of(case, {3: "al", 4: "cy"}))
    quiet_trainer(max_steps=1, callbacks=[every_step("run")]).fit(
        Probe(), SequenceDataModule(train=train, labels="^(..)")
    )
    for unknown, expected in ((None, [2, 1]), ("unlabelled", [-1, 1])):
        data = SequenceDataModule(test=test, labels="^(..)", unknown_classes=unknown)
        quiet_trainer().test(model := Labels(), data, ckpt_path="run/1.ckpt", verbose=False)
        assert model.labels == expected


# Unread data


@cases("shards", "Parquet", kinds=["speech", "clouds", "own"])
def test_loose_files_beside_shards_are_never_lost_unsaid(case):
    root = write_files(case.write(PETS), files_of(case, {7: "loose"}))
    with pytest.raises(DataError, match=f"7{case.kind.suffix} lies beside"):
        case.module(train=root).setup()
    write_files(root, files_of(case, dict.fromkeys(range(10, 20), "loose")))
    with pytest.raises(DataError, match="lies beside 11 loose files"):
        case.module({"label": None}, train=root).setup()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(case.module({"label": None}, train=root, on_error="skip").dataset("train")) == 11
    assert any("passed over" in str(each.message) for each in caught)


@cases("CSV")
def test_a_split_that_no_argument_reads_is_not_trained_on(case, tmp_path):
    with pytest.raises(ConfigError, match="training would take it too"):
        case.module({}, train=tmp_path, splits={"train": None, "val": "1"})
