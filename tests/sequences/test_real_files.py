import wave
from collections import Counter

import numpy as np
import pytest
import torch
import yaml

from feedline.cli import main
from feedline.datamodules import Feature, SequenceDataModule
from feedline.datamodules.sequences.label_files import NamedLabels
from feedline.layouts.classes import Classes
from feedline.util.texts import FlatTexts


def test_arctic(real_data):
    folder = real_data / "speech/arctic"
    inputs = [Feature(folder / "mfbsp", ".mfbsp", 80, 160), Feature(folder / "f0", ".f0", 1, 160)]
    lists = {split: folder / f"list/{split}.lst" for split in ("train", "val")}
    data = SequenceDataModule(**lists, inputs=inputs, outputs=[Feature(folder / "wav32k", ".wav")])
    samples = {sample["name"]: sample for split in lists for sample in data.dataset(split)}
    assert len(samples) == 8 and (samples["arctic_a0002"]["input"].shape, samples["arctic_a0002"]["output"].shape) == (
        (749, 81),
        (119_840, 1),
    )
    for name, sample in samples.items():
        frames = len(sample["input"])
        parts = [
            np.fromfile(folder / f"{kind}/{name}.{kind}", "<f4").reshape(-1, dim)[:frames]
            for kind, dim in (("mfbsp", 80), ("f0", 1))
        ]
        with wave.open(str(folder / f"wav32k/{name}.wav")) as file:
            audio = np.frombuffer(file.readframes(frames * 160), "<i2") / 32768
        assert np.array_equal(sample["input"], np.hstack(parts)) and np.array_equal(sample["output"][:, 0], audio)
    assert SequenceDataModule(test=real_data / "speech/flac").lengths("test") / 16_000 == pytest.approx(
        [13.92], abs=0.01
    )


def test_the_asvspoof_protocol(real_data):
    folder = real_data / "speech/asvspoof2019_LA"
    names = (folder / "scp/train.lst").read_text().split()
    labels = NamedLabels(folder / "protocol.txt", set(names), str, None, Classes())
    assert Counter(labels.column_for(FlatTexts.of(names))[0].values.tolist()) == {1: 2_580, 0: 22_800}


def test_bucketing_the_spoken_digits(real_data, capsys):
    folder = real_data / "speech/fsdd/recordings"
    loader = SequenceDataModule(train=folder, bucket=True).train_dataloader()
    passes = [list(loader) for _ in range(3)]
    for batches in passes:
        masks = torch.cat([batch["input_mask"].flatten() for batch in batches])
        assert 1 - masks.float().mean() <= 0.12
    first, second = ([set(batch["name"]) for batch in batches] for batches in passes[:2])
    assert np.mean([max(len(batch & other) for other in second) / len(batch) for batch in first]) < 0.6
    assert main(["inspect", str(folder)]) == 0
    printed = capsys.readouterr().out
    assert "utterances: 900" in printed and "with bucket=True" in printed
    assert len(SequenceDataModule(**yaml.safe_load(printed)["data"]["init_args"]).dataset("val")) == 90
