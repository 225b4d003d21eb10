"""The processor of speech."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import feedline
from feedline import ConfigError, DataError
from feedline.datamodules import AddNoise, CombinedDataModule, Feature, LogMel, SequenceDataModule, SpecAugment
from feedline.testing.processors import assert_same_bits, check_processor, checkpoint_of
from support import corpora
from support.speech import noises

RELEASED = Path(__file__).parents[1] / "released/v2/checkpoints"
KEYS = ["input", "input_length", "input_mask"]


def module(**options):
    return SequenceDataModule(**{"train": "set", "num_workers": 0} | options)


def assert_gives(batch, expected, keys=KEYS):
    for key in keys:
        assert_same_bits(batch[key], expected[key], key)


def write_stereo(rate=22_050):
    Path("set").mkdir()
    for number in range(3):
        samples = np.random.default_rng(number).integers(-9000, 9000, (3000 + 500 * number, 2), np.int16)
        soundfile.write(f"set/{number:02}.wav", samples, rate)


@pytest.mark.slow
@pytest.mark.parametrize("frontend", [None, LogMel(40, normalize="global"), LogMel(style="whisper")])
def test_it_gives_evaluations_batch_where_the_data_is_gone(frontend):
    write_stereo()
    Path("set/metadata.csv").write_text("file_name,text,label\n00.wav,all,a\n01.wav,hello,b\n02.wav,oh,a\n")
    data = module(sample_rate=16_000, mono=True, frontend=frontend, tokenizer="characters", token_pad=-100)
    samples = {
        0: {"input": Path("set/00.wav"), "text": "all", "label": "a"},
        1: {"audio": soundfile.read("set/01.wav"), "text": "hello", "label": "b"},
    }
    processor = check_processor(data, samples, keys=[*KEYS, "tokens", "tokens_length", "label"], gone=["set"])
    assert processor.restore("tokens", corpora.whole(data)["tokens"]) == ["all", "hello", "oh"]
    assert processor.restore("label", [1]) == ["b"]
    described = json.loads(json.dumps(processor.to_dict()))
    assert [step["step"] for step in described["steps"]][:3] == ["decode", "average_channels", "resample"]


def test_every_form_of_sound_gives_the_same():
    write_stereo()
    data = module()
    processor, expected = data.processor(), data.batch("train", [1])
    samples, rate = soundfile.read("set/01.wav", dtype="float32")
    forms = [
        "set/01.wav",
        Path("set/01.wav").read_bytes(),
        (samples, rate),
        (torch.from_numpy(samples.T), rate),
        soundfile.read("set/01.wav", dtype="int16"),
        {"array": samples.T, "sampling_rate": rate, "path": None},
    ]
    for form in forms:
        assert_gives(processor(form), expected)


def test_sound_at_another_rate_is_resampled_as_predicting_does():
    noises("set", [4000, 900])
    noises("new", [3000], 8000)
    checkpoint, data = checkpoint_of(module()), SequenceDataModule(predict="new")
    data.follow_checkpoint(torch.load(checkpoint))
    batch = feedline.load_processor(checkpoint)("new/00.wav")
    assert_gives(batch, data.batch("predict", [0]))
    assert batch["input_length"] == 6000


def test_features_targets_and_segments():
    clips = noises("wav", [403, 250])
    frames = [np.random.default_rng(0).normal(3, 2, (len(clip) // 4 + 1, 3)) for clip in clips]
    for folder in ("mel", "voice"):
        Path(folder).mkdir()
    for number, values in enumerate(frames):
        np.save(f"mel/0{number}.npy", values.T)
        np.save(f"voice/0{number}.npy", [number, 5.0])
    inputs = [Feature("mel", ".npy", 3, 4, normalize=True), Feature("voice", ".npy", 2, 4)]
    outputs = [Feature("wav", ".wav", normalize=True)]
    data = module(train=["00", "01"], inputs=inputs, outputs=outputs, segment_length=160, pad_value=-3)
    checkpoint, expected = checkpoint_of(data), data.batch("train", range(3))
    predicting = SequenceDataModule(predict=["00"], inputs=inputs, segment_length=160, pad_value=-3)
    predicting.follow_checkpoint(torch.load(checkpoint))
    for processor in (feedline.load_processor(checkpoint), predicting.processor()):
        batch = processor({"input": ["mel/00.npy", np.array([0, 5.0])], "output": "wav/00.wav"})
        assert_gives(batch, expected, [*KEYS, "output", "output_mask", "start"])
        np.testing.assert_allclose(processor.restore("output", batch["output"])[1, :, 0], clips[0][160:320], atol=1e-6)
        np.testing.assert_allclose(processor.restore("input", batch["input"])[0, :, :3], frames[0][:40], atol=1e-5)
    with pytest.raises(DataError, match="a list with a value for each"):
        processor("mel/00.npy")
    with pytest.raises(DataError, match="disagree by more than 10%"):
        processor({"input": [frames[0], [0, 5]], "output": "wav/01.wav"})


def test_targets_at_another_rate_keep_it_under_a_checkpoint():
    noises("narrow", [2000], 8000)
    noises("wide", [4000])
    options = {"inputs": [Feature("narrow", ".wav", resolution=2)], "outputs": [Feature("wide", ".wav")]}
    trained, tested = module(train=["00"], **options), SequenceDataModule(test=["00"], **options)
    tested.follow_checkpoint(torch.load(checkpoint_of(trained)))
    expected = trained.batch("train", [0])
    assert_gives(tested.batch("test", [0]), expected, ["input", "output"])
    assert_gives(tested.processor()({"input": "narrow/00.wav", "output": "wide/00.wav"}), expected, ["input", "output"])


def test_segments_go_through_a_mixture_and_its_transform():
    def shifted(batch):
        return batch | {"input": batch["input"] + batch["index"][:, None, None] + torch.rand(())}

    noises("set", [500])
    data = CombinedDataModule(modules=[module(segment_length=200)], eval_transform=shifted)
    assert_gives(data.processor(0)("set/00.wav"), data.batch("train", range(3)), [*KEYS, "source", "start"])


@pytest.mark.parametrize("run", ["speech_librispeech", "speech_features"])
@pytest.mark.filterwarnings("ignore::UserWarning:feedline")
def test_a_released_checkpoint_says_what_it_lacks(run):
    with pytest.raises(ConfigError, match="sample rate of its sound|no statistics"):
        feedline.load_processor(RELEASED / f"{run}.ckpt")


def test_a_released_checkpoint_serves_once_it_is_told_the_rate():
    data = SequenceDataModule.load_from_checkpoint(RELEASED / "speech_librispeech.ckpt", sample_rate=8000)
    processor = data.processor()
    text = "".join(data.characters[2:])
    batch = processor({"input": (np.zeros(400), 16_000), "text": text})
    assert batch["input_length"] == 200 and processor.restore("tokens", batch["tokens"]) == [text]


def letters(text):
    return list(text.encode())


def test_a_users_own_code_is_asked_for_again(tmp_path):
    source = corpora.write_corpus("audiofolder", tmp_path / "said")
    noises("noise", [9000])
    given = {"eval_augment": [AddNoise("noise", p=1), SpecAugment(p=1)], "tokenizer": letters}
    data = module(train=source, frontend=LogMel(23), **given)
    checkpoint, expected = checkpoint_of(data), data.batch("train", [2])
    with pytest.raises(ConfigError, match="made with tokenizer"):
        feedline.load_processor(checkpoint, eval_augment=None)
    processor = feedline.load_processor(checkpoint, **given)
    sample = {"input": data.records("train").main.read(2), "text": expected["text"][0]}
    assert_gives(processor(sample, index=2), expected, [*KEYS, "tokens"])
    assert not torch.equal(processor(sample, index=1)["input"], expected["input"])
    with pytest.raises(ConfigError, match="no way back"):
        processor.restore("tokens", expected["tokens"])
    with pytest.raises(ConfigError, match="other ids"):
        feedline.load_processor(checkpoint, eval_augment=None, tokenizer=lambda text: [1])(sample)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (np.zeros(800), r"tells no sample rate.*\(samples, 16000\)"),
        ((np.zeros(800), 16), "Expected whole Hz"),
        ((np.zeros((800, 2)), 16_000), r"2 channel.*Expected 1"),
        ((np.zeros((1, 800, 1)), 16_000), r"Expected \[T\]"),
        ((np.zeros(800, np.int64), 16_000), "Expected floats"),
        ((np.zeros(0), 16_000), "empty"),
        ((np.full(800, np.nan), 8000), "NaN"),
        (b"no sound", "Cannot use the given input"),
        ({"text": "a"}, "lacks 'input'"),
        ({"input": "set/00.wav", "output": "set/00.wav"}, "training had none"),
    ],
)
def test_a_bad_sample_says_what_was_expected(sample, message):
    noises("set", [900])
    with pytest.raises(DataError, match=message):
        module().processor()(sample)
