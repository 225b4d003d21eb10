"""The front end, against kaldi-native-fbank and transformers."""

from pathlib import Path

import kaldi_native_fbank
import numpy as np
import pytest
import soundfile
import torch

from feedline import ConfigError
from feedline.datamodules import Feature, LogMel, SequenceDataModule
from feedline.testing.probe import Probe, quiet_trainer
from support.corpora import whole
from support.speech import noises


def kaldi(samples, rate, bins=80, snip_edges=True, top_hz=0, scale=1):
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.samp_freq, options.frame_opts.snip_edges = 0, rate, snip_edges
    options.mel_opts.num_bins, options.mel_opts.high_freq = bins, top_hz
    fbank = kaldi_native_fbank.OnlineFbank(options)
    fbank.accept_waveform(rate, (samples * scale).tolist())
    fbank.input_finished()
    return np.array([fbank.get_frame(number) for number in range(fbank.num_frames_ready)])


def whisper(samples, bins=80):
    from transformers import WhisperFeatureExtractor

    options = {"truncation": False, "padding": "longest"} if len(samples) > 480_000 else {}
    return WhisperFeatureExtractor(bins)(samples, sampling_rate=16_000, **options).input_features[0].T


def real_frames(batch):
    return [values[:length].numpy() for values, length in zip(batch["input"], batch["input_length"], strict=True)]


@pytest.mark.parametrize(
    ("rate", "options"),
    [
        (16_000, {}),
        (16_000, {"snip_edges": False, "top_hz": 7600}),
        (8000, {"bins": 23, "scale": 32768}),
        (22_050, {"snip_edges": False}),
        (48_000, {"bins": 128}),
    ],
)
def test_kaldis_features(rate, options):
    clips = noises("set", [rate // 40, rate // 40 + rate // 100 - 1, rate // 9, 3 * rate], rate)
    batch = whole(SequenceDataModule(train="set", frontend=LogMel(**options), pad_value=-7))
    for found, clip in zip(real_frames(batch), clips, strict=True):
        np.testing.assert_allclose(found, kaldi(clip, rate, **options), atol=1e-3)
    assert batch["input_mask"].sum(1).tolist() == batch["input_length"].tolist()
    assert (batch["input"][~batch["input_mask"]] == -7).all()


@pytest.mark.parametrize("frontend", [LogMel(), LogMel(snip_edges=False), LogMel(style="whisper")])
def test_sound_shorter_than_a_frame_gets_one(frontend):
    noises("set", [1, 50])
    batch = whole(SequenceDataModule(train="set", frontend=frontend))
    assert batch["input_length"].tolist() == [1, 1] and batch["input"].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("bins", [80, 128])
def test_whispers_features_with_their_padding(bins):
    lengths = [100, 16_000, 16_001, 479_500, 479_990, 480_000, 500_100]
    clips = noises("set", lengths)
    with pytest.warns(UserWarning, match="1 sample.* Set max_length=480000"):
        data = SequenceDataModule(train="set", frontend=LogMel(bins, "whisper"))
        together = whole(data)
    assert together["input_length"].tolist() == [1, 100, 101, 2997, 3000, 3000, 3125]
    for row, clip in enumerate(clips):
        alone = data.batch("train", [row])["input"][0]
        np.testing.assert_allclose(alone, whisper(clip, bins), atol=1e-4)
        assert torch.equal(together["input"][row, : len(alone)], alone)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["LibriSpeech", "LJSpeech-1.1", "common_voice/en/clips"])
def test_real_corpora(real_data, source):
    common = {"train": real_data / "speech-corpora" / source, "splits": {"train": None}}
    data = SequenceDataModule(**common)
    sound = real_frames(whole(data))
    rate = data.dataset("train").dataset.steps_per_second()
    for found, clip in zip(real_frames(whole(SequenceDataModule(**common, frontend=LogMel()))), sound, strict=True):
        # In a bin far below the frame's loudest, float32's rounding shows in either program.
        expected = kaldi(clip[:, 0], rate)
        is_audible = expected > expected.max(1, keepdims=True) - np.log(1e7)
        assert abs(found - expected)[is_audible].max() < 1e-3 and abs(found - expected).max() < 3e-3
    sound = real_frames(whole(SequenceDataModule(**common, sample_rate=16_000)))
    features = whole(SequenceDataModule(**common, frontend=LogMel(style="whisper")))["input"]
    for found, clip in zip(features, sound, strict=True):
        np.testing.assert_allclose(found, whisper(clip[:, 0]), atol=1e-3)


@pytest.mark.parametrize("normalize", [None, "utterance", "global"])
def test_normalising_and_statistics_follow_the_features(normalize):
    clips = noises("set", [4000, 900, 6000])
    expected = [kaldi(clip, 16_000) for clip in clips]
    data = SequenceDataModule(train="set", frontend=LogMel(normalize=normalize))
    together = np.concatenate(expected)
    np.testing.assert_allclose(data.statistics()["input_mean"], together.mean(0), atol=1e-4)
    np.testing.assert_allclose(data.statistics()["input_std"], together.std(0), atol=1e-4)
    for row, (found, frames) in enumerate(zip(real_frames(whole(data)), expected, strict=True)):
        if normalize:
            measured = frames if normalize == "utterance" else together
            frames = (frames - measured.mean(0)) / measured.std(0)
        np.testing.assert_allclose(found, frames, atol=2e-3)
        assert np.array_equal(data.batch("train", [row])["input"][0], found)
    assert set(data.preview(whole(data))) == {"input"}


def test_arguments_count_samples_and_outputs_stay_sound():
    clips = noises("set", [4000, 900, 6000])
    options = {"frontend": LogMel(), "outputs": [Feature("set", ".wav")], "crop": 2000, "max_batch_seconds": 0.25}
    data = SequenceDataModule(train="set", num_workers=0, **options)
    assert data.lengths("train").tolist() == [4000, 900, 6000]
    for batch in data.train_dataloader():
        assert batch["output"].numel() <= 4000
        for row, (index, start) in enumerate(zip(batch["index"], batch["start"], strict=True)):
            window = clips[index][start : start + 2000]
            assert np.array_equal(batch["output"][row, : len(window), 0], window)
            np.testing.assert_allclose(real_frames(batch)[row], kaldi(window, 16_000), atol=1e-3)


def test_a_budget_counts_whispers_padding():
    noises("set", [800] * 5)
    data = SequenceDataModule(train="set", val="set", frontend=LogMel(style="whisper"), max_batch_seconds=70)
    with pytest.warns(UserWarning, match="same"):
        assert len(data.train_dataloader()) == len(data.val_dataloader()) == 3


def test_a_checkpoint_brings_its_front_end_and_statistics():
    noises("set", [4000, 900, 6000])
    noises("other", [5000], seed=1)
    data = SequenceDataModule(train="set", test="other", frontend=LogMel(40, normalize="global"), num_workers=0)
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Probe(), data)
    trainer.save_checkpoint("saved.ckpt")
    expected, checkpoint = whole(data, "test")["input"], torch.load("saved.ckpt", weights_only=True)
    Path("set").rename("gone")
    assert torch.equal(whole(SequenceDataModule.load_from_checkpoint("saved.ckpt"), "test")["input"], expected)
    bare = SequenceDataModule(test="other")
    bare.follow_checkpoint(checkpoint)
    assert torch.equal(whole(bare, "test")["input"], expected)
    with pytest.raises(ConfigError, match="frontend was"):
        SequenceDataModule(test="other", frontend=LogMel()).follow_checkpoint(checkpoint)
    del checkpoint["SequenceDataModule"]["settings"]["frontend"]
    with pytest.raises(ConfigError, match="frontend was None"):
        SequenceDataModule(test="other", frontend=LogMel()).follow_checkpoint(checkpoint)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frontend": {"bins": 0}}, "at least 1"),
        ({"frontend": {"mels": 80}}, "no LogMel"),
        ({"frontend": abs}, "takes LogMel"),
        ({"frontend": {"style": "whisper", "normalize": "global"}}, "takes only bins"),
        ({"frontend": {"style": "whisper"}, "sample_rate": 8000}, "Leave sample_rate out"),
        ({"frontend": {"top_hz": 7600}, "mono": True}, "ends at 4000"),
        ({"frontend": {}}, "Set mono=True"),
        ({"frontend": {}, "inputs": [Feature("set", ".npy")]}, "one audio Feature"),
    ],
)
def test_refusals(options, message):
    Path("set").mkdir()
    soundfile.write("set/a.wav", np.zeros((800, 2)), 8000)
    with pytest.raises(ConfigError, match=message):
        SequenceDataModule(train="set", **options).setup()
