"""Every route gives the host kernels' batches, bit for bit."""

import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch

from feedline import ConfigError, Ragged
from feedline.datamodules import EpisodeDataModule, ImageDataModule, LMDBDataModule
from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.delivery.device import Memory, device_at
from feedline.delivery.tensors import map_tensors
from feedline.sampling.ranks import Ranks
from feedline.testing import plain
from feedline.testing.probe import quiet_trainer
from support.episodes import save_npy, write_root
from support.lmdbs import image_file, random_images, write_datums, write_entries
from support.training import Recorder

on_cuda = pytest.mark.cuda
ROUTES = [("cpu", True), pytest.param("cuda", True, marks=on_cuda), pytest.param("cuda", False, marks=on_cuda)]
DEVICES = ["cpu", pytest.param("cuda", marks=on_cuda)]
AUGMENTED = {"mean": [120.3, 99.1, 7.7], "std": [63.1, 58.3, 71.7], "pad": 3, "crop": (8, 7), "mirror": True}
IMAGE_OPTIONS = {
    "plain": {},
    "augmented": AUGMENTED | {"pad_value": 0.1, "output_order": "bgr", "scale": 1.7},
    "per pixel": AUGMENTED | {"mean": "mean.npy"},
    "float16": AUGMENTED | {"dtype": "float16", "channels_last": True, "pad_value": 0.1},
    "bfloat16": AUGMENTED | {"dtype": "bfloat16", "pad_value": 0.1},
    "uint8": {"dtype": "uint8", "pad": 2, "crop": 9, "pad_value": 7, "channels_last": True},
    "floats": AUGMENTED,
    "files": AUGMENTED | {"resize": (9, 8)},
    "text labels": {"overfit": [4, 1, 1]},
}
EPISODE_OPTIONS = {
    "hiveformer": {"instructions": "words.pkl", "max_episode_length": 2},
    "descendants": {"unit_rgb": True, "gripper_map": False, "ragged": True, "trajectories": True, "pack": False},
    "floats": {"unit_rgb": True, "rescale": (0.3, 2)},
}


def two_passes(data):
    train = data.train_dataloader()
    return [*train, *data.val_dataloader(), *train]


def check_route(kind, device, resident, **options):
    options |= {"val_fraction": 0.3, "batch_size": 4, "num_workers": 2}
    expected = two_passes(kind(**options))
    batches = two_passes(data := kind(**options, device=device, resident=resident))
    assert plain(batches) == plain(expected)
    assert {batch["index"].device.type for batch in batches} == {device}
    assert [choice.split()[0] for choice in data.residency.choices.values()] == ["resident"] * 2 * resident
    if not resident:
        return expected, batches
    split = data.dataset("train")  # what a GPU is sent when the data is not resident
    builder, job = split.dataset.device_builder(split, torch.device("cpu"), training=True), data.training_order()
    indices, draws = job.samples(next(job.steps(0)))
    assert plain(builder.finish(builder.prepare(split.stored_positions(indices), draws))) == plain(expected[0])
    return expected, batches


@pytest.mark.parametrize(("device", "resident"), ROUTES)
@pytest.mark.parametrize("case", IMAGE_OPTIONS)
@pytest.mark.sampled(4)
def test_images(case, device, resident, tmp_path):
    images = random_images(30, (3, 10, 9))
    np.save("mean.npy", images.mean(0))
    if case == "text labels":
        entries = {b"image-%09d" % (n + 1): image_file(image) for n, image in enumerate(images)}
        entries |= {b"label-%09d" % (n + 1): b"word %d" % n for n in range(30)}
        write_entries(tmp_path / "lmdb", entries | {b"num-samples": b"30"})
    else:
        records = {"floats": images / np.float32(3), "files": [image_file(i[:, n % 3 :]) for n, i in enumerate(images)]}
        write_datums(tmp_path / "lmdb", records.get(case, images))
    expected, batches = check_route(LMDBDataModule, device, resident, train=tmp_path / "lmdb", **IMAGE_OPTIONS[case])
    assert batches[0]["image"].stride() == expected[0]["image"].stride()


@pytest.mark.parametrize(("device", "resident"), ROUTES)
def test_images_keep_their_stored_columns(device, resident, tmp_path):
    for number, image in enumerate(random_images(20, (3, 10, 9))):
        (tmp_path / f"{number}.png").write_bytes(image_file(image))
    rows = [f"{number}.png,class {number % 2},{number * 3},camera {number}\n" for number in range(20)]
    (tmp_path / "table.csv").write_text("image,label,lines,camera\n" + "".join(rows))
    columns = {"lines": "lines", "camera": "camera"}
    _, batches = check_route(ImageDataModule, device, resident, train=tmp_path / "table.csv", columns=columns)
    for batch in batches:
        assert batch["lines"].tolist() == (3 * batch["index"]).tolist()
        assert batch["camera"] == [f"camera {number}" for number in batch["index"].tolist()]


@pytest.mark.parametrize(("device", "resident"), ROUTES)
@pytest.mark.parametrize("case", EPISODE_OPTIONS)
@pytest.mark.sampled(2)
def test_episodes(case, device, resident, tmp_path):
    episodes = write_root(tmp_path, [3, 1, 2] * 3, size=(9, 14 if case == "hiveformer" else 32))
    if case == "floats":
        episodes[1][1][0][:, 0] *= 0.3
        save_npy(tmp_path / "task+0/ep1.npy", episodes[1])
    with open("words.pkl", "wb") as file:
        pickle.dump({"task": {0: torch.randn(3, 5, 4)}}, file)
    check_route(EpisodeDataModule, device, resident, train=tmp_path, **EPISODE_OPTIONS[case])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_rounds_the_float32_batch(tmp_path, dtype):
    options = AUGMENTED | {"train": write_datums(tmp_path / "lmdb", random_images(5)), "pad_value": 0.1}
    full, half = (LMDBDataModule(**options, dtype=each).batch("train", range(5), True) for each in ("float32", dtype))
    assert plain(half["image"]) == plain(full["image"].to(getattr(torch, dtype)))


@pytest.mark.parametrize("accelerator", DEVICES)
@pytest.mark.parametrize("first", [True, False])
def test_a_checkpoint_resumes_under_the_other_route(tmp_path, accelerator, first):
    path = write_datums(tmp_path / "lmdb", random_images(22))

    def fit(resident, steps, checkpoint=None):
        data = LMDBDataModule(train=path, pad=2, crop=8, mirror=True, batch_size=4, val_fraction=0.2, resident=resident)
        trainer = quiet_trainer(max_steps=steps, accelerator=accelerator, devices=1)
        trainer.fit(model := Recorder(), data, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return model.seen

    assert fit(first, 3) + fit(not first, 12, "last.ckpt") == fit(False, 12)


def test_resident_batches_can_be_changed_and_transformed(tmp_path):
    def add_noise(batch, generator):
        return batch | {"image": batch["image"].add_(torch.rand(1, generator=generator))}

    options = {"train": write_datums(tmp_path / "lmdb", random_images(9)), "transform": add_noise, "batch_size": 2}
    batches = [list(LMDBDataModule(**options, resident=resident).train_dataloader()) for resident in (True, False)]
    assert plain(batches[0]) == plain(batches[1])
    loss = (batches[0][0]["image"] * torch.ones(1, requires_grad=True)).sum()
    batches[0][1]["image"].zero_()
    loss.backward()
    assert plain(batches[0][0]) == plain(batches[1][0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("too large", "it needs 0.6 MB, and may take 0.[14] MB of the 0.4 MB that are free"),
        ("one odd size", "its images have several sizes, such as 32x32 and 31x32"),
        ("random boxes", "random_resized_crop"),
    ],
)
def test_what_cannot_be_resident_says_why(tmp_path, monkeypatch, case, reason, device):
    images = list(random_images(200, (3, 32, 32)))
    if case == "one odd size":
        images[1] = images[1][:, 1:]
    if case == "too large":
        monkeypatch.setattr(type(device_at(torch.device(device))), "memory", lambda _: Memory(*[400_000] * 3))
    options = {
        "train": write_datums(tmp_path / "lmdb", images),
        "crop": 30,
        "random_resized_crop": case == "random boxes",
    }
    with pytest.raises(ConfigError, match=f"'train' cannot be kept on {device}.*: {reason}"):
        next(iter(LMDBDataModule(**options, resident=True, device=device).train_dataloader()))
    batches = list((data := LMDBDataModule(**options, device=device)).train_dataloader())
    assert plain(batches) == plain(list(LMDBDataModule(**options).train_dataloader()))
    assert [choice[:16] for choice in data.residency.choices.values()] == ["streamed to cuda"] * (device == "cuda")


def test_batches_built_ahead_do_not_inherit_inference_mode(tmp_path):
    data = LMDBDataModule(train=write_datums(tmp_path / "lmdb", random_images(9)), batch_size=2, resident=True)
    batches = iter(data.train_dataloader())
    with torch.inference_mode():
        next(batches)
    assert not next(batches)["image"].is_inference()


def test_dense_tensors_are_found_in_any_nesting():
    one, sparse = torch.ones(1), torch.eye(2).to_sparse()
    moved = map_tensors(torch.neg, OrderedDict(a=("name", one), b=Ranks(one, [one]), c=sparse, d=Ragged(one, [1])))
    assert (moved["a"], moved["b"].world_size, moved["d"].values) == (("name", -one), [-one], -one)
    assert moved["c"] is sparse and isinstance(moved, OrderedDict)


@pytest.mark.parametrize("device", DEVICES)
def test_a_dataset_with_its_own_build_is_never_bypassed(tmp_path, device):
    class Negated(ImageDataset):
        def build(self, indices, draws):
            return (batch := super().build(indices, draws)) | {"image": -batch["image"]}

    class Module(LMDBDataModule):
        def open_records(self, records, split):
            opened = super().open_records(records, split)
            return Negated(opened.images, opened.geometry, opened.output)

    options = {"train": write_datums(tmp_path / "lmdb", random_images(4)), "device": device}
    assert next(iter(Module(**options).train_dataloader()))["image"].max() <= 0
    with pytest.raises(ConfigError, match="cannot be resident"):
        next(iter(Module(**options, resident=True).train_dataloader()))
