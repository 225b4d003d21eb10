"""Corpora and arguments that could be misread, and the messages that prevent it."""

import csv
import io
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from feedline import ConfigError, DataError
from feedline.datamodules import Feature, SequenceDataModule
from support import corpora
from support.corpora import (
    CLIPS,
    IDS,
    LAYOUTS,
    SPEAKERS,
    TEXTS,
    are_equal,
    assert_is_the_corpus,
    clips_of,
    encoded,
    lines,
    whole,
    with_line,
    write_corpus,
)
from support.pictures import write_files

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
THIRD = IDS[2]
RAMP, SEGMENT_ROWS = np.arange(100, dtype=np.int16), [(0, 0.002, "one"), (0.005, 0.007, "two")]


def segments_table(suffix, *titles):
    rows = [dict(zip(("file", *titles, "text"), ("a.wav", *each), strict=True)) for each in SEGMENT_ROWS]
    table = "\n".join(",".join(map(str, row)) for row in (rows[0], *(row.values() for row in rows)))
    write_files(Path(), {"a.wav": encoded(RAMP), f"metadata{suffix}": table if suffix == ".csv" else lines(rows)})
    return f"metadata{suffix}"


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(
    ("titles", "second"),
    [({"start": "offset", "duration": "duration"}, (40, 96)), ({"start": "start", "end": "stop"}, (40, 56))],
)
def test_a_tables_segments_are_never_taken_for_whole_files(suffix, titles, second):
    table = segments_table(suffix, *titles.values())
    with pytest.raises(DataError, match=f"has the column '{titles['start']}'"):
        SequenceDataModule(train=table).setup()
    batch = whole(SequenceDataModule(train=table, columns=titles))
    assert [clip[:, 0].tolist() for clip in clips_of(batch)] == [list(range(16)), list(range(*second))]
    assert (batch["name"], batch["text"]) == (["a", "a@0.005"], ["one", "two"])
    with pytest.raises(DataError, match="has the column .*'text': None"):
        SequenceDataModule(train=".").setup()
    with pytest.raises(DataError, match="a folder gives whole ones"):
        SequenceDataModule(train=".", columns=titles).setup()


def test_files_that_are_cut_already_and_times_that_cannot_be(tmp_path):
    write_files(Path(), {"a.wav": encoded(RAMP), "m.csv": "file,start,end,text\na.wav,3.5,2,one"})
    assert whole(SequenceDataModule(train="m.csv", columns={"start": None}))["input_length"] == 100
    with pytest.raises(DataError, match="no start and later end"):
        SequenceDataModule(train="m.csv", columns={"start": "start", "end": "end"}).setup()
    with pytest.raises(ConfigError, match="only beside 'start'"):
        SequenceDataModule(train="m.csv", columns={"end": "end"})
    with pytest.raises(ConfigError, match="file of segments"):
        SequenceDataModule(train=write_corpus("shards", tmp_path), columns={"start": "start"}).setup()


def test_speakers_in_ljspeechs_second_column_are_not_taken_for_text(tmp_path):
    rows = "\n".join(map("|".join, zip(IDS, SPEAKERS, TEXTS, strict=True)))
    table = f"{write_corpus('LJSpeech', tmp_path, {'lj/metadata.csv': rows})}/metadata.csv"
    with pytest.raises(DataError, match="second column .* looks like a speaker"):
        SequenceDataModule(train=table).setup()
    assert_is_the_corpus(whole(SequenceDataModule(train=table, columns={"speaker": "1", "text": "2"})), "with speakers")


def test_a_spreadsheets_quoting_is_kept_and_named(tmp_path):
    changed = {"lj/metadata.csv": with_line(3, f'{THIRD}| "a ""b"" c"')}
    with pytest.warns(UserWarning, match="Line 3 of .* doubled quotation marks"):
        assert whole(SequenceDataModule(train=write_corpus("LJSpeech", tmp_path, changed)))["text"][2] == '"a ""b"" c"'


def test_common_voice_saved_by_a_spreadsheet(tmp_path):
    def resaved(content):
        csv.writer(table := io.StringIO()).writerows(line.split("\t") for line in content.decode().splitlines())
        return table.getvalue().encode()

    source = write_corpus("Common Voice", tmp_path, {"en/train.tsv": resaved})
    assert_is_the_corpus(whole(SequenceDataModule(train=source)), "Common Voice")


def test_columns_name_kaldis_other_files_and_those_beside_librispeech(tmp_path):
    own = {"data/train/text.tc": "\n".join(f"{name} Cased" for name in IDS)}
    source = write_corpus("Kaldi", tmp_path, own)
    data = SequenceDataModule(train=source, columns={"text": "text.tc", "label": "utt2spk"})
    assert whole(data)["text"] == ["Cased"] * 16 and whole(data)["label"].tolist() == list(map(int, SPEAKERS))
    folder = write_corpus("LibriSpeech", tmp_path)
    for file in Path(folder).rglob("*.flac"):
        file.with_suffix(".lab").write_text(file.stem)
    assert whole(SequenceDataModule(train=folder, columns={"text": "lab"}))["text"] == IDS
    for each, key in itertools.product((source, folder), ("text", "speaker")):
        with pytest.raises(DataError, match="names 'nope'"):
            SequenceDataModule(train=each, columns={key: "nope"}).setup()


@pytest.mark.parametrize(
    ("layout", "changed", "key"),
    [
        ("Kaldi", {"data/train/text": b""}, "text"),
        ("Kaldi", {"data/train/utt2spk": b""}, "speaker"),
        ("NeMo", {"train.json": lines([row | {"text": None} for row in corpora.nemo()])}, "text"),
    ],
)
def test_a_key_that_is_empty_throughout_is_not_dropped_silently(layout, changed, key, tmp_path):
    with pytest.warns(UserWarning, match="batches .*have no"):
        assert key not in whole(SequenceDataModule(train=write_corpus(layout, tmp_path, changed)))


@pytest.mark.parametrize(
    ("layout", "changed"),
    [
        ("LJSpeech", {"lj/metadata.csv": "".join(f"{name}||\n" for name in IDS)}),
        ("LibriSpeech", {name: b"" for name in LAYOUTS["LibriSpeech"]()[0] if name.endswith(".txt")}),
    ],
)
def test_a_transcribed_corpus_without_any_text_is_refused(layout, changed, tmp_path):
    with pytest.raises(DataError, match="'text': None"):
        SequenceDataModule(train=write_corpus(layout, tmp_path, changed)).setup()


@pytest.mark.parametrize("table", ["text", "utt2spk"])
def test_a_repeat_in_any_of_kaldis_files_is_named(table, tmp_path):
    changed = {f"data/train/{table}": lambda content: f"{IDS[0]} wrong\n".encode() + content}
    with pytest.raises(DataError, match=f"line 2 of .*/{table} repeats line 1"):
        SequenceDataModule(train=write_corpus("Kaldi", tmp_path, changed)).setup()


def test_a_list_does_not_repeat_files_unnoticed(tmp_path):
    folder, manifest = write_corpus("LibriSpeech", tmp_path), write_corpus("NeMo", tmp_path)
    with pytest.raises(ConfigError, match="already holds the files of .*10"):
        SequenceDataModule(train=[f"{folder}/10", folder]).setup()
    with pytest.warns(UserWarning, match="copy.json repeats .* Both are used"):
        SequenceDataModule(train=[manifest, shutil.copy(manifest, tmp_path / "copy.json")]).setup()
    for name, clip in zip("AB", CLIPS, strict=False):
        write_files(Path(name), {"x.wav": encoded(clip), "m.csv": f"file,text\nx.wav,{name}"})
    assert are_equal(clips_of(whole(SequenceDataModule(train=["A/m.csv", "B/m.csv"]))), CLIPS[:2])


def test_a_name_list_may_be_called_json():
    write_files(Path(), {"a.wav": encoded(CLIPS[0]), "names.json": "a\n"})
    assert whole(SequenceDataModule(train="names.json", inputs=[Feature(".", ".wav")]))["name"] == ["a"]


class OnlyDigits:
    unk_token_id = 10

    def __call__(self, text):
        return [int(each) if each.isdigit() else self.unk_token_id for each in text]


def test_a_tokenizer_that_knows_little_of_the_text_is_refused(tmp_path):
    source = write_corpus("NeMo", tmp_path)
    with pytest.raises(ConfigError, match="tokens of .* are the tokenizer's unknown one"):
        SequenceDataModule(train=source, tokenizer=OnlyDigits()).setup()
    SequenceDataModule(predict=source, tokenizer=OnlyDigits()).setup()
    SequenceDataModule(train=source, tokenizer=lambda text: OnlyDigits()(text)).setup()


def test_transcripts_that_the_characters_do_not_fit_are_named(tmp_path):
    source = write_corpus("NeMo", tmp_path)
    with pytest.raises(ConfigError, match=r"\d+% of the characters of .* become <unk>"):
        SequenceDataModule(train=source, tokenizer=list("XYZ")).setup()
    with pytest.warns(UserWarning, match="become <unk>, such as ' '"):
        SequenceDataModule(
            train=source, tokenizer=SequenceDataModule(train=source, tokenizer="characters").characters[3:]
        ).setup()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "texts.json"}, r"the text \['a'\], where one string"),
        ({"train": "lists"}, "Give a manifest, such as .*lists/a.json"),
        ({"train": "signed.json"}, "a query of its own"),
        ({"labels": "speaker"}, "Set columns={'label': 'speaker'}"),
        ({"mono": "false"}, "mono must be one of"),
        ({"sample_rate": 16}, "sample_rate is in Hz"),
    ],
)
def test_slips_are_answered_with_their_fix(options, message):
    signed = lines([{"audio_filepath": "http://127.0.0.1:9/a.wav?sig=made-up"}])
    texts = lines([row | {"text": ["a"]} for row in corpora.nemo()])
    source = write_corpus("NeMo", Path(), {"lists/a.json": b"{}", "signed.json": signed, "texts.json": texts})
    with pytest.raises((ConfigError, DataError), match=message):
        SequenceDataModule(**{"train": source} | options).setup()


def test_one_name_in_two_formats_is_predicted_on_but_not_trained_on(tmp_path):
    files = {"a.flac": corpora.encoded(CLIPS[0], "FLAC"), "a.wav": corpora.encoded(CLIPS[1])}
    folder = write_files(tmp_path / "set", files | {"b.wav": corpora.encoded(CLIPS[2])})
    batch = whole(SequenceDataModule(predict=folder), "predict")
    assert batch["name"] == ["a.flac", "a.wav", "b"] and are_equal(corpora.clips_of(batch), CLIPS[:3])
    with pytest.raises(DataError, match=r"as a\.flac.* a\.wav\. .* a pattern"):
        SequenceDataModule(train=folder).setup()
    assert whole(SequenceDataModule(train=folder / "*.wav"))["name"] == ["a", "b"]


def test_coquis_table_gives_its_speakers(tmp_path):
    rows = (f"wavs/{name}.wav|words|{speaker}" for name, speaker in zip(IDS, SPEAKERS, strict=True))
    table = "\n".join(["audio_file|text|speaker_name", *rows])
    folder = write_files(tmp_path / "set", corpora.clip_files("wavs") | {"train.csv": table})
    assert whole(SequenceDataModule(train=folder / "train.csv"))["speaker"] == list(SPEAKERS)
