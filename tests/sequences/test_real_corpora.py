"""Real corpora, against what lhotse, `datasets` and soundfile read from them."""

import hashlib
import json
import tarfile

import numpy as np
import pytest
import soundfile

from feedline import DataError
from feedline.codecs import AUDIO
from feedline.datamodules import SequenceDataModule
from support.corpora import clips_of, whole

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
packed_or_not = pytest.mark.parametrize("pack", [True, False])


def expected(folder, name):
    return json.loads((folder / "expected" / f"{name}.json").read_text())


def sha(content):
    return hashlib.sha256(content).hexdigest()[:16]


@packed_or_not
@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("LibriSpeech/test-clean", "librispeech_test-clean"),
        ("LibriSpeech/test-other", "librispeech_test-other"),
        ("lhotse/librispeech_supervisions_test-clean.jsonl.gz", "librispeech_test-clean"),
        ("lhotse/librispeech_recordings_test-other.jsonl.gz", "librispeech_test-other"),
        ("lhotse/cuts_test-other.jsonl.gz", "librispeech_test-other"),
        ("lhotse/cuts_long_trimmed.jsonl", "long_lhotse"),
        ("lhotse/cuts_long_whole.jsonl", "long_lhotse"),
        ("LJSpeech-1.1", "ljspeech"),
        ("LJSpeech-1.1/metadata.csv", "ljspeech"),
        ("kaldi/no_segments", "kaldi_no_segments"),
        ("kaldi/segments_wav", "kaldi_segments_wav"),
        ("kaldi/segments_mixed", "long_lhotse"),
        ("nemo/segments.json", "nemo_segments"),
    ],
)
def test_corpora(real_data, source, name, pack):
    data = SequenceDataModule(train=real_data / "speech-corpora" / source, pack=pack)
    order = slice(None) if "nemo" in source else np.argsort(data.field("train", "name"))
    rows = expected(real_data / "speech-corpora", name)
    batch = data.batch("train", np.arange(len(data.dataset("train")))[order])
    assert [sha(clip.tobytes()) for clip in clips_of(batch)] == [row["sha_int16"] for row in rows]
    assert batch["text"] == [row["text"] for row in rows]
    if "nemo" not in source:
        assert [each.rpartition("/")[2] for each in batch["name"]] == [row["id"] for row in rows]
        assert batch.get("speaker", [None] * len(rows)) == [row["speaker"] for row in rows]
    assert data.dataset("train").dataset.corpus.sample_rates == [rows[0]["rate"]]


@packed_or_not
def test_common_voice(real_data, pack):
    root = real_data / "speech-corpora/common_voice/en"
    rows = {row["path"][:-4]: row for row in expected(real_data / "speech-corpora", "common_voice")}
    splits = {"train": "train", "val": "dev", "test": "test"}
    data, seen = SequenceDataModule(train=root, val=root, test=root, splits=splits, pack=pack), []
    for batch in (whole(data, split) for split in ("train", "val", "test")):
        seen += batch["name"]
        for name, text, clip in zip(batch["name"], batch["text"], clips_of(batch), strict=True):
            assert (text, len(clip)) == (rows[name]["sentence"], rows[name]["samples"])
            assert np.sqrt(np.mean((clip / 32768) ** 2)) == pytest.approx(rows[name]["rms"], abs=1e-4)
    assert sorted(seen) == sorted(rows)
    assert whole(SequenceDataModule(train=root, pack=pack))["name"] == whole(data)["name"]
    batch = whole(SequenceDataModule(train=root, splits={"train": None}, pack=pack))
    assert batch["name"] == [f"clips/{name}" for name in rows]
    assert batch["text"] == [row["sentence"] for row in rows.values()]


@packed_or_not
def test_containers(real_data, pack):
    def sums(batch):
        return [(len(clip), int(abs(clip.astype(int)).sum())) for clip in clips_of(batch)]

    root = real_data / "containers"
    batch, rows = whole(SequenceDataModule(train=root / "audiofolder", pack=pack)), expected(root, "audiofolder")
    assert sums(batch) == [(row["samples"], row["sum_abs_int16"]) for row in rows]
    assert list(zip(batch["text"], batch["speaker"], strict=True)) == [(r["transcription"], r["speaker"]) for r in rows]

    batch = whole(SequenceDataModule(test=root / "hf_parquet_fsdd", pack=pack), "test")
    assert sums(batch) == [(row["samples"], row["sum_abs_int16"]) for row in expected(root, "hf_parquet_fsdd")]
    assert batch["label"].tolist() == [row["label"] for row in expected(root, "hf_parquet_fsdd")]

    batch = whole(SequenceDataModule(train=root / "wds_fsdd", pack=pack))
    rows = [(shard, row) for shard, own in expected(root, "wds_fsdd").items() for row in own]
    assert list(zip(batch["name"], batch["text"], strict=True)) == [(row["key"], row["txt"]) for _, row in rows]
    assert batch["speaker"] == [row["key"].partition("/")[0] for _, row in rows]
    for clip, (shard, row) in zip(clips_of(batch), rows, strict=True):
        with tarfile.open(root / "wds_fsdd" / shard) as archive:
            assert np.array_equal(
                clip[:, 0], soundfile.read(archive.extractfile(row["key"] + ".wav"), dtype="int16")[0]
            )


def test_codecs_keep_soundfiles_values_and_mix_in_one_corpus(real_data):
    folder = real_data / "speech-corpora/codecs"
    rows = expected(folder.parent, "codecs")
    for row in rows:
        samples, rate = AUDIO[(file := folder / row["file"]).suffix](file.read_bytes())
        assert (len(samples), rate) == (row["soundfile"]["decoded"], row["soundfile"]["rate"])
        with soundfile.SoundFile(file) as opened:
            assert np.array_equal(samples, opened.read(dtype=samples.dtype.name, always_2d=True))
    with open("all.jsonl", "w") as manifest:
        manifest.writelines(json.dumps({"file_name": str(folder / row["file"])}) + "\n" for row in rows)
    with pytest.warns(UserWarning, match="Both are used"):
        lengths = whole(SequenceDataModule(train="all.jsonl", sample_rate=16_000, mono=True))["input_length"]
    assert lengths.tolist() == [round(row["soundfile"]["decoded"] * 16_000 / row["soundfile"]["rate"]) for row in rows]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("kaldi/mini_librispeech_pipes", r"'lbi-1272-135031-0000' on line 1 of .*segments .* is the command 'sox "),
        ("lhotse/cuts_derived.jsonl", r"'jackson-000_sp1.1' on line 1 of .* is derived by Speed"),
    ],
)
def test_what_would_have_to_be_computed_is_refused_by_name(real_data, source, message):
    with pytest.raises(DataError, match=message):
        SequenceDataModule(train=real_data / "speech-corpora" / source, on_error="skip").setup()
