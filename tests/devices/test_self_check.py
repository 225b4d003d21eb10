"""A device route that gives other batches than the host, or fails, is left for the host's with one warning."""

import numpy as np
import pytest
import torch

from feedline import DataError
from feedline.cli import main
from feedline.datamodules import DatasetDataModule, LMDBDataModule
from feedline.datamodules.images.batches.on_device import ImageBuilder
from feedline.delivery.device import Gpu
from feedline.errors import DeviceWarning
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support.lmdbs import random_images, write_datums

on_cuda = pytest.mark.cuda
ROUTES = [("cpu", True), *(pytest.param("cuda", resident, marks=on_cuda) for resident in (True, False, "auto"))]


def off_by_a_bit(batch):
    return batch | {"image": torch.nextafter(batch["image"], batch["image"] + 1)}


def refuses(batch):
    raise RuntimeError("no kernel image")


FAULTS = {
    "values": (off_by_a_bit, r"batch\['image'\] differs in [\d,]+ of [\d,]+ values"),
    "type": (lambda batch: batch | {"label": batch["label"].int()}, r"batch\['label'\] is torch.int32"),
    "keys": (lambda batch: {"index": batch["index"]}, "has the keys"),
    "error": (refuses, r"raised RuntimeError\('no kernel image'\) at test_self_check.py"),
}


@pytest.fixture
def options(tmp_path):
    path = write_datums(tmp_path / "lmdb", random_images(30))
    return {"train": path, "val_fraction": 0.3, "mean": 3.3, "pad": 1, "batch_size": 4, "num_workers": 2}


def spoil(monkeypatch, change, after=0, only_resident=False):
    usual, calls = ImageBuilder.finish, []

    def finish(self, parts):
        calls.append(None)
        spared = len(calls) <= after or (only_resident and "picks" not in parts)
        return usual(self, parts) if spared else change(usual(self, parts))

    monkeypatch.setattr(ImageBuilder, "finish", finish)


def trained(accelerator, data):
    quiet_trainer(accelerator=accelerator, devices=1, max_epochs=3).fit(model := Probe(), data)
    return model.trained, model.evaluated_ids, model.weight.item()


@pytest.mark.parametrize(("device", "resident"), ROUTES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_builder_is_caught_and_the_run_ends_on_the_hosts_weights(fault, device, resident, options, monkeypatch):
    expected = trained(device, LMDBDataModule(**options, device="cpu"))
    spoil(monkeypatch, FAULTS[fault][0], only_resident=resident == "auto")
    with pytest.warns(DeviceWarning, match=f"{FAULTS[fault][1]}.*feedline doctor") as caught:
        assert trained(device, data := LMDBDataModule(**options, resident=resident)) == expected
    assert sum(each.category is DeviceWarning for each in caught) == 1
    assert not any(choice.startswith("resident") for choice in data.residency.choices.values())


@on_cuda
def test_a_route_that_fails_in_mid_epoch_loses_no_batch(options, monkeypatch):
    spoil(monkeypatch, refuses, after=3)
    with pytest.warns(DeviceWarning):
        batches = list(LMDBDataModule(**options, device="cuda", resident=False).train_dataloader())
    assert plain(batches) == plain(list(LMDBDataModule(**options).train_dataloader()))
    assert all(batch["image"].is_cuda for batch in batches)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_cuda)])
def test_a_failure_to_load_is_caught_too(device, options, monkeypatch):
    monkeypatch.setattr(ImageBuilder, "load", lambda *_: refuses(None))
    with pytest.warns(DeviceWarning, match="resident route raised"):
        batches = list(LMDBDataModule(**options, device=device, resident=True).train_dataloader())
    assert plain(batches) == plain(list(LMDBDataModule(**options).train_dataloader()))


class FailsAtFive(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index == 5:
            raise LookupError("the user's own")
        return torch.tensor([index])


@on_cuda
@pytest.mark.parametrize("broken_from", [None, 0, 4])
def test_when_pinning_fails_batches_still_arrive_and_a_users_error_keeps_its_turn(broken_from, monkeypatch, recwarn):
    usual, calls, batches = Gpu.pinned_like, iter(range(99)), []
    monkeypatch.setattr(Gpu, "pinned_like", lambda *given: refuses(0) if next(calls) == broken_from else usual(*given))
    data = DatasetDataModule(test=FailsAtFive(), batch_size=1, num_workers=0, device="cuda")
    with pytest.raises(LookupError, match="the user's own"):
        batches.extend(data.test_dataloader())
    assert [(batch.item(), batch.is_cuda) for batch in batches] == [(index, True) for index in range(5)]
    assert [each.category for each in recwarn] == [DeviceWarning] * (broken_from is not None)


@pytest.mark.parametrize(("device", "resident"), ROUTES)
def test_nans_and_bad_data_are_no_fault_of_the_route(device, resident, tmp_path):
    images = list(random_images(12) / np.float32(3))
    images[0][0, 0, 0] = np.nan
    options = {"device": device, "resident": resident, "batch_size": 1}
    assert len(list(LMDBDataModule(test=write_datums(tmp_path / "nan", images), **options).test_dataloader())) == 12
    many = [*images * 20, images[0][:1], images[0]]
    with pytest.raises(DataError, match="record 240"):
        list(
            LMDBDataModule(test=write_datums(tmp_path / "bad", many), **options | {"batch_size": 32}).test_dataloader()
        )


def test_the_doctor_names_versions_devices_and_kernels(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert f"  numpy: {np.__version__}\n" in printed and "  a trial: right\n" in printed and "\nDevices\n" in printed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=on_cuda)])
def test_the_doctor_compares_each_route_for_a_config(device, options, monkeypatch, capsys):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU, the doctor checks that")
    command = ["doctor", "--config=digits", *(f"--data.{role}={options['train']}" for role in ("train", "test"))]
    command += ["--data.batch_size=4"]
    assert main([*command, "--data.as_tuple=[lable]"]) == 1 and "as_tuple names" in capsys.readouterr().err
    assert main([*command, "--data.random_resized_crop=true", "--data.crop=8"]) == 0
    assert "not possible. resident=True, but 'train' cannot" in capsys.readouterr().out
    command += ["--data.crop=8"]
    routes = ["resident", *["streamed"] * (device != "cpu")]
    assert main(command) == 0
    printed = capsys.readouterr().out
    for route in routes:
        assert f"  'train' {route} on {device}: equals the host's batch\n" in printed
    spoil(monkeypatch, off_by_a_bit)
    assert main(command) == 1
    printed = capsys.readouterr()
    assert f"  'val' resident on {device}: gave another batch" in printed.out and "route(s) failed" in printed.err
