import pickle
import unicodedata
import wave
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
import wandb
import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from feedline import ConfigError, DataError
from feedline.callbacks import SummarizeEvery
from feedline.cli import main
from feedline.datamodules import CombinedDataModule, Feature, SequenceDataModule
from feedline.datamodules.sequences.labels import Labels
from feedline.examples.spoken_digits import SpeechClassifier
from feedline.testing.probe import quiet_trainer
from support.models import MemoryLogger
from support.ranks import on_two_ranks
from support.wandb_runs import history


def assert_same(first, second):
    assert list(first) == list(second) and first["name"] == second["name"]
    assert all(torch.equal(first[key], second[key]) for key in first if key != "name")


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
    assert_same(stock, data.batch("train", range(len(segments))))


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
    assert_same(listed.batch("train", range(4)), SequenceDataModule(**vocoder.options()).batch("train", range(4)))


@pytest.mark.parametrize(
    "text",
    [
        '"a, b",cat\ndog_1,dog\nsub/café,cat\nz,ant\n',
        "\ufeffMy labels\r\n\r\nclip;animal\r\na, b.wav; cat \r\ndog_1;dog\r\n;\r\nsub/café;cat\r\nz;ant",
        "age\tLabel\tfile\n1\tcat\ta, b\n2\tdog\tdog_1\n3\tcat\tsub/café\n4\tant\tz\n",
        "a, b 1\ndog_1\t2E+00\nsub/café 1.0\nz  0\n",
    ],
)
def test_label_tables(vocoder, text):
    (vocoder.folder / "labels").write_bytes(text.encode())
    data = SequenceDataModule(
        **vocoder.options() | {"train": vocoder.names[:2]}, val=["z"], labels=vocoder.folder / "labels"
    )
    assert data.batch("train", [0, 1])["label"].tolist() == [1, 2] and data.batch("val", [0])["label"] == 0


def test_numbered_files_beside_an_index_column(tmp_path):
    folder = clips(tmp_path / "clips", 4)
    (tmp_path / "pandas.csv").write_text(',id,label\n9,8,bird\n0,3,cat\n1,2, "cat"\n2,1,dog\n3,0,dog\n')
    data = SequenceDataModule(train=folder, labels=tmp_path / "pandas.csv")
    assert data.classes == ["bird", "cat", "dog"] and data.batch("train", range(4))["label"].tolist() == [2, 2, 1, 1]
    (tmp_path / "bare.csv").write_text("0,1\n1,0\n2,1\n3,1\n")
    with pytest.raises(DataError, match="More than one column"):
        SequenceDataModule(train=folder, labels=tmp_path / "bare.csv").setup()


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


def test_modules_that_do_not_fit_are_refused_in_setup(tmp_path):
    first, other = SequenceDataModule(train=clips(tmp_path / "a", 2), labels="(.)"), clips(tmp_path / "b", 1, "b")
    for options, message in [({}, "keys was"), ({"labels": "(b)"}, "classes was")]:
        with pytest.raises(ConfigError, match=message):
            CombinedDataModule(modules=[first, SequenceDataModule(train=other, **options)]).setup()
    soundfile.write(other / "b0.wav", np.zeros(9), 16000)
    with pytest.raises(ConfigError, match="sample rates was"):
        CombinedDataModule(modules=[first, SequenceDataModule(train=other, labels="(0)")]).setup()


def test_labels_from_names_and_protocols(vocoder):
    data = SequenceDataModule(**vocoder.options() | {"train": ["z"]}, labels=r"^(\w)")
    assert data.classes == ["a", "d", "s", "z"] and data.batch("train", [0])["label"] == 3
    (vocoder.folder / "keys").write_text("LA_1 z - - bonafide \r\n\r\nLA_2\tdog_1 alaw tx A07 spoof notrim eval")
    data = SequenceDataModule(**vocoder.options() | {"train": ["z", "dog_1"]}, labels=vocoder.folder / "keys")
    assert data.batch("train", [0, 1])["label"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("z,cat\ndog_1,dog\n", "'a, b' has no label"),
        ("z,cat\nz,dog\n", "both 'cat' and 'dog'"),
        ("z,cat\ndog_1,Cat\n", "letter cases"),
        ("z,1\ndog_1,n/a\n", "'n/a' is no whole number"),
        ("z,1\ndog_1,0.5\n", "'0.5' is no whole number"),
        ("z,cat,3\n", "set label_column"),
        ("z,cat\na, b,dog\n", "Quote names"),
        ("y,cat\n", "labels none of the names"),
    ],
)
def test_bad_labels(vocoder, text, message):
    (vocoder.folder / "labels.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        SequenceDataModule(**vocoder.options(), labels=vocoder.folder / "labels.csv").setup()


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


class Listener(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, batch_idx):
        self.seen.append((batch["name"], batch["start"].tolist(), batch["input_mask"].float().mean().item()))
        return (self.weight * batch["input"].std() - 1) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def clips(folder, count, prefix=""):
    folder.mkdir()
    for number in range(count):
        soundfile.write(
            folder / f"{prefix}{number}.wav", np.random.default_rng(number).uniform(-1, 1, 20 + 3 * number), 8000
        )
    return folder


def scenarios(folder):
    def run(make, checkpoint=None):
        saver = ModelCheckpoint(
            folder / make.__name__, "{step}", save_top_k=-1, every_n_train_steps=4 * (not checkpoint)
        )
        quiet_trainer(devices=2, strategy="ddp", max_epochs=3, callbacks=[saver]).fit(
            model := Listener(), make(), ckpt_path=checkpoint
        )
        return model.seen, model.weight.item()

    def budget():
        return SequenceDataModule(train=folder / "a", max_batch_steps=150)

    def merged():
        return CombinedDataModule(
            modules=[SequenceDataModule(train=folder / name) for name in "ab"], mode="merge", batch_size=2
        )

    return [[run(make), run(make, folder / make.__name__ / "step=4.ckpt")] for make in (budget, merged)]


def test_two_ranks_take_equal_steps_and_resume_exactly(tmp_path):
    clips(tmp_path / "a", 22), clips(tmp_path / "b", 10, "b")
    for first, second in zip(*on_two_ranks(scenarios, tmp_path), strict=True):
        assert len(first[0][0]) == len(second[0][0]) > 6
        assert all(not set(ours[0]) & set(theirs[0]) for ours, theirs in zip(first[0][0], second[0][0], strict=True))
        for (seen, weight), resumed in (first, second):
            assert resumed == (seen[4:], weight)


def test_checkpoints_rebuild_the_module_and_refuse_other_buckets(vocoder, tmp_path):
    logger, model = MemoryLogger(), Listener()
    trainer = quiet_trainer(max_steps=1, callbacks=[SummarizeEvery(1)], logger=logger)
    data = SequenceDataModule(**vocoder.options(normalize=True), labels=r"^(\w)", batch_size=2, bucket=True)
    trainer.fit(model, data)
    assert logger.series("summary/padding_share") == pytest.approx({0: 1 - model.seen[0][2]})
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    loaded = SequenceDataModule.load_from_checkpoint(tmp_path / "saved.ckpt", weights_only=True)
    assert_same(loaded.batch("train", [3, 1]), data.batch("train", [3, 1]))
    with pytest.raises(ConfigError, match="bucketing was"):
        quiet_trainer(max_steps=2).fit(
            Listener(), SequenceDataModule(**vocoder.options(), bucket=True), ckpt_path=tmp_path / "saved.ckpt"
        )


def test_combined_corpora(tmp_path):
    modules = [
        SequenceDataModule(train=clips(tmp_path / name, count, name), val=tmp_path / name)
        for name, count in (("a", 9), ("b", 4))
    ]
    data = CombinedDataModule(modules=modules, batch_size=13)
    (batch,) = data.train_dataloader()
    assert len(set(batch["name"])) == 13 and batch["source"].tolist() != sorted(batch["source"].tolist())
    for row, (source, index) in enumerate(zip(batch["source"], batch["index"], strict=True)):
        sample = modules[source].dataset("train")[index]
        assert sample["name"] == batch["name"][row] and torch.equal(
            batch["input"][row][batch["input_mask"][row]], sample["input"]
        )
    assert_same(data.collate_fn([data.dataset("val")[n] for n in (10, 2, 9)]), data.batch("val", [10, 2, 9]))
    assert {"input_spectrogram 0", "input_audio_0 1"} <= set(data.preview(batch))

    loader = CombinedDataModule(modules=modules, mode="merge", batch_size=3).train_dataloader()
    batches = [batch for _ in range(9) for batch in loader]
    assert len(loader) == 2 and [batch["source"].tolist() for batch in batches[:2]] == [[0, 0, 0, 1, 1, 1], [0, 1]]
    counts = Counter(name for batch in batches for name in batch["name"])
    assert counts == {f"a{n}": 4 for n in range(9)} | {f"b{n}": 9 for n in range(4)}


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
    labels = Labels(folder / "protocol.txt", set(names), str, None, None)
    assert Counter(map(labels.number_of, names)) == {1: 2_580, 0: 22_800}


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
