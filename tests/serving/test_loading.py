"""What all processors share: classes, `as_tuple`, and loading from a checkpoint."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import feedline
from feedline import ConfigError, DataError, Ragged
from feedline.datamodules import CombinedDataModule, DatasetDataModule, ImageDataModule
from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.serving.labels import Labels
from support.checkpoints import fit, pictures
from support.serving import assert_same_bits, checkpoint_of, hidden

GREY = Image.new("RGB", (8, 8), (10, 10, 10))
ANIMALS = ["ant", "bee", "cat"]


def module(kind=ImageDataModule, **options):
    return kind(train=pictures("set", 10, 21, 30, 41), num_workers=0, **options)


@pytest.mark.parametrize(
    ("labels", "values", "names"),
    [
        (Labels(ANIMALS), torch.tensor([2, 0, -1]), ["cat", "ant", None]),
        (Labels(ANIMALS), torch.tensor([[0, 3, 1], [2, 1, 0]], dtype=torch.bfloat16), ["bee", "ant"]),
        (Labels(ANIMALS), Ragged.from_sets([torch.tensor([1, 2]), torch.tensor([0])]), [["bee", "cat"], ["ant"]]),
        (Labels(ANIMALS, has_appended_classes=True), [[0.2, 0.8]], ["bee"]),
        (Labels(None), np.array([[0.2, 0.8]]), [1]),
        (Labels(ANIMALS, "several"), [[1, 0, 1], [0.4, 0.6, 0.1]], [ANIMALS[::2], ["bee"]]),
        (Labels(ANIMALS, "several"), [[0.4, 0.6, 0.1], [-1, -1, -1]], [["bee"], []]),
        (Labels(ANIMALS, "several"), [[1.0, 0, 1], [-1, -1, -1]], [ANIMALS[::2], []]),
        (Labels(["age", "weight"], "numbers"), [[2.5, 7.0]], [[2.5, 7.0]]),
    ],
)
def test_numbers_and_scores_become_names(labels, values, names):
    assert labels.names_of(values) == names


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.zeros(2, 1000), r"\[2, 1000\]. Expected whole class numbers \[B\] or scores \[B, 3\]"),
        (torch.tensor([0.2, 0.5, 0.3]), "Expected whole class numbers"),
        (torch.tensor(1), "Expected whole class numbers"),
        ([3], "The label 3 is no class. Expected a number from 0 to 2"),
        ([[0, float("nan"), 1]], "hold NaN"),
        ({"logits": 1}, "must be a tensor or an array"),
    ],
)
def test_other_labels_are_refused(values, message):
    with pytest.raises(DataError, match=message):
        Labels(ANIMALS).names_of(values)


@pytest.mark.parametrize("logits", [[0.3, -2, 4], [0.3, -1, 1], [0.3, 0.2, 1.5]])
def test_logits_of_several_labels_are_refused(logits):
    with pytest.raises(DataError, match=r"Expected probabilities .* logits\.sigmoid\(\)"):
        Labels(ANIMALS, "several").names_of([[0.4, 0.6, 0.1], logits])


@pytest.mark.parametrize(("cells", "restored"), [("1,0", [["wild"]]), ("1.5,7", [[0.25, 0.75]])])
def test_a_checkpoint_tells_several_labels_from_measurements(cells, restored):
    pictures("set", 10, 21)
    Path("set/all.csv").write_text(f"image,tame,wild\nant/010.png,{cells}\nbee/021.png,1,1\n")
    data = ImageDataModule(train="set/all.csv", columns={"label": ["tame", "wild"]}, num_workers=0)
    assert feedline.load_processor(checkpoint_of(data)).restore("label", [[0.25, 0.75]]) == restored


@pytest.mark.parametrize("label", [1.5, 3, ["ant", "bee"], [0, 1], None])
def test_a_given_label_is_one_known_class(label):
    assert Labels(ANIMALS).column_of(torch.tensor(2)).tolist() == [2]
    with pytest.raises(DataError, match="Expected (one class|a number from 0 to 2)"):
        Labels(ANIMALS).column_of(label)


@pytest.mark.parametrize("classes", ["ant,bee", {"ant", "bee"}, {"bee": 1, "ant": 0}, [0, 1]])
def test_given_classes_are_a_list_of_names(classes):
    with pytest.raises(ConfigError, match="classes must be a list of names"):
        feedline.load_processor(Path(__file__).parents[1] / "released/v1/cifar10.ckpt", classes=classes)


def test_masks_are_restored_only_from_scores_that_tell_a_class():
    processor = module().processor()
    batch = processor(GREY)
    with pytest.raises(DataError, match="hold NaN"):
        processor.restore("mask", torch.full((1, 3, 8, 8), torch.nan), batch)
    with pytest.raises(DataError, match=r"\[1, 8, 8, 3\].*scores \[B, K, H, W\]"):
        processor.restore("mask", torch.rand(1, 8, 8, 3), batch)
    with pytest.raises(DataError, match="Expected the whole batch"):
        processor.restore("mask", torch.rand(1, 3, 8, 8), batch["image"])
    assert processor.restore("mask", torch.rand(1, 8, 8, 8), batch)[0].shape == (8, 8)


@pytest.mark.parametrize("transform", [None, lambda batch: batch])
def test_a_mixture_states_its_modules_torchvision_pipeline(transform):
    own = module(crop=4)
    mixture = CombinedDataModule(modules={"own": own}, eval_transform=transform, num_workers=0)
    expected = None if transform else own.processor().to_dict()["torchvision"]
    assert mixture.processor("own").to_dict()["torchvision"] == expected


def test_as_tuple_has_none_for_what_a_sample_lacks():
    processor = module(as_tuple=["image", "label"]).processor()
    image, label = processor(GREY)
    assert image.shape == (1, 3, 8, 8) and label is None
    assert processor({"image": GREY, "label": "bee"})[1].tolist() == [1]
    assert processor.restore("mask", torch.ones(1, 4, 4), (image, label))[0].shape == (8, 8)
    with pytest.raises(ConfigError, match="'lable' is nothing that this processor restores. These are: label"):
        processor.restore("lable", [0])


def test_threads_share_a_processor():
    processor = module(resize=6).processor()
    images = [np.full((8 + level, 9, 3), level, np.uint8) for level in range(64)]
    with ThreadPoolExecutor(4) as pool:
        assert [batch["image"].unique().item() for batch in pool.map(processor, images)] == list(range(64))


@pytest.mark.parametrize(("own", "is_refused"), [(v2.GaussianBlur(3), False), (v2.RandomHorizontalFlip(), True)])
@pytest.mark.parametrize("argument", ["eval_augment", "eval_transform"])
def test_masks_that_own_code_has_moved_are_not_misplaced(argument, own, is_refused):
    processor = module(**{argument: own}).processor()
    batch = processor(GREY)
    if is_refused:
        with pytest.raises(ConfigError, match="moves the pixels"):
            processor.restore("mask", torch.ones(1, 8, 8), batch)
    else:
        assert processor.restore("mask", torch.ones(1, 8, 8), batch)[0].all()


class Darker(ImageDataModule):
    def __init__(self, *, train, mean="unrelated", **options):
        super().__init__(train=train, mean=4, std=2, crop=4, **options)


class Inverted(ImageDataset):
    def build(self, indices, draws):
        batch = super().build(indices, draws)
        return batch | {"image": -batch["image"]}


class OwnDataset(ImageDataModule):
    def open_records(self, records, split):
        dataset = super().open_records(records, split)
        return Inverted(dataset.images, dataset.geometry, dataset.output)


class OwnHook(ImageDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


def test_a_subclass_is_served_by_what_it_does_and_not_by_its_arguments():
    batch = feedline.load_processor(checkpoint_of(module(Darker)))(GREY)
    assert_same_bits(batch["image"], torch.full((1, 3, 4, 4), 3.0))


def test_code_of_a_subclass_is_never_left_out_unsaid():
    with pytest.raises(ConfigError, match="builds its batches with Inverted.build"):
        feedline.load_processor(checkpoint_of(module(OwnDataset)))
    with pytest.warns(UserWarning, match="does not run the DataModule's on_after_batch_transfer"):
        feedline.load_processor(checkpoint_of(module(OwnHook)))


def test_a_module_from_a_checkpoint_needs_no_data_and_may_ask_for_another_crop():
    checkpoint = checkpoint_of(module(mean="compute", crop=4))
    with hidden(["set"]):
        same = ImageDataModule.load_from_checkpoint(checkpoint).processor()
        larger = ImageDataModule.load_from_checkpoint(checkpoint, crop=6).processor()
    assert_same_bits(same(GREY)["image"], torch.full((1, 3, 4, 4), 10 - 25.5))
    assert_same_bits(larger(GREY)["image"], torch.full((1, 3, 6, 6), 10 - 25.5))
    assert larger.classes == ["ant", "bee"]


def test_what_holds_no_processor_is_refused_with_the_reason():
    with pytest.raises(ConfigError, match="DatasetDataModule has no preprocessing"):
        DatasetDataModule(train=[1, 2]).processor()
    fit(module(), loader=True)
    with pytest.raises(ConfigError, match="no state of a Feedline DataModule"):
        feedline.load_processor("run.ckpt")
    content = torch.load(checkpoint_of(module()))
    for arguments, message in [
        ({"source": 0}, "but the checkpoint is of one ImageDataModule"),
        ({"classes": ["a", "b"]}, "has its own classes, ant, bee"),
        ({"eval_transfrom": None}, "takes no eval_transfrom, only eval_transform, eval_augment"),
    ]:
        with pytest.raises(ConfigError, match=message):
            feedline.load_processor(content, **arguments)
    settings = content["ImageDataModule"]["processor"]
    settings["class"] = "this:Planted"
    with pytest.raises(ConfigError, match="Import that class first"):
        feedline.load_processor(content)
    assert "this" not in sys.modules
    settings["version"] = 2
    with pytest.raises(ConfigError, match="Upgrade Feedline"):
        feedline.load_processor(content)


def test_files_that_are_no_plain_checkpoints_are_refused():
    torch.save({"callback": Darker}, "code.ckpt")
    torch.save([1], "list.ckpt")
    Path("cut.ckpt").write_bytes(Path("code.ckpt").read_bytes()[:200])
    Path("empty.ckpt").touch()
    messages = {"code": "loads weights-only", "list": "holds a list", "absent": "There is no checkpoint file"}
    for name, message in (messages | {"cut": "is damaged", "empty": "is damaged"}).items():
        with pytest.raises(DataError, match=message):
            feedline.load_processor(f"{name}.ckpt")
