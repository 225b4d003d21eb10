"""Packing, converting, varying and tokenizing."""

from pathlib import Path

import numpy as np
import pytest
import soxr
import torch
import yaml
from jsonargparse import ArgumentParser

from feedline import ConfigError, DataError, StorageError
from feedline.codecs import AUDIO
from feedline.datamodules import Feature, SequenceDataModule
from feedline.storage.cache import policy
from feedline.storage.containers.folder import Folder
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support.corpora import CLIPS, TEXTS, are_equal, clips_of, encoded, lines, whole, write_corpus
from support.pictures import write_files

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:Skipping", "ignore:.*of 'train' are also in", "ignore:.*the same samples"
)
LONG = np.random.default_rng(0).integers(-9999, 9999, (8000 * 100, 1), np.int16)


def epoch(**options):
    data = SequenceDataModule(**options, batch_size=3)
    return plain(list(data.train_dataloader())), data.describe_stream()


def mixed():
    stereo = np.hstack([CLIPS[2], CLIPS[2] // 2])
    files = {
        "a.wav": encoded(CLIPS[0]),
        "b.flac": encoded(CLIPS[1], "FLAC", 22_050),
        "c.wav": encoded(stereo, rate=16_000),
    }
    return write_files(
        Path("mixed"), files | {"d.wav": encoded(CLIPS[3] / 32768, subtype="FLOAT"), "e.wav": encoded(LONG)}
    )


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "skip"},
        {"on_error": "skip", "segment_length": 50_001},
        {"sample_rate": 16_000, "mono": True},
        {"sample_rate": 11_025, "mono": True, "segment_length": 90_001},
        {"sample_rate": 8000, "mono": True, "crop": 70, "speeds": (0.9, 1, 1.1), "max_batch_steps": 200},
    ],
)
def test_a_pack_changes_no_batch_and_no_fingerprint(options):
    assert epoch(train=mixed(), pack=True, **options) == epoch(train="mixed", pack=False, **options)


def test_a_pack_changes_nothing_of_aligned_features(vocoder):
    options = vocoder.options(normalize=True) | {"segment_length": 40, "crop": 22}
    assert epoch(pack=True, **options) == epoch(pack=False, **options)


def test_auto_packs_only_what_is_small_and_says_so(tmp_path, monkeypatch):
    source, size = write_corpus("Kaldi", tmp_path), 2 * sum(map(len, CLIPS))
    monkeypatch.setattr(policy, "rank_zero_info", (said := []).append)
    for limit, packs in ((size - 1, 0), (size, 1), (size, 1)):
        monkeypatch.setattr(policy, "MOST_AUTO_PACKED_BYTES", limit)
        SequenceDataModule(train=source, cache_dir="cache").setup()
        assert len(list(Path("cache").glob("sequences-*/"))) == len(said) == packs
    assert f"keeping {size:,} bytes decoded from {source}" in said[0]


def test_unpacked_damage_raises_at_its_batch_and_skip_finds_it_in_setup():
    write_files(Path("audio"), {"a.flac": encoded(LONG[:9000], "FLAC")[:-99], "b.flac": encoded(CLIPS[0], "FLAC")})
    (data := SequenceDataModule(train="audio", pack=False)).train_dataloader()
    assert are_equal(clips_of(data.batch("train", [1])), CLIPS[:1])
    with pytest.raises(DataError, match="a.flac: it is truncated"):
        data.batch("train", [0])
    with pytest.warns(UserWarning, match="(?s)Skipping 1 .*a.flac"):
        assert len(SequenceDataModule(train="audio", pack=False, on_error="skip").dataset("train")) == 1


def test_lengths_are_read_once_and_again_after_a_change(monkeypatch):
    write_files(Path("audio"), {"a.mp3": encoded(LONG[:9000], "MP3"), "b.wav": encoded(CLIPS[0])})
    (data := SequenceDataModule(train="audio", pack=False)).setup()
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "open", None)
        assert SequenceDataModule(train="audio", pack=False).lengths("train").tolist() == [9000, 80]
    write_files(Path("audio"), {"b.wav": encoded(CLIPS[1])})
    with pytest.raises(StorageError, match="b.wav has another length"):
        data.batch("train", [1])
    assert SequenceDataModule(train="audio", pack=False).lengths("train").tolist() == [9000, 88]


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_segment_is_read_without_the_rest(kind, monkeypatch):
    name = f"long.{kind.lower()}"
    rows = [{"audio_filepath": name, "offset": 60, "duration": 1}]
    write_files(Path(), {name: encoded(LONG, kind), "m.json": lines(rows)})
    stored = clips_of(whole(SequenceDataModule(train=".")))[0]
    (data := SequenceDataModule(train="m.json", pack=False)).setup()
    monkeypatch.setitem(AUDIO, f".{kind.lower()}", None)  # the decoder of whole files
    np.testing.assert_allclose(clips_of(whole(data))[0], stored[480_000:488_000], atol=kind in ("MP3", "OGG"))


def test_sample_rate_and_mono():
    with pytest.raises(DataError, match="b.flac is at 22050 Hz, .* Set sample_rate=8000"):
        SequenceDataModule(train=mixed(), mono=True).setup()
    with pytest.raises(DataError, match=r"c.wav has 2 channel.* Set mono=True"):
        SequenceDataModule(train="mixed", sample_rate=8000).setup()
    batch = whole(SequenceDataModule(train="mixed", sample_rate=16_000, mono=True))
    stored = [
        (CLIPS[0], 8000),
        (CLIPS[1], 22_050),
        ((CLIPS[2] + CLIPS[2] // 2) / 2, 16_000),
        (CLIPS[3], 8000),
        (LONG, 8000),
    ]
    for values, length, (samples, rate) in zip(batch["input"], batch["input_length"], stored, strict=True):
        reference = soxr.resample(np.float32(samples / 32768), rate, 16_000)
        np.testing.assert_allclose(values[:length], reference, atol=1e-6 if len(samples) > 9000 else 0, rtol=0)


def test_crop_takes_one_window_of_all_features_in_training_only(vocoder):
    data, starts = SequenceDataModule(**vocoder.options(), val=vocoder.options()["train"], crop=62), set()
    for number in range(80):
        batch = data.batch("train", range(4), augment=True, pass_number=number)
        assert batch["output_length"].tolist() == [60, 48, 60, 60]
        starts.add(int(batch["start"][3]))
        for row, (name, start, length) in enumerate(
            zip(*map(batch.get, ("name", "start", "output_length")), strict=True)
        ):
            inputs, outputs = vocoder.expected(name)
            assert np.array_equal(batch["input"][row, : length // 4], inputs[start // 4 :][: length // 4])
            assert np.array_equal(batch["output"][row, :length], outputs[start:][:length])
    assert starts == {0, 4, 8, 12} and data.batch("val", [3])["output_length"] == 72


def test_speeds_change_length_and_pitch_within_the_budget():
    write_files(Path("audio"), {f"{n}.wav": encoded(np.sin(np.arange(8000) * np.pi / 4) / 2) for n in range(30)})
    data, seen = SequenceDataModule(train="audio", val="audio", speeds=[0.8, 1, 1.25], max_batch_steps=35_000), set()
    for batch in data.train_dataloader():
        assert batch["input"].numel() <= 35_000
        for values, length in zip(batch["input"], batch["input_length"].tolist(), strict=True):
            seen.add((length, round(int(torch.fft.rfft(values[:length, 0]).abs().argmax()) * 8000 / length)))
    assert seen == {(10_000, 800), (8000, 1000), (6400, 1250)} and set(whole(data, "val")["input_length"].tolist()) == {
        8000
    }


def test_evaluation_says_what_the_limits_leave_out(tmp_path):
    source = write_corpus("Kaldi", tmp_path)
    data = SequenceDataModule(train=source, val=source, predict=source, min_length=96, max_length=176)
    assert data.lengths("train").tolist() == list(range(96, 177, 8)) and len(data.dataset("predict")) == 16
    with pytest.warns(UserWarning, match="min_length=96 leaves out 2 and max_length=176 leaves out 3 of the 16 utter"):
        assert len(data.dataset("val")) == 11


def test_characters_come_from_training_and_stay_in_checkpoints(tmp_path):
    unseen = {"data/train/text": lambda content: content.replace(b"seven", b"sevZn")}
    train, val = write_corpus("Kaldi", tmp_path / "a"), write_corpus("Kaldi", tmp_path / "b", unseen)
    data = SequenceDataModule(train=train, val=val, tokenizer="characters")
    assert data.characters == ["<pad>", "<unk>", *sorted(set("".join(TEXTS)))]
    batch = whole(data, "val")
    spelled = ["".join(data.characters[each] for each in row) for row in batch["tokens"].tolist()]
    assert spelled == [text.replace("seven", "sev<unk>n") + "<pad>" * (14 - len(text)) for text in TEXTS]
    assert batch["tokens_length"].tolist() == list(map(len, TEXTS))
    (trainer := quiet_trainer(max_steps=1)).fit(Probe(), data)
    trainer.save_checkpoint("saved.ckpt")
    assert plain(whole(SequenceDataModule.load_from_checkpoint("saved.ckpt", train=None), "val")) == plain(batch)


def test_a_function_as_the_tokenizer(tmp_path):
    source = write_corpus("NeMo", tmp_path)
    batch = SequenceDataModule(train=source, tokenizer=lambda text: list(text.encode()), pad_value=-1).batch(
        "train", [2, 6]
    )
    assert batch["tokens"].tolist() == [[*b"a  b", -1], [*b"seven"]]
    with pytest.raises(ConfigError, match="must return a list of whole numbers"):
        whole(SequenceDataModule(train=source, tokenizer=str.split))
    with pytest.raises(DataError, match="tokenizer needs transcripts"):
        SequenceDataModule(train=tmp_path / "audio", tokenizer="characters").setup()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speeds": 1.1}, "speeds takes a list"),
        ({"speeds": [0]}, "speeds takes a list"),
        ({"speeds": [1.1], "outputs": [Feature("f", ".f0")]}, "could not follow"),
        ({"tokenizer": "words"}, "tokenizer takes"),
        ({"tokenizer": ["a", "a"]}, "each once"),
        ({"tokenizer": "characters", "crop": 5}, "whole utterance"),
        ({"tokenizer": "characters", "pad_value": 0.5}, "whole number"),
        ({"mono": True, "inputs": [Feature("f", ".wav", 2)]}, "dim=1"),
        ({"pack": "yes"}, "pack"),
        ({"sample_rate": 10**9}, "limit"),
    ],
)
def test_contradictions(options, message):
    with pytest.raises(ConfigError, match=message):
        SequenceDataModule(train="audio", **options)


@pytest.mark.parametrize(
    ("options", "of_sound"), [({"token_pad": -100, "pad_value": 0.5}, 0.5), ({"pad_value": -100}, 0)]
)
def test_the_padding_of_tokens_stays_out_of_the_sound(tmp_path, options, of_sound):
    data = SequenceDataModule(train=write_corpus("NeMo", tmp_path), tokenizer="characters", **options)
    batch = data.batch("train", [2, 6])
    assert batch["tokens"][0, -1] == -100 and batch["input"][0, -1] == of_sound
    assert plain(data.collate_fn([data.dataset("train")[index] for index in (2, 6)])) == plain(batch)
    assert data.dataset("train").dataset.padding() == {"input": of_sound, "tokens": -100}


def test_a_file_of_tokens_is_not_read_as_floats(tmp_path):
    np.arange(1, 65, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    np.zeros(64, np.float32).tofile(tmp_path / "zeros.bin")
    assert not whole(SequenceDataModule(train=["zeros"], inputs=[Feature(tmp_path, ".bin")]))["input"].any()
    with pytest.raises(DataError, match="tokens.bin.* holds whole numbers"):
        whole(SequenceDataModule(train=["tokens"], inputs=[Feature(tmp_path, ".bin")]))


@pytest.mark.parametrize("given", ["characters", "openai/whisper-tiny", "os.fsencode", ["a", "b"]])
def test_a_tokenizer_in_a_config_is_saved_as_it_was_given(given):
    parser = ArgumentParser()
    parser.add_class_arguments(SequenceDataModule, "data")
    parsed = parser.parse_object({"data": {"tokenizer": given}})
    assert callable(parsed.data.tokenizer) == (given == "os.fsencode")
    assert yaml.safe_load(parser.dump(parsed))["data"]["tokenizer"] == given
