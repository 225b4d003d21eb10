import pickle
import unicodedata

import numpy as np
import pytest
import soundfile
import torch
import wandb
from torch.utils.data import DataLoader

from feedline import ConfigError, DataError
from feedline.callbacks import SummarizeEvery
from feedline.cli import main
from feedline.datamodules import Feature, SequenceDataModule
from feedline.examples.spoken_digits import SpeechClassifier
from feedline.testing import plain
from feedline.testing.probe import quiet_trainer
from support.models import MemoryLogger
from support.speech import Listener, clips
from support.wandb_runs import history


@pytest.mark.parametrize("cutting", [{}, {"segment_length": 50, "min_length": 27}], ids=str)
def test_batches_equal_a_plain_reading(vocoder, cutting):
    data = SequenceDataModule(**vocoder.options(), **cutting, pad_value=-9)
    (batch,) = data.train_dataloader()
    segments = (
        [(0, 0), (0, 48), (1, 0), (2, 0), (2, 48), (2, 96), (3, 0), (3, 48)] if cutting else [(n, 0) for n in range(4)]
    )
    assert sorted(zip(batch["name"], batch["start"].tolist(), strict=True)) == [
        (vocoder.names[n], s) for n, s in segments
    ]
    for row, (name, start) in enumerate(zip(batch["name"], batch["start"].tolist(), strict=True)):
        for key, whole, resolution in zip(("input", "output"), vocoder.expected(name), (4, 1), strict=True):
            expected = whole[start // resolution :][: 48 // resolution if cutting else None]
            assert batch[f"{key}_length"][row] == len(expected)
            assert batch[f"{key}_mask"][row].tolist() == [step < len(expected) for step in range(batch[key].shape[1])]
            np.testing.assert_array_equal(batch[key][row, : len(expected)], expected, strict=True)
            assert (batch[key][row, len(expected) :] == -9).all()
    copy = pickle.loads(pickle.dumps(data))
    (stock,) = DataLoader(copy.dataset("train"), 99, collate_fn=copy.collate_fn, num_workers=1)
    first, second = stock, data.batch("train", range(len(segments)))
    assert plain(first) == plain(second)


def test_statistics_come_from_whole_training_utterances(vocoder):
    data = SequenceDataModule(**vocoder.options(normalize=True), val_fraction=0.25, segment_length=24, predict=["z"])
    trained, (held,) = ({sample["name"] for sample in data.dataset(split)} for split in ("train", "val"))
    assert len(trained) == 3 and held not in trained
    mel, f0, speaker = (
        np.vstack([vocoder.stored[n][kind] for n in trained]).astype(float) for kind in ("mel", "f0", "speaker")
    )
    mean, std = (np.hstack([reduce(part, 0) for part in (mel, f0[f0 > 0], speaker)]) for reduce in (np.mean, np.std))
    np.testing.assert_allclose(
        [data.statistics()["input_mean"], data.statistics()["input_std"]], [mean, std], rtol=1e-6
    )
    batch = data.batch("val", [0, -1])
    np.testing.assert_allclose(batch["input"][0], (vocoder.expected(held)[0][:6] - mean) / std, atol=1e-5)
    assert not batch["input"][~batch["input_mask"]].any() and "output" not in data.batch("predict", [0])


def test_audio_of_any_depth_and_stereo(tmp_path):
    samples = np.random.default_rng(0).integers(-128, 127, (50, 2)) / 128
    for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT"):
        soundfile.write(tmp_path / f"{subtype}.WAV", samples, 8000, subtype)
    data = SequenceDataModule(train=tmp_path)
    assert all(np.array_equal(clip, samples) for clip in data.batch("train", range(4))["input"])
    assert {column.rows.dtype.name: len(column.rows) for column in data.dataset("train").dataset.corpus.columns(0)} == {
        "int16": 100,
        "float32": 100,
    }
    clip = data.preview(data.batch("train", [1]))["input_audio_0"]
    assert clip.sample_rate == 8000 and np.array_equal(clip.samples, samples * 32768)


def test_lists_as_people_save_them(vocoder):
    text = "\ufeffz.wav \r\n\r\n\t" + unicodedata.normalize("NFD", "sub\\café") + '\r\n"a, b"\r\ndog_1.mfbsp'
    (vocoder.folder / "train.lst").write_bytes(text.encode())
    listed = SequenceDataModule(**vocoder.options() | {"train": vocoder.folder / "train.lst"})
    first, second = listed.batch("train", range(4)), SequenceDataModule(**vocoder.options()).batch("train", range(4))
    assert plain(first) == plain(second)


def test_each_folder_source_is_read_from_itself(tmp_path):
    train, val = clips(tmp_path / "train", 2), clips(tmp_path / "val", 2)
    soundfile.write(val / "0.wav", np.full(7, 0.5), 8000)
    data = SequenceDataModule(train=train, val=val, inputs=[Feature(train, ".wav")])
    assert data.dataset("val")[0]["input"].tolist() == [[0.5]] * 7


def test_a_square_array_follows_the_orientation_of_the_others(tmp_path):
    arrays = {str(frames): np.arange(4.0 * frames).reshape(4, frames) for frames in (4, 6, 7)}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    samples = SequenceDataModule(train=list(arrays), inputs=[Feature(tmp_path, ".npy", 4)]).dataset("train")
    assert all(np.array_equal(sample["input"], arrays[sample["name"]].T) for sample in samples)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("f0/z.f0", lambda file: file.unlink(), "is missing"),
        ("mel/z.mfbsp", lambda file: file.write_bytes(bytes(20)), "dim=3"),
        ("mel/z.mfbsp", lambda file: file.write_bytes(bytes(12 * 22)), "Check dim and resolution"),
        ("mel/z.mfbsp", lambda file: file.write_bytes(b"\xff" * 12 * 19), "NaN"),
        ("wav/z.wav", lambda file: file.write_bytes(file.read_bytes()[:-4]), "truncated"),
        ("mel/z.mfbsp", lambda file: file.write_bytes(bytes(12)), "Check dim and resolution"),
        ("wav/z.wav", lambda file: file.write_bytes(b"text"), "not audio"),
        ("wav/z.wav", lambda file: soundfile.write(file, np.zeros(75), 16000), "16000 Hz"),
        ("wav/z.wav", lambda file: soundfile.write(file, np.zeros((75, 2)), 8000), "2 channel"),
    ],
)
def test_bad_files_are_named_or_skipped(vocoder, file, damage, message):
    damage(vocoder.folder / file)
    with pytest.raises(DataError, match=f"{file}.*{message}"):
        SequenceDataModule(**vocoder.options()).setup()
    with pytest.warns(UserWarning, match=file):
        (batch,) = SequenceDataModule(**vocoder.options(), on_error="skip", bucket=True).train_dataloader()
    assert sorted(batch["name"]) == vocoder.names[:3]


def test_a_cut_flac_and_splits_at_other_rates(tmp_path):
    for name, rate in (("a", 8000), ("b", 16000)):
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "x.flac", np.random.default_rng(0).uniform(-1, 1, 20_000), rate)
    with pytest.raises(DataError, match="16000.*8000"):
        SequenceDataModule(train=tmp_path / "a", val=tmp_path / "b").setup()
    (tmp_path / "a/x.flac").write_bytes((tmp_path / "a/x.flac").read_bytes()[:20_000])
    with pytest.raises(DataError, match="x.flac.*truncated"):
        SequenceDataModule(train=tmp_path / "a").setup()


def test_a_sample_over_the_budget_is_alone_with_one_warning(vocoder):
    data = SequenceDataModule(**vocoder.options(), max_batch_steps=110)
    with pytest.warns(UserWarning, match="1 sample.*alone") as caught:
        batches = [*data.train_dataloader(), *data.train_dataloader()]
    assert len(caught) == 1 and len(batches) == 2 * len(data.train_dataloader()) == 8


@pytest.mark.filterwarnings("ignore:The checkpoint was trained on other batches")
def test_checkpoints_rebuild_the_module_and_refuse_other_buckets(vocoder, tmp_path):
    logger, model = MemoryLogger(), Listener()
    trainer = quiet_trainer(max_steps=1, callbacks=[SummarizeEvery(1)], logger=logger)
    data = SequenceDataModule(**vocoder.options(normalize=True), labels=r"^(\w)", batch_size=2, bucket=True)
    trainer.fit(model, data)
    assert logger.series("summary/padding_share") == pytest.approx({0: 1 - model.seen[0][2]})
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    loaded = SequenceDataModule.load_from_checkpoint(tmp_path / "saved.ckpt", weights_only=True)
    first, second = loaded.batch("train", [3, 1]), data.batch("train", [3, 1])
    assert plain(first) == plain(second)
    with pytest.raises(ConfigError, match="bucketing was"):
        quiet_trainer(max_steps=2).fit(
            Listener(),
            SequenceDataModule(**vocoder.options(normalize=True), labels=r"^(\w)"),
            ckpt_path=tmp_path / "saved.ckpt",
        )


def test_the_spoken_digit_config_runs_and_ignores_padding(tmp_path):
    for number in range(30):
        soundfile.write(
            tmp_path / f"{number % 3}_x_{number // 3}.wav",
            np.random.default_rng(number).uniform(-1, 1, 400 + number),
            8000,
        )
    arguments = [f"--data.root={tmp_path}", "--trainer.max_steps=10", "--trainer.enable_progress_bar=false"]
    assert main(["fit", "--config=spoken_digits", *arguments]) == 0
    wandb.finish()
    assert any("train/loss" in row for row in history("runs"))
    model, clip = SpeechClassifier().eval(), torch.randn(1, 1000, 1)
    padded = torch.nn.functional.pad(clip, (0, 0, 0, 900))
    torch.testing.assert_close(
        model(clip, torch.tensor([1000])), model(padded, torch.tensor([1000])), atol=1e-4, rtol=0
    )
