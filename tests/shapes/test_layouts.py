"""Roots, splits and labels, which point clouds and voxels share."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import LightningModule

from feedline import ConfigError, DataError
from feedline.callbacks import ReplayBuffer
from feedline.cli import main
from feedline.datamodules import PointCloudDataModule, VoxelDataModule
from feedline.testing.probe import quiet_trainer
from support.shapes import CLASSES, box, clouds, write, write_hdf5, write_hdf5_set, write_modelnet

both = pytest.mark.parametrize("module", [PointCloudDataModule, VoxelDataModule])


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch["name"])
        return {"loss": self.weight.sum(), "replay": {}}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def labels(data, split):
    served = data.batch(split, range(len(data.dataset(split))))["label"]
    assert served.dtype == torch.int64 and served.tolist() == data.field(split, "label").tolist()
    return served.tolist()


@both
@pytest.mark.parametrize("form", ["as it ships", "zipped", "splits first"])
def test_modelnets_root(tmp_path, module, form):
    root = write_modelnet(tmp_path / "download/ModelNet3", train=3, test=1)
    if form == "zipped":
        root = shutil.make_archive(tmp_path / "ModelNet3", "zip", root.parent)
    elif form == "splits first":
        for folder in root.glob("*/*"):
            shutil.copytree(folder, tmp_path / "other" / folder.name.title() / folder.parent.name)
        root = tmp_path / "other"
    data = module(train=root, val=root, test=root, splits={"val": "test"})
    assert data.classes == CLASSES and labels(data, "train") == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert labels(data, "val") == labels(data, "test") == labels(module(test=root), "test") == [0, 1, 2]
    assert [name.rpartition("/")[2] for name in data.field("test", "name")] == [f"{name}_0003" for name in CLASSES]
    with pytest.raises(DataError, match=r"no 'val' split.*splits="):
        module(val=root).setup()


@both
@pytest.mark.parametrize("file", ["models/model_normalized.obj", "model.obj"])
def test_shapenets_folders(tmp_path, module, file):
    for name in ("02691156/1a04", "02691156/1a32", "03001627/1006"):
        write(tmp_path / "core" / name / file, box(1, "obj"))
    data = module(train=tmp_path / "core")
    assert data.classes == ["02691156", "03001627"] and labels(data, "train") == [0, 0, 1]
    assert "label" not in module(train=tmp_path / "core/02691156").batch("train", [0])


def test_names_tell_shapenets_files_apart_and_lists_choose_by_them(tmp_path):
    for name in ("a/1", "a/2", "b/3"):
        write(tmp_path / name / "models/model_normalized.obj", box(1, "obj"))
    data = PointCloudDataModule(train=write(tmp_path / "some.txt", "\ufeffb\\3\r\n\r\na/2\r\n"))
    assert data.field("train", "name").tolist() == ["a/2", "b/3"] and labels(data, "train") == [0, 1]
    with pytest.raises(DataError, match="no file for 'b/4'"):
        PointCloudDataModule(train=write(tmp_path / "some.txt", "b/4")).setup()


@both
def test_other_splits_take_the_numbers_of_training_or_of_classes(tmp_path, module):
    for name in ("a/bed/0", "a/chair/0", "a/train/0", "b/train/0"):
        write(tmp_path / f"{name}.off", box(0))
    write(tmp_path / "b/chair/0.off", box(0))
    assert labels(module(train=tmp_path / "a", val=tmp_path / "b"), "val") == [1, 2]
    assert labels(module(val=tmp_path / "b", classes=["train", "sofa", "chair"]), "val") == [2, 0]
    assert "label" not in module(val=tmp_path / "b", labelled=False).batch("val", [0])
    with pytest.raises(DataError, match="neither class folders"):
        module(train=tmp_path / "a/bed", labelled=True).setup()
    with pytest.raises(DataError, match="classes 'bed', which classes lacks"):
        module(train=tmp_path / "a", classes=["chair", "train"]).setup()


@both
def test_shapes_without_a_known_class_are_refused_unless_they_are_to_be_minus_one(tmp_path, module):
    for name in ("a/bed/0", "a/chair/0", "b/chair/0", "b/sofa/0", "c/bed/0", "c/stray"):
        write(tmp_path / f"{name}.off", box(0))
    for source, message, expected in (
        ("b", "'sofa', which the training set lacks", [1, -1]),
        ("c", "stray.off has no label", [-1, 0]),
    ):
        sources = {"train": tmp_path / "a", "val": tmp_path / source}
        with pytest.raises(DataError, match=message):
            module(**sources).setup()
        assert labels(module(**sources, unknown_classes="unlabelled"), "val") == expected
    with pytest.raises(DataError, match="absent"):
        module(train=tmp_path / "absent", test=tmp_path / "a").setup("test")
    assert labels(module(train=tmp_path / "absent", test=tmp_path / "a", classes=["chair", "bed"]), "test") == [1, 0]


@both
def test_splits_are_never_mixed_or_made_up(tmp_path, module):
    root = write_modelnet(tmp_path / "root", 1, 1)
    with pytest.raises(ConfigError, match="no named splits"):
        module(train=root / "bed/train", splits={"train": "test"}).setup()
    write(root / "bed/stray.off", box(0))
    with pytest.raises(DataError, match="would be mixed"):
        module(train=root).setup()


def test_voxel_targets_follow_a_roots_classes_and_splits(tmp_path):
    for split, cell in (("train", 1), ("test", 2)):
        write(tmp_path / f"root/bed/{split}/a.xyz", "0 0 0")
        (folder := tmp_path / f"targets/bed/{split}").mkdir(parents=True)
        np.savez(folder / "a.npz", coord=[[cell, 0, 0]])
    data = VoxelDataModule(train=tmp_path / "root", test=tmp_path / "root", targets=tmp_path / "targets")
    assert [data.dataset(split)[0]["target"].tolist() for split in ("train", "test")] == [[[1, 0, 0]], [[2, 0, 0]]]


@pytest.mark.parametrize("source", ["", "train_files.txt", "ply_data_train*.h5", "ply_data_train{0..1}.h5"])
def test_hdf5_clouds(tmp_path, source):
    data = PointCloudDataModule(train=write_hdf5_set(tmp_path) / source, test=tmp_path, points=40, normals=True)
    assert data.classes == CLASSES and labels(data, "train") == [0, 1, 2] * 5 and labels(data, "test") == [0, 1, 2] * 2
    batch = data.batch("train", range(15))
    served, stored = torch.cat([batch["points"], batch["normals"]], 2), np.concatenate(clouds(21), 2)[:15]
    assert list(map(sorted, served.tolist())) == list(map(sorted, stored.tolist()))
    assert batch["name"][8] == "ply_data_train1_0"


def test_hdf5_clouds_as_voxels(tmp_path):
    data = VoxelDataModule(test=write_hdf5_set(tmp_path), voxel_size=0.25)
    assert data.classes == CLASSES and labels(data, "test") == [0, 1, 2] * 2
    assert data.dataset("test")[0]["target"].tolist() == np.unique(np.rint(clouds(21)[0][15] * 4), axis=0).tolist()


@both
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": None, "points": np.ones((2, 5, 3))}, "no array 'data'"),
        ({"data": np.ones((2, 3, 500))}, r"\[clouds, points, 3\]"),
        ({"label": np.ones((2, 39))}, "not one number for each.*labelled=False"),
        ({"label": [0, 1, 1]}, "not one number for each"),
        ({"label": [0, 0.5]}, "0.5, which is no class number"),
        ({"data": clouds(2)[0] * [[[1]], [[np.nan]]]}, "cloud 1 of .*NaN"),
    ],
)
def test_bad_hdf5_is_named(tmp_path, module, arrays, message):
    arrays = {
        name: each for name, each in ({"data": clouds(2)[0], "label": [0, 1]} | arrays).items() if each is not None
    }
    with pytest.raises(DataError, match=message) as raised:
        module(train=write_hdf5(tmp_path / "a.h5", **arrays)).setup()
    assert "a.h5" in str(raised.value)


def test_replay_entries_from_before_voxels_had_labels_go_on(tmp_path):
    def fit(steps, checkpoint=None, **options):
        trainer, model = quiet_trainer(max_steps=steps, callbacks=[ReplayBuffer(4, max_phase=0)]), Model()
        data = VoxelDataModule(train=tmp_path / "root", batch_size=2, voxel_size=0.25, num_workers=0, **options)
        trainer.fit(model, data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.seen

    write_modelnet(tmp_path / "root", 2, 1)
    assert fit(7) == fit(3, labelled=False) + fit(7, tmp_path / "last.ckpt")


@pytest.mark.parametrize("write_set", [write_modelnet, write_hdf5_set])
def test_inspect_asks_for_up_and_keeps_the_test_split_for_testing(tmp_path, capsys, write_set):
    assert main(["inspect", str(root := write_set(tmp_path / "root"))]) == 0
    printed = capsys.readouterr().out
    config = yaml.safe_load(printed)
    arguments = config["data"]["init_args"]
    assert "up: not stored" in printed and not {"up", "rotate", "val"} & set(arguments)
    assert arguments["test"] == str(root) and config["model"]["init_args"] == {"class_count": 3}


def test_inspect_says_that_the_voxels_up_is_a_guess(tmp_path, capsys):
    assert main(["inspect", str(write(tmp_path / "shapes/a.off", box(2)).parent)]) == 0
    assert "up: not stored, and taken to be y" in capsys.readouterr().out


@pytest.mark.parametrize("up", ["x", "y", "z"])
def test_previews_stand_upright_and_name_the_class(tmp_path, up):
    for name in ("post", "other"):
        write(
            tmp_path / name / "a.xyz", "".join("{} {} {}\n".format(*np.eye(3)["xyz".index(up)] * n) for n in range(200))
        )
    data = PointCloudDataModule(train=tmp_path, up=up)
    media = data.preview(data.batch("train", [1]))
    rows, columns = (media["image"].pixels[0, :160] < 255).nonzero()
    assert np.ptp(rows) > 100 and np.ptp(columns) < 3 and media["image"].caption == "post"
    assert np.ptp(media["cloud_0"].points, axis=0).tolist() == [0, 0, 199]


def test_inspect_finds_copies_and_only_those(tmp_path, capsys):
    for number, name in enumerate(["a/train/1", "b/train/2", "a/test/3"]):
        write(tmp_path / f"root/{name}.off", box(number))
    write(tmp_path / "root/b/test/copy.off", box(1))
    assert main(["inspect", str(tmp_path / "root")]) == 0
    assert (
        "1 sample(s) of 'test' are also in 'train', such as 'b/test/copy', which equals 'b/train/2'"
        in capsys.readouterr().out
    )


@both
def test_occupancy_networks_shapenet(tmp_path, module):
    for synset in "ab":
        for split, ids in {"train": "12", "test": "3"}.items():
            write(tmp_path / synset / f"{split}.lst", "\n".join(ids))
            for name in ids:
                (tmp_path / synset / name).mkdir()
                np.savez(tmp_path / synset / name / "pointcloud.npz", points=clouds(1)[0][0])
                np.savez(tmp_path / synset / name / "points.npz", points=clouds(1)[0][0])
    data = module(train=tmp_path, test=tmp_path)
    assert labels(data, "train") == [0, 0, 1, 1] and labels(data, "test") == [0, 1]


@both
def test_a_list_over_class_folders_has_labels(tmp_path, module):
    write_modelnet(tmp_path, 1, 1)
    data = module(train=write(tmp_path / "some.txt", "chair/test/chair_0001\nbed/train/bed_0000"))
    assert data.classes == ["bed", "chair"] and labels(data, "train") == [0, 1]


def test_variants_of_one_hdf5_set_are_not_merged(tmp_path):
    for name in ("training_objects.h5", "training_objects_rotated.h5"):
        write_hdf5(tmp_path / name, data=clouds(2)[0])
    with pytest.raises(DataError, match="not numbered parts of one set"):
        PointCloudDataModule(train=tmp_path).setup()


def test_kept_entries_refuse_a_task_that_numbers_its_classes_otherwise(tmp_path):
    def fit(task, **options):
        data = PointCloudDataModule(train=tmp_path / task, points=4, batch_size=2, num_workers=0, **options)
        quiet_trainer(max_steps=1, callbacks=[buffer]).fit(Model(), data)

    for name in ("first/bed", "first/chair", "second/chair", "second/desk"):
        write(tmp_path / name / "a.off", box(0))
    buffer = ReplayBuffer(2, key="points", keep=True, reservoir=True)
    fit("first")
    with pytest.raises(ConfigError, match="stand for bed, chair, and this fit's for chair, desk"):
        fit("second")
    fit("second", classes=["bed", "chair", "desk"])
