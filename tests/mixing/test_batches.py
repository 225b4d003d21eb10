"""What a mixture makes of its modules' classes, keys, transforms and shapes."""

import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

from feedline import ConfigError, load_processor, pad_collate
from feedline.datamodules import CombinedDataModule, DatasetDataModule, ImageDataModule, SequenceDataModule
from feedline.datamodules.combined.states import rebuilt_modules
from feedline.testing import plain
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.corpora import TEXTS, write_corpus
from support.pictures import encoded, write_files
from support.speech import clips

LEVELS = {"ant": 10, "cat": 20, "dog": 30, "owl": 40}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def grey(name):
    return encoded(np.full((4, 4, 3), LEVELS[name], np.uint8))


def folders(root, *classes):
    return write_files(Path(root), {f"{name}/{n}.png": grey(name) for name in classes for n in range(2)})


def pictures(root, *classes, **options):
    return ImageDataModule(**{"train": folders(root, *classes), "pixel_range": 255} | options)


def animals(farm=None, wild=None, **options):
    modules = {
        "farm": pictures("farm", "cat", "dog", test=folders("farm test", "dog"), **farm or {}),
        "wild": pictures("wild", "ant", "dog", "owl", test=folders("wild test", "ant", "dog", "owl"), **wild or {}),
    }
    return CombinedDataModule(modules=modules, **{"num_workers": 0} | options)


def fit(data):
    quiet_trainer(max_steps=1, callbacks=[every_step("run")]).fit(Probe(), data)
    return "run/1.ckpt"


def named_levels(data, batch):
    return {
        (data.classes[label], int(image.max())) for label, image in zip(batch["label"], batch["image"], strict=True)
    }


def test_classes_with_the_same_name_share_a_number():
    data = animals()
    (batch,) = data.train_dataloader()
    assert data.classes == ["cat", "dog", "ant", "owl"] and named_levels(data, batch) == set(LEVELS.items())
    assert data.field("train", "label").tolist() == [0, 0, 1, 1, 2, 2, 1, 1, 3, 3]
    assert "ant, ant, dog" in data.preview(data.batch("train", [4, 5, 6]))["image wild"].caption
    given = animals(classes=list(LEVELS))
    assert given.batch("test/wild", range(6))["label"].tolist() == [0, 0, 2, 2, 3, 3]


def test_a_class_that_only_evaluation_has_must_be_asked_for():
    def mixture(**options):
        modules = {"farm": pictures("farm", "cat", "dog"), "new": ImageDataModule(val=folders("new", "dog", "owl"))}
        return CombinedDataModule(modules=modules, **options)

    with pytest.raises(ConfigError, match="'owl' of module 'new'.*unknown_classes='append'"):
        mixture().setup()
    assert mixture(unknown_classes="append").batch("val", range(4))["label"].tolist() == [1, 1, 2, 2]


def test_several_labels_are_joined_by_name():
    def table(root, rows):
        files = {f"{n}.png": grey("ant") for n in range(len(rows))}
        lines = [f'{{"file_name": "{n}.png", "label": {row}}}' for n, row in enumerate(rows)]
        return ImageDataModule(train=write_files(Path(root), files | {"metadata.jsonl": "\n".join(lines)}))

    data = CombinedDataModule(modules=[table("a", ['["x", "y"]', '["y"]']), table("b", ['["w", "y"]', '["w"]'])])
    assert data.classes == ["x", "y", "w"]
    assert data.batch("train", range(4))["label"].tolist() == [[1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1]]


def test_the_checkpoints_numbers_hold_without_training_data_alone_and_in_serving():
    checkpoint = fit(animals(wild={"mean": "compute"}))
    expected = animals(wild={"mean": "compute"}).batch("test/wild", [0])
    shutil.rmtree("farm"), shutil.rmtree("wild")
    wild = partial(ImageDataModule, test="wild test", pixel_range=255)
    load = partial(CombinedDataModule.load_from_checkpoint, checkpoint)
    with pytest.raises(ConfigError, match="module 'wild' as source 1, and it is now source 0"):
        load(modules={"wild": wild(), "farm": wild(test="farm test")})
    loaded = load(modules={"farm": wild(test="farm test"), "wild": wild()})
    assert loaded.batch("test/wild", range(6))["label"].tolist() == [2, 2, 1, 1, 3, 3]
    assert torch.equal(loaded.batch("test/wild", [0])["image"], expected["image"])
    alone = wild(train="wild")
    alone.follow_checkpoint(torch.load(checkpoint))
    assert next(iter(alone.test_dataloader()))["label"].tolist() == [2, 2, 1, 1, 3, 3]

    processor = pickle.loads(pickle.dumps(load_processor(checkpoint, "wild")))
    served = processor(Image.open("wild test/ant/0.png"))
    assert all(plain(served[key]) == plain(expected[key]) for key in ("image", "source"))
    assert processor.restore("label", torch.tensor([2, 0])) == ["ant", "cat"]
    assert plain(loaded.processor("wild")("wild test/ant/0.png")["image"]) == plain(expected["image"])


def brighter(batch):
    return batch | {"image": batch["image"] + 100 + torch.rand(len(batch["index"]), 1, 1, 1)}


def negated(batch):
    return batch | {"image": -batch["image"]}


def test_each_module_keeps_its_own_transforms_on_any_worker_count():
    def served(workers):
        data = animals({"transform": brighter}, {"eval_transform": negated}, batch_size=5, num_workers=workers)
        return data, [*data.train_dataloader(), *data.train_dataloader()]

    data, batches = served(0)
    for batch in batches:
        levels = [LEVELS[data.classes[label]] for label in batch["label"]] + 100 * (batch["source"] == 0).numpy()
        assert batch["image"].amax((1, 2, 3)).int().tolist() == levels.tolist()
    assert plain(served(2)[1]) == plain(batches)
    assert [data.batch(f"test/{name}", [0])["image"].max() for name in ("farm", "wild")] == [30, -10]

    checkpoint = fit(data)
    with pytest.raises(ConfigError, match="In module 'farm': .* transform"):
        quiet_trainer(max_steps=2).fit(Probe(), animals(batch_size=5), ckpt_path=checkpoint)
    with pytest.raises(ConfigError, match="eval_transform"):
        load_processor(checkpoint, "wild")


def test_a_processor_runs_the_modules_transform_and_then_the_mixtures():
    data = animals(wild={"eval_transform": negated}, eval_transform=brighter)
    checkpoint = fit(data)
    with pytest.raises(ConfigError, match="mixture_transform"):
        load_processor(checkpoint, "wild", eval_transform=negated)
    processor = load_processor(checkpoint, "wild", eval_transform=negated, mixture_transform=brighter)
    assert torch.equal(processor("wild test/dog/0.png", index=2)["image"], data.batch("test/wild", [2])["image"])
    assert [step["step"] for step in processor.to_dict()["steps"]][-3:] == ["eval_transform", "mix", "eval_transform"]


def test_a_key_that_a_module_lacks_is_filled_and_marked_in_every_set(tmp_path):
    def mixture():
        tokenizer = sorted(set("".join(TEXTS)))
        spoken = SequenceDataModule(train=write_corpus("NeMo", tmp_path), tokenizer=tokenizer, labels=r"(\d)$")
        bare = SequenceDataModule(
            train="bare", val="bare val", sample_rate=spoken.dataset("train").dataset.steps_per_second()
        )
        return CombinedDataModule(modules={"spoken": spoken, "bare": bare})

    clips(Path("bare"), 2), clips(Path("bare val"), 1)
    data = mixture()
    batch = data.batch("train", [16, 0])
    own = data.modules["spoken"].batch("train", [0])
    assert batch["text"] == ["", TEXTS[0]] and batch["label"].tolist() == [-1, own["label"].item()]
    assert torch.equal(batch["tokens"][1], own["tokens"][0]) and batch["tokens_length"][0] == 0
    assert {key for key in batch if key.endswith("_present")} >= {"text_present", "label_present", "tokens_present"}
    assert all(batch[key].tolist() == [False, True] for key in batch if key.endswith("_present"))
    for other in (data.batch("train", [0]), data.batch("val", [0]), mixture().batch("val", [0])):
        assert other.keys() == batch.keys()
    assert data.preview(batch)


def test_modules_that_do_not_fit_are_both_named():
    clips(Path("slow"), 2)
    soundfile.write(write_files(Path("fast"), {"x.txt": ""}) / "a.wav", np.zeros(9), 16000)
    write_files(Path("large"), {"cat/0.png": encoded(np.zeros((6, 6, 3), np.uint8))})
    cats = partial(pictures, "small", "cat")
    for first, second, message in [
        (SequenceDataModule(train="slow"), SequenceDataModule(train="fast"), "'a' has .*8000.*'b' has .*16000"),
        (SequenceDataModule(train="slow"), SequenceDataModule(val="fast"), "'a' has .*8000.*'b' has .*16000"),
        (SequenceDataModule(train="slow"), SequenceDataModule(train="slow", pad_value=1), "padding of 'input'"),
        (cats(), ImageDataModule(train="large"), r"shape of 'image': module 'a' has \[3, 4, 4\].*'b' has \[3, 6, 6\]"),
        (cats(), ImageDataModule(train="small", dtype="uint8"), "'a' has float32 .*'b' has uint8"),
    ]:
        with pytest.raises(ConfigError, match=message):
            CombinedDataModule(modules={"a": first, "b": second}).setup()


@pytest.mark.parametrize("options", [{"channels_last": True}, {"dtype": "bfloat16"}, {"dtype": "uint8"}])
def test_joining_keeps_types_and_memory_formats(options):
    modules = [ImageDataModule(train=folders(name, name), **options) for name in ("ant", "owl")]
    joined = CombinedDataModule(modules=modules).batch("train", [2, 0])["image"]
    own = torch.cat([module.batch("train", [0])["image"] for module in modules[::-1]])
    assert torch.equal(joined, own) and (joined.dtype, joined.stride()) == (own.dtype, own.stride())


class Tones(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        assert not getattr(self, "needs_worker", False) or torch.utils.data.get_worker_info()
        return {"input": torch.rand(3 + index, 1) + 1, "input_length": 3 + index}


def test_a_wrapped_dataset_is_a_module_and_stays_in_the_workers():
    def served(workers):
        tones = Tones()
        tones.needs_worker = workers > 0
        fields = {"length": 3 + np.arange(5)}
        own = DatasetDataModule(train=tones, collate_fn=pad_collate, fields=fields, num_workers=workers)
        modules = {"own": own, "stored": SequenceDataModule(train="clips")}
        data = CombinedDataModule(modules=modules, mix=[1, 1], bucket=True, batch_size=4, num_workers=workers)
        return list(data.train_dataloader())

    clips(Path("clips"), 5)
    batches = served(0)
    for batch in batches:
        for row in np.flatnonzero(batch["source"] == 0):
            assert (batch["input"][row] >= 1).sum() == batch["input_length"][row] == 3 + batch["index"][row]
    assert plain(served(2)) == plain(batches)


def test_a_wrapped_datasets_tuples_are_named_by_as_tuple():
    def mixture(**options):
        own = DatasetDataModule(train=TensorDataset(torch.full((2, 3, 4, 4), 7.0), torch.tensor([0, 0])), num_workers=0)
        return CombinedDataModule(modules=[own, pictures("cats", "cat")], shuffle=False, num_workers=0, **options)

    with pytest.raises(ConfigError, match=r"tuples of 2.*as_tuple=\['image', 'label'\]"):
        mixture().setup()
    ((image, label),) = mixture(as_tuple=["image", "label"]).train_dataloader()
    assert image.amax((1, 2, 3)).tolist() == [7, 7, 20, 20] and label.tolist() == [0] * 4


def test_a_rebuilt_module_asks_for_its_transform_only_to_train(databases):
    def mixture():
        own = ImageDataModule(train=databases[5], transform=lambda batch: batch)
        return CombinedDataModule(modules=[own, ImageDataModule(train=databases[11])], num_workers=0)

    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Probe(), mixture())
    trainer.save_checkpoint("mixed.ckpt")
    rebuilt = CombinedDataModule.load_from_checkpoint("mixed.ckpt")
    assert len(rebuilt.dataset("train")) == 16
    with pytest.raises(ConfigError, match="In module 0: The checkpoint was made with transform"):
        rebuilt.train_dataloader()
    assert len(CombinedDataModule.load_from_checkpoint("mixed.ckpt", modules=mixture().modules).dataset("train")) == 16


class Named(list):
    def __init__(self, classes, key):
        super().__init__({"image": torch.zeros(1), key: number} for number in range(len(classes)))
        self.classes = classes


@pytest.mark.parametrize(("key", "refusal"), [("target", "only the key 'label'"), ("source", "another name")])
def test_wrapped_keys_that_would_lose_their_meaning_are_refused(key, refusal):
    modules = [DatasetDataModule(train=Named(classes, key)) for classes in (["cat", "dog"], ["dog", "fox"])]
    with pytest.raises(ConfigError, match=refusal):
        CombinedDataModule(modules=modules, num_workers=0).setup()


def test_a_wrapped_dataset_cannot_be_rebuilt():
    data = CombinedDataModule(
        modules={"pets": DatasetDataModule(train=TensorDataset(torch.zeros(2, 1)))}, num_workers=0
    )
    checkpoint = {"CombinedDataModule": data.state_dict()}
    with pytest.raises(ConfigError, match="cannot hold the train of module 'pets'"):
        rebuilt_modules(checkpoint)
