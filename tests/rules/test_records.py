"""One rule for columns, splits, overlap, classes, unread files and packs: every source, in every container."""

import warnings

import pytest
import torch

from feedline import ConfigError, DataError, datamodules
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.pictures import write_files
from support.records import KINDS, PETS, ROOT, Sample, cases


def test_every_source_of_records_is_in_the_table():
    with_schema = [getattr(datamodules, name) for name in datamodules.__all__ if name.endswith("Module")]
    tested = (*(kind.module for kind in KINDS.values()), datamodules.DetectionDataModule)  # in test_detection.py
    assert [each for each in with_schema if each.schema and not issubclass(each, tested)] == []


# columns


@cases()
def test_a_stored_column_becomes_a_key_and_a_field(case):
    languages = {number: ["de", "en", "fr"][number % 3] for number in range(1, 10)}
    source = case.write([Sample(number, lang=lang) for number, lang in languages.items()])
    data = case.module({"tongue": "lang"}, train=source, val_fraction=0.3, group_by="tongue")
    train, val = (case.served(data, split, "tongue") for split in ("train", "val"))
    assert train | val == languages and len(set(val.values())) == 1 and not set(val.values()) & set(train.values())
    assert sorted(data.field("val", "tongue")) == sorted(val.values())


@cases()
def test_a_column_of_numbers_gives_numbers_and_one_that_is_not_there_is_named(case):
    source = case.write([Sample(1, lang="7"), Sample(2, lang="10")])
    assert case.served(case.module({"fold": "lang"}, train=source), "train", "fold") == {1: 7, 2: 10}
    with pytest.raises(DataError, match=r"columns\['fold'\] names 'absent'"):
        case.module({"fold": "absent"}, train=source).setup()
    with pytest.raises(ConfigError, match="batches have already"):
        case.module({"index": "lang"}, train=source).setup()


# splits


@cases()
def test_a_source_gives_the_split_of_its_argument(case):
    root = case.write(ROOT)
    with warnings.catch_warnings(action="error", category=UserWarning):
        data = case.module(train=root, val=root, test=root)
        assert [case.served(data, split) for split in ("train", "val", "test")] == [[1, 2, 3], [4, 5], [6]]
    assert case.served(case.module(train=root), "train") == [1, 2, 3]
    assert case.served(case.module(val=root, splits={"val": "test"}), "val") == [6]
    whole = case.module({"label": None}, train=root, splits={"train": None})
    assert case.served(whole, "train") == [1, 2, 3, 4, 5, 6]


@cases()
def test_a_source_without_a_training_split_is_read_whole_only_as_train_alone(case):
    root = case.write(ROOT[3:])
    assert case.served(case.module({"label": None}, train=root), "train") == [4, 5, 6]
    with pytest.raises(DataError, match="no 'train' split"):
        case.module(train=root, val=root).setup()


@cases("folder")
@pytest.mark.filterwarnings("ignore:.*one folder through a link")
def test_a_split_may_be_made_of_links_into_the_same_root(case, tmp_path):
    root = case.write([each._replace(split="all") for each in PETS] + [Sample(4, "test")])
    (root / "train").symlink_to("all")
    assert case.served(case.module(train=root), "train") == [1, 2, 3]


# Overlap


@cases()
def test_what_evaluation_names_is_left_out_of_training(case):
    root, options = case.write(ROOT), {"columns": {"label": None}, "splits": {"train": None}}
    for role, left in (("val", [1, 2, 3, 6]), ("test", [1, 2, 3, 4, 5])):
        with pytest.warns(UserWarning, match=f"also in '{role}', and are left out"):
            assert case.served(case.module(train=root, **{role: root}, **options), "train") == left
    assert case.served(case.module(train=root, predict=root, **options), "train") == [1, 2, 3, 4, 5, 6]


@cases()
def test_the_same_samples_on_both_sides_are_the_users_choice_also_through_a_link(case, tmp_path):
    source = case.write(PETS)
    (tmp_path / "link").symlink_to(tmp_path / "set1")
    with pytest.warns(UserWarning, match="the same samples"):
        data = case.module(train=source, val=tmp_path / "link" / source.relative_to(tmp_path / "set1"))
        assert case.served(data, "train") == case.served(data, "val") == [1, 2, 3]


@cases()
def test_equal_names_in_two_sources_are_no_overlap(case):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert case.served(case.module(train=case.write(PETS), val=case.write(PETS)), "train") == [1, 2, 3]


@cases("CSV", "JSON Lines", "Parquet", kinds=["images", "videos", "clouds", "voxels", "own"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_of_one_file_stay_on_one_side(case, seed):
    source = case.write([Sample(number % 10, lang=f"row {number}") for number in range(30)])
    data = case.module(train=source, val_fraction=0.3, split_seed=seed)
    train, val = (case.served(data, split) for split in ("train", "val"))
    assert (len(train), len(val)) == (21, 9) and not set(train) & set(val)


# classes


@cases()
@pytest.mark.filterwarnings("ignore:.*lacks the classes")
def test_classes_are_numbered_by_the_argument_or_else_by_training(case):
    train, val = case.write(PETS), case.write([Sample(7, label="hen")])
    data = case.module(train=train, val=val)
    assert case.served(data, "val", "label") == {7: 2} and data.classes == ["cat", "dog", "hen"]
    data = case.module(train=train, val=val, classes=["hen", "owl", "dog", "cat"])
    assert case.served(data, "train", "label") == {1: 3, 2: 2, 3: 0} and case.served(data, "val", "label") == {7: 0}


@cases()
@pytest.mark.filterwarnings("ignore:.*lacks the classes")
def test_a_class_that_only_evaluation_has(case):
    sources = {"train": case.write(PETS), "val": case.write([Sample(7, label="owl"), Sample(8, label="dog")])}
    sources["test"] = case.write([Sample(9, label="ant"), Sample(10, label="cat")])
    with pytest.raises(DataError, match="'owl'.*unknown_classes='append'"):
        case.module(**sources).setup()
    data = case.module(**sources, unknown_classes="append")
    assert case.served(data, "val", "label") == {7: 4, 8: 1} and case.served(data, "test", "label") == {9: 3, 10: 0}
    assert data.classes == ["cat", "dog", "hen", "ant", "owl"]
    assert case.served(case.module(**sources, unknown_classes="unlabelled"), "val", "label") == {7: -1, 8: 1}


@cases("folder", "Parquet")
@pytest.mark.filterwarnings("ignore:.*lacks the classes")
def test_a_checkpoints_classes_win(case, tmp_path):
    class Labels(Probe):
        def test_step(self, batch, batch_idx):
            self.labels = batch["label"].tolist()

    quiet_trainer(max_steps=1, callbacks=[every_step("run")]).fit(Probe(), case.module(train=case.write(PETS)))
    test = case.write([Sample(7, label="hen")])
    for sources in ({"test": test}, {"train": tmp_path / "absent", "test": test}):
        quiet_trainer().test(model := Labels(), data := case.module(**sources), ckpt_path="run/1.ckpt", verbose=False)
        assert model.labels == [2] and data.classes == ["cat", "dog", "hen"]
    with pytest.raises(DataError, match="absent"):
        quiet_trainer().test(Labels(), case.module(**sources), verbose=False)


@cases()
def test_several_labels_in_any_order(case):
    source = case.write([Sample(1, label="Dog,Bark"), Sample(2, label="Bark,Dog"), Sample(3, label="Dog")])
    data = case.module(train=source, val=case.write([Sample(4, label="Bark")]))
    assert case.served(data, "train", "label") == {1: [1, 1], 2: [1, 1], 3: [0, 1]} and data.classes == ["Bark", "Dog"]
    with pytest.warns(UserWarning, match="lacks the classes 'Dog'"):
        assert case.served(data, "val", "label") == {4: [1, 0]}
    assert data.batch("val", [0])["label"].dtype == torch.float32


@cases("CSV", "JSON Lines", "shards", "Parquet")
@pytest.mark.parametrize("mark", ["", "NA"])
def test_a_missing_label_is_no_class(case, mark):
    source = case.write([*PETS, Sample(4, label=mark)])
    with pytest.raises(DataError, match="has no label"):
        case.module(train=source).setup()
    with pytest.warns(UserWarning, match="Skipping 1 of"):
        data = case.module(train=source, on_error="skip")
        assert case.served(data, "train", "label") == {1: 0, 2: 1, 3: 2} and data.classes == ["cat", "dog", "hen"]
    assert case.served(case.module(train=source, unknown_classes="unlabelled"), "train", "label")[4] == -1


@cases("folder", "zip")
def test_predict_ignores_the_names_of_folders(case):
    data = case.module(train=case.write(PETS), predict=case.write([Sample(7, label="may"), Sample(8, label="june")]))
    assert case.served(data, "predict") == [7, 8]
    assert "label" not in data.batch("predict", [0])


# Unread data


@cases("folder", kinds=["images", "videos", "clouds", "voxels", "own"])
def test_a_file_outside_the_class_folders_is_an_error_or_is_counted(case):
    source = write_files(case.write(PETS), {f"stray{case.kind.suffix}": case.kind.content(9)})
    with pytest.raises(DataError, match="stray.* (is in no class folder|has no label)"):
        case.module(train=source).setup()
    with pytest.warns(UserWarning, match="Skipping 1 "):
        data = case.module(train=source, on_error="skip")
        assert case.served(data, "train") == [1, 2, 3] and [
            "stray" in each for each in data.skipped["train"].values()
        ] == [True]


@cases("shards", "Parquet")
def test_an_absent_file_of_a_set_is_an_error_or_is_counted(case):
    [file] = [each for each in case.write(PETS).rglob("*") if each.is_file()]
    source = [file, file.with_stem("absent")]
    with pytest.raises(DataError, match="no file at .*absent"):
        case.module(train=source).setup()
    with pytest.warns(UserWarning, match="Skipping 1 file"):
        data = case.module(train=source, on_error="skip")
        assert case.served(data, "train") == [1, 2, 3] and list(data.skipped["train"]) == [str(source[1])]


@cases("CSV")
def test_plain_files_may_be_listed_or_matched(case):
    files = sorted((case.write(PETS).parent / "files").iterdir())
    for source, expected in ((files[::2], [1, 3]), (files[1], [2]), (f"{files[0].parent}/*", [1, 2, 3])):
        assert case.served(case.module(predict=source), "predict") == expected


@cases("folder", "shards", "Parquet")
def test_a_list_of_sources_is_one_split(case):
    data = case.module({"lang": "lang"}, train=[case.write(PETS[1:]), case.write([Sample(9, label="ant", lang="de")])])
    assert case.served(data, "train", "label") == {2: 1, 3: 2, 9: 0}
    assert case.served(data, "train", "lang") == {2: "en", 3: "en", 9: "de"}


# pack


@cases(kinds=["images", "speech", "clouds", "voxels"])
def test_a_pack_changes_no_batch(case, tmp_path):
    root, epochs = case.write(ROOT), []
    for pack in (False, True, "auto"):
        data = case.module(train=root, val=root, pack=pack, cache_dir=tmp_path / str(pack))
        epochs.append((plain([*data.train_dataloader(), *data.val_dataloader()]), data.describe_stream()))
        assert len(list((tmp_path / str(pack)).glob("*/manifest.json"))) == (2 if pack else 0)
    assert epochs[0] == epochs[1] == epochs[2]
    with pytest.raises(ConfigError, match="pack must be one of"):
        case.module(train=root, pack="never")
