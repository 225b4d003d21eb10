"""The example that learns speaker embeddings."""

import pytest
import torch

from feedline.datamodules import LogMel, SequenceDataModule
from feedline.examples.speakers import SpeakerEncoder, equal_error_rate
from feedline.testing.probe import quiet_trainer
from support.speech import noises


def test_the_equal_error_rate():
    angles = torch.tensor([0, 0.1, 1, 1.3])
    embeddings = torch.stack([angles.cos(), angles.sin()], 1)
    assert equal_error_rate(embeddings, torch.tensor([0, 0, 1, 1])) == 0
    assert equal_error_rate(embeddings, torch.tensor([0, 0, 0, 1])) == pytest.approx(1 / 3)
    assert equal_error_rate(embeddings, torch.zeros(4)).isnan()


def test_padding_changes_no_embedding():
    noises("set", [4000, 900])
    data, model = SequenceDataModule(train="set", frontend=LogMel(), pad_value=5), SpeakerEncoder(width=8).eval()
    torch.testing.assert_close(model(data.batch("train", [0, 1]))[1:], model(data.batch("train", [1])))


@pytest.mark.slow
def test_it_learns_to_tell_real_voices_apart(real_data):
    torch.manual_seed(0)
    data = SequenceDataModule(
        train=real_data / "speech/fsdd",
        labels=r"_([a-z]+)_",
        val_fraction=0.3,
        balance="label",
        samples_per_class=2,
        batch_size=8,
        crop=3000,
        short="repeat",
        frontend=LogMel(24, normalize="global"),
        num_workers=0,
    )
    model = SpeakerEncoder(bins=24, width=32, size=16, learning_rate=0.01)
    before = quiet_trainer().validate(model, data)[0]["val/eer"]
    quiet_trainer(max_steps=150, limit_val_batches=0).fit(model.train(), data)
    after = quiet_trainer().validate(model, data)[0]["val/eer"]
    assert after < min(0.2, before / 2), (before, after)
