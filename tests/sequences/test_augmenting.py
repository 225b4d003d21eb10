"""Noise, reverberation, SpecAugment and users' functions on the sample stage."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch

from feedline import ConfigError, DataError, WholeSample
from feedline.datamodules import AddNoise, Feature, LogMel, Reverb, SequenceDataModule, SpecAugment
from feedline.testing.probe import Probe, plain, quiet_trainer
from support.corpora import whole, write_corpus
from support.speech import noises

LENGTHS = [4000, 900, 6000, 3000]
CLEAN = [Feature("set", ".wav")]


@pytest.fixture(autouse=True)
def clips():
    return noises("set", LENGTHS)


def module(augment, **options):
    return SequenceDataModule(**{"train": "set", "augment": augment, "num_workers": 0} | options)


def augmented(data, pass_number=0):
    return data.batch("train", range(len(data.dataset("train"))), augment=True, pass_number=pass_number)


def decibels(batch):
    noise = (batch["input"] - batch["output"]).double()
    return 10 * (batch["output"].double().square().sum((1, 2)) / noise.square().sum((1, 2))).log10()


def write_response(path, rate=16_000, length=700):
    """Of two channels. The largest sample is not the largest in size."""
    response = np.random.default_rng(0).normal(size=(length, 2)) * np.exp(-np.arange(length) / 150)[:, None] / 10
    response[30, 0], response[45, 0] = 0.6, -0.8
    soundfile.write(path, response, rate, "FLOAT")
    return response[:, 0]


@pytest.mark.parametrize(("lengths", "rate"), [([20_000], 16_000), ([500, 700], 8000), ([3], 44_100)])
def test_noise_reaches_its_ratio_and_leaves_targets_and_padding_alone(lengths, rate):
    noises("noise", lengths, rate, seed=1)
    data = module(AddNoise("noise", snr=(7, 7), p=1), outputs=CLEAN)
    batch, clean = augmented(data), whole(data)
    assert (decibels(batch) - 7).abs().max() < 0.001
    assert torch.equal(batch["output"], clean["input"]) and not batch["input"][~batch["input_mask"]].any()
    assert (batch["input"] != batch["output"])[batch["input_mask"]].float().mean() > 0.99


def test_ratios_and_chances_are_drawn_for_each_sample():
    noises("noise", [9000], seed=1)
    data = module(AddNoise("noise", snr=(0, 10), p=0.25), outputs=CLEAN)
    drawn = decibels(data.batch("train", [1] * 400, augment=True))
    noisy = drawn[drawn.isfinite()]
    assert 70 < len(noisy) < 130 and 0 <= noisy.min() < 1 and 9 < noisy.max() <= 10


@pytest.mark.parametrize("pack", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_noise_is_a_resampled_part_of_a_long_recording_in_an_archive(pack):
    [stored] = noises("noise", [8000 * 45], 8000, seed=1)
    data = module(AddNoise(shutil.make_archive("noise", "zip", "noise"), p=1), outputs=CLEAN, pack=pack)
    batch, resampled = augmented(data), soxr.resample(stored, 8000, 16_000)
    added = (batch["input"] - batch["output"])[1, :900, 0].numpy()
    start = np.correlate(resampled, added).argmax()
    assert np.corrcoef(added, resampled[start : start + 900])[0, 1] > 0.9999


@pytest.mark.parametrize("layout", ["Kaldi segments", "shards", "Parquet"])
def test_any_corpus_is_a_source_of_noise(layout, tmp_path):
    data = module(AddNoise(write_corpus(layout, tmp_path / "noise"), snr=3, p=1), outputs=CLEAN)
    assert (decibels(augmented(data)) - 3).abs().max() < 0.001


@pytest.mark.parametrize("length", [50, 700, 9000])
def test_reverberation_is_a_convolution_shifted_back_at_the_same_power(clips, length):
    response = write_response("room.wav", length=length)
    batch = augmented(module(Reverb("room.wav", p=1), outputs=CLEAN))
    for row, clip in enumerate(clips):
        expected = np.convolve(clip, response)[30 : 30 + len(clip)]
        expected *= np.linalg.norm(clip) / np.linalg.norm(expected)
        np.testing.assert_allclose(batch["input"][row, : len(clip), 0], expected, atol=1e-6)
        assert np.array_equal(batch["output"][row, : len(clip), 0], clip)


def test_an_inverted_response_moves_no_sound(clips):
    response = np.zeros(1000)
    response[[30, 900]] = -0.8, 0.1
    soundfile.write("room.wav", response, 16_000, "FLOAT")
    batch = augmented(module(Reverb("room.wav", p=1), outputs=CLEAN))
    for heard, clean in zip(batch["input"], batch["output"], strict=True):
        assert torch.cosine_similarity(heard, clean, dim=0) < -0.95


def test_silence_stays_finite(clips):
    soundfile.write("silence.wav", np.zeros(500), 16_000)
    data = module([Reverb("silence.wav", p=1), AddNoise("silence.wav", p=1)])
    assert torch.equal(augmented(data)["input"], whole(data)["input"])
    assert not augmented(module([Reverb("set", p=1), AddNoise("set", p=1)], train="silence.wav"))["input"].any()


def test_a_bad_source_is_named_in_setup_or_skipped():
    with pytest.raises(DataError, match="AddNoise cannot read its source.*nowhere"):
        module(AddNoise("nowhere")).setup()
    noises("noise", [9000], seed=1)
    Path("noise/cut.wav").write_bytes(b"RIFF")
    with pytest.raises(DataError, match="on_error='skip'.*cut.wav"):
        module(AddNoise("noise")).setup()
    with pytest.raises(DataError, match="AddNoise cannot read any of its 1 file"):
        module(AddNoise("noise/cut.wav")).setup()
    with pytest.warns(UserWarning, match="AddNoise skips 1"):
        assert decibels(augmented(module(AddNoise("noise", p=1), on_error="skip", outputs=CLEAN))).isfinite().all()


def test_masks_are_bands_of_the_mean_within_the_real_frames():
    masks = SpecAugment(frequency_width=10, time_width=3, time_share=0.2, warp=0, p=1)
    data = module(masks, frontend=LogMel(), pad_value=9)
    clean, widths = whole(data), []
    for number in range(10):
        batch = augmented(data, number)
        assert (batch["input"][~batch["input_mask"]] == 9).all()
        for row, length in enumerate(batch["input_length"]):
            before, after = clean["input"][row, :length], batch["input"][row, :length]
            changed = before != after
            bins, frames = changed.all(0), changed.all(1)
            assert torch.equal(changed, bins[None] | frames[:, None]) and after[changed].allclose(before.mean())
            assert bins.sum() <= 20 and frames.sum() <= 0.2 * length
            widths.append([bins.sum(), frames.sum()])
    assert (torch.tensor(widths).float().mean(0) > torch.tensor([7, 1])).all()


def test_the_warp_moves_one_point_unless_there_are_targets():
    warp = SpecAugment(frequency_masks=0, time_masks=0, warp=5, p=1)
    Path("ramp").mkdir()
    np.save("ramp/a.npy", np.arange(40.0)[:, None].repeat(2, 1))
    options = {"train": ["a"], "inputs": [Feature("ramp", ".npy", 2)]}
    warped = module(warp, **options).batch("train", [0] * 50, augment=True)["input"][..., 0]
    shifts = warped - torch.arange(40)
    assert (warped.diff() > 0).all() and not shifts[:, [0, -1]].any() and 4 < shifts.abs().max() <= 5
    aligned = module(warp, **options, outputs=options["inputs"]).batch("train", [0] * 50, augment=True)
    assert torch.equal(aligned["input"], aligned["output"])


def test_functions_get_the_waveform_or_after_spec_augment_the_features():
    def louder(samples, sample_rate):
        assert samples.ndim == 1 and sample_rate == 16_000
        return samples.mul_(2).numpy()

    data = module([louder, SpecAugment(p=0), lambda frames: frames[:2] + 1], frontend=LogMel())
    assert augmented(data)["input"].allclose(whole(data)["input"][:, :2] + np.log(4) + 1, atol=1e-5)


def test_a_function_may_choose_among_the_augmentations():
    noises("noise", [9000], seed=1)
    choices = [AddNoise("noise", snr, p=1) for snr in (0, 10)]
    data = module(lambda samples, sample_rate: choices[torch.randint(2, ())](samples, sample_rate), outputs=CLEAN)
    assert set(decibels(data.batch("train", [1] * 20, augment=True)).round().tolist()) == {0, 10}


def test_a_whole_sample_changes_targets_texts_and_keys(tmp_path):
    def halved(sample):
        sides = {key: sample[key][::2] for key in ("input", "output")}
        return sample | sides | {"text": "a", "rate": sample["sample_rate"]}

    source = write_corpus("audiofolder", tmp_path / "said")
    data = module(WholeSample(halved), train=source, outputs=[Feature(source, ".wav")], tokenizer="characters")
    batch, clean = augmented(data), whole(data)
    assert torch.equal(batch["output"], clean["input"][:, ::2]) and next(iter(batch)) == "index"
    assert batch.keys() - clean.keys() == {"rate"} and batch["rate"].unique() == 8000
    assert batch["tokens"].unique().tolist() == [data.characters.index("a")]


def test_evaluation_draws_by_the_sample_alone():
    noises("noise", [9000], seed=1)
    data = module(None, eval_augment=AddNoise("noise", p=1), outputs=CLEAN)
    batch = whole(data)
    assert decibels(batch).isfinite().all() and decibels(augmented(data)).isinf().all()
    assert torch.equal(data.batch("train", [2])["input"][0], batch["input"][2])


@pytest.mark.parametrize(
    ("augment", "options", "message"),
    [
        (SpecAugment(), {}, "Set frontend"),
        (partial(torch.roll, shifts=100), {"outputs": CLEAN}, "moves the input in time"),
        (lambda samples: samples.flip(0), {"outputs": CLEAN}, "moves the input in time"),
        (lambda samples: samples[1:], {"outputs": CLEAN}, "leave the output behind"),
        (lambda samples: samples.repeat(2), {"max_batch_seconds": 9}, "budget"),
        (lambda samples: samples[None], {}, "time first"),
        (lambda samples: samples / 0, {}, "NaN or infinite"),
        (lambda samples: samples.short(), {}, "Return floats"),
        (lambda samples: None, {}, "returned a NoneType"),
        (None, {"short": "repeat"}, "Set crop"),
    ],
)
def test_misuse_is_refused_in_setup(augment, options, message):
    with pytest.raises(ConfigError, match=message):
        module(augment, **options).setup()


@pytest.mark.parametrize(
    "change", [lambda x: -x, lambda x: x + x.roll(1), lambda x: x + torch.randn_like(x), torch.zeros_like]
)
def test_gains_filters_and_noise_are_allowed_beside_targets(change):
    batch = augmented(module(change, outputs=CLEAN))
    assert not torch.equal(batch["input"], batch["output"])


@pytest.mark.parametrize(
    "make",
    [partial(AddNoise, "set", (20, 10)), partial(Reverb, "set", 2), partial(Reverb, 3), partial(SpecAugment, warp=-1)],
)
def test_bad_arguments(make):
    with pytest.raises(ConfigError):
        make()


@pytest.mark.parametrize("pack", [True, False])
def test_short_samples_are_repeated_in_training(clips, pack):
    data = module(None, crop=3500, short="repeat", outputs=CLEAN, pack=pack, max_batch_steps=7000)
    batch = augmented(data)
    assert batch["input_mask"].all() and torch.equal(batch["input"], batch["output"])
    assert np.array_equal(batch["input"][1, :, 0], np.tile(clips[1], 4)[:3500])
    assert whole(data)["input_length"].tolist() == LENGTHS
    assert [len(each["index"]) for each in data.train_dataloader()] == [2, 2]


def recipe(**options):
    augment = [Reverb("room.wav"), AddNoise("noise"), SpecAugment(warp=3)]
    return module(augment, frontend=LogMel(normalize="global"), speeds=(0.9, 1, 1.1), max_batch_seconds=0.6, **options)


@pytest.fixture
def sounds():
    noises("noise", [9000, 1000], 8000, seed=1)
    write_response("room.wav")


def test_packs_threads_and_pickling_change_nothing(sounds):
    data = recipe(pack=False)
    expected = plain(augmented(data))
    assert plain(augmented(recipe(pack=True))) == expected
    assert data.dataset("train").dataset.thread_safe
    with ThreadPoolExecutor(1) as threads:
        assert plain(threads.submit(augmented, data).result()) == expected
    data.open_splits.opened["train"] = pickle.loads(pickle.dumps(data.dataset("train")))
    assert plain(augmented(data)) == expected


def test_a_resume_without_its_augment_is_refused():
    trained = module([SpecAugment()], frontend=LogMel())
    resumed = SequenceDataModule(train="set", frontend=LogMel(), num_workers=0)
    with pytest.warns(UserWarning, match="made with augment"):
        resumed.load_state_dict(trained.state_dict())
    with pytest.raises(ConfigError, match="Pass that again, or augment=None"):
        resumed.train_dataloader()


def test_a_run_resumes_exactly_on_another_worker_count(sounds):
    def fit(steps, workers, checkpoint=None):
        trainer, probe = quiet_trainer(max_steps=steps), Probe()
        trainer.fit(probe, recipe(num_workers=workers), ckpt_path=checkpoint)
        trainer.save_checkpoint("saved.ckpt")
        return probe.trained

    expected = fit(9, 0)
    assert fit(4, 2) + fit(9, 1, "saved.ckpt") == expected and len(expected) == 9
