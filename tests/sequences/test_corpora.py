"""Each layout of a corpus, as it ships and as people get it wrong."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import yaml

from feedline import ConfigError, DataError
from feedline.cli import main
from feedline.datamodules import Feature, SequenceDataModule
from feedline.datamodules.sequences import audio_track
from feedline.layouts.readers import manifests
from support import corpora
from support.corpora import (
    CLIPS,
    IDS,
    LAYOUTS,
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
TEXT_FILES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".scp", "text", "utt2spk", "segments")


@pytest.fixture
def large(monkeypatch):
    """Treats every manifest as one of millions of lines."""
    monkeypatch.setattr(audio_track, "MOST_CHECKED", 0)
    monkeypatch.setattr(audio_track, "_PROBED", 1)
    monkeypatch.setattr(manifests, "LEAST_KEPT_BYTES", 0)
    monkeypatch.setattr(manifests, "_CHUNK", 5)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, pack, tmp_path):
    data = SequenceDataModule(train=write_corpus(layout, tmp_path), pack=pack, cache_dir="cache")
    assert_is_the_corpus(whole(data), layout)
    assert_is_the_corpus(whole(pickle.loads(pickle.dumps(data))), layout)
    assert data.field("train", "text").tolist() == TEXTS
    stored = b"".join(file.read_bytes() for file in Path("cache").rglob("*") if file.is_file())
    assert (CLIPS[3].tobytes() in stored) == pack


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_manifest_gives_the_same(layout, tmp_path, large):
    source = write_corpus(layout, tmp_path)
    for pack in (False, False, True):
        assert_is_the_corpus(whole(SequenceDataModule(train=source, pack=pack)), layout)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("shards", "Parquet", "packed folder")])
def test_crlf_a_bom_and_blank_lines_change_nothing(layout, encoding, tmp_path):
    def saved(content):
        return ("\r\n" + content.decode().replace("\n", "\r\n \r\n").rstrip()).encode(encoding)

    changes = {name: saved for name in LAYOUTS[layout]()[0] if name.endswith(TEXT_FILES)}
    changes = changes or {"m/cuts.jsonl.gz": lambda content: gzip.compress(saved(gzip.decompress(content)))}
    assert_is_the_corpus(whole(SequenceDataModule(train=write_corpus(layout, tmp_path, changes))), layout)


def test_kaldis_files_may_be_in_any_order(tmp_path):
    backwards = dict.fromkeys(["data/train/text", "data/train/utt2spk"], lambda c: b"\n".join(c.split(b"\n")[::-1]))
    assert_is_the_corpus(whole(SequenceDataModule(train=write_corpus("Kaldi", tmp_path, backwards))), "Kaldi")


def without(key):
    return lambda item: {name: value for name, value in item.items() if name != key}


def cut(change):
    return {"m/cuts.jsonl.gz": lambda content: gzip.compress(with_line(3, change)(gzip.decompress(content)))}


def source(**fields):
    return cut(lambda item: item | {"recording": item["recording"] | {"sources": [{"channels": [0], **fields}]}})


SCP, SEGMENTS, THIRD = "data/train/wav.scp", "data/train/segments", IDS[2]
BAD = [
    ("Kaldi", {SCP: with_line(3, f"{THIRD} touch ran |")}, "line 3 of .*wav.scp is the command 'touch ran"),
    ("Kaldi", {SCP: with_line(3, f"{THIRD} flac -cds $(touch ran) |")}, "line 3 of .* is the command"),
    ("Kaldi", {SCP: with_line(3, f"{THIRD} flac -c -s audio/{THIRD}.flac |")}, "line 3 of .* is the command"),
    ("Kaldi", {SCP: with_line(3, f"{THIRD} sox audio/{THIRD}.flac -t wav - speed 0.9 |")}, "line 3 .* the command"),
    ("Kaldi", {SCP: with_line(3, f"{THIRD} all.ark:17")}, "line 3 of .* is no audio file"),
    ("Kaldi", {SCP: with_line(3, "")}, f"{THIRD}.* has no audio: it is on line 3 of .*text"),
    ("Kaldi", {f"audio/{THIRD}.flac": None}, "line 3 of .*wav.scp: .*flac is missing"),
    ("Kaldi", {"data/train/text": with_line(3, "")}, "line 3 of .*wav.scp has no transcript"),
    ("Kaldi segments", {SEGMENTS: with_line(3, f"{THIRD} long 0.1 9")}, "line 3 .* from 0.100 s to 9.000 s, but"),
    ("Kaldi segments", {SEGMENTS: with_line(3, f"{THIRD} long 0.1 0.05")}, "line 3 .* a start before the end"),
    ("Kaldi segments", {SEGMENTS: with_line(3, f"{THIRD} other 0 0.1")}, "line 3 .* lacks 'other'"),
    ("Kaldi segments", {SEGMENTS: with_line(3, f"{THIRD} long 0 0.1 1")}, "line 3 .* none has the number 1"),
    ("NeMo", {"train.json": with_line(3, lambda item: item | {"offset": 50})}, "line 3 .* runs from 50.000 s"),
    ("NeMo", {"train.json": with_line(3, lambda item: item | {"duration": "x"})}, "line 3 .* no number of seconds"),
    ("NeMo", {"train.json": with_line(3, without("text"))}, "line 3 of .* has no transcript"),
    ("NeMo", {"train.json": with_line(3, without("audio_filepath"))}, "line 3 of .* has no audio"),
    ("lhotse cuts", cut(lambda item: item | {"type": "MixedCut"}), "line 3 of .* is a MixedCut"),
    ("lhotse cuts", cut(without("recording")), "line 3 of .* only features"),
    ("lhotse cuts", cut(without("start")), "line 3 of .* not as lhotse writes it"),
    ("lhotse cuts", source(type="command", source="touch ran"), "line 3 of .* the type 'command'"),
    ("Common Voice", {"en/train.tsv": with_line(4, f"10\t{THIRD}.mp3\t\t")}, "line 4 of .* has no transcript"),
    ("Common Voice", {f"en/clips/{THIRD}.mp3": None}, "line 4 of .*mp3 is missing"),
]


@pytest.mark.parametrize(("layout", "changed", "message"), BAD)
def test_a_bad_utterance_is_named_with_its_line_or_skipped(layout, changed, message, tmp_path):
    source = write_corpus(layout, tmp_path, changed)
    with pytest.raises(DataError, match=message):
        SequenceDataModule(train=source).setup()
    with pytest.warns(UserWarning, match=f"(?s)Skipping 1 of .*{message}"):
        batch = whole(SequenceDataModule(train=source, on_error="skip", pack=False))
    assert are_equal(clips_of(batch), CLIPS[:2] + CLIPS[3:]) and batch["text"] == TEXTS[:2] + TEXTS[3:]
    assert not list(Path().glob("ran"))


@pytest.mark.parametrize(
    ("layout", "changed", "message"),
    [
        ("Kaldi", {SCP: with_line(5, f"{THIRD} audio/{THIRD}.flac")}, "line 5 of .* repeats .* line 3"),
        ("Kaldi", {"data/train/text": lambda content: content + f"{THIRD} again".encode()}, f"'{THIRD}' .* repeats"),
        ("lhotse cuts", cut(lambda _: corpora.cuts()[0]), "line 3 of .* repeats .* line 1"),
        ("lhotse array", {"cuts.json": lambda content: content[:-1]}, "cut or damaged JSON"),
        ("lhotse supervisions", {"m/recordings.jsonl": None}, "no file beside it has 'recordings'"),
        ("lhotse cuts", {"m/cuts.jsonl.gz": lambda content: content[:-9]}, "it is cut or damaged"),
        ("NeMo", {"train.json": with_line(3, "{")}, "Line 3 of .* is no JSON"),
        ("NeMo", {"train.json": lambda content: content + b"\xe9"}, r"not UTF-8 text \(line 17\)"),
        ("NeMo", {"train.json": b"\n"}, "lists no samples"),
        ("NeMo", {"train.json": b'{"question": 1}'}, "no manifest of NeMo or lhotse"),
        ("NeMo", {"audio/long.flac": None}, "line 1 .* not found .* Set audio_root"),
        ("lhotse cuts", source(type="url", source="http://127.0.0.1:9/a.wav"), "on another server"),
    ],
)
def test_a_bad_manifest_is_never_skipped(layout, changed, message, tmp_path):
    with pytest.raises(DataError, match=message):
        SequenceDataModule(train=write_corpus(layout, tmp_path, changed), on_error="skip").setup()


def test_a_large_manifests_faults_raise_at_their_batch(tmp_path, large):
    rows = corpora.nemo()
    rows[2] |= {"duration": 9}
    rows[3] |= {"audio_filepath": "gone.wav"}
    rows[4] |= {"audio_filepath": "fast.wav", "offset": 0}
    rows[-1] |= {"duration": rows[-1]["duration"] + 0.01}
    changed = {"train.json": lines(rows), "fast.wav": encoded(CLIPS[4].repeat(2), rate=16_000)}
    data = SequenceDataModule(train=(source := write_corpus("NeMo", tmp_path, changed)), pack=False)
    for index, message in ((2, "line 3 .* runs from"), (3, "line 4 .*gone.wav"), (4, "line 5 .* Set sample_rate=8000")):
        with pytest.raises(DataError, match=message):
            data.batch("train", [index])
    assert np.array_equal(clips_of(data.batch("train", [-1]))[0], np.pad(CLIPS[-1], ((0, 80), (0, 0))))
    resampled = SequenceDataModule(train=source, pack=False, sample_rate=8000)
    assert resampled.batch("train", [4])["input_length"] == len(CLIPS[4])


@pytest.mark.parametrize(
    ("entry", "channel"),
    [
        ("/opt/kaldi/sph2pipe -f wav -p -c 2 both.sph |", 1),
        ("sph2pipe -f wav -c 1 both.sph|", 0),
        ("ffmpeg -threads 1 -i both.sph -ar 8000 -map_channel 0.0.1  -f wav -threads 1 pipe:1 |", 1),
        ("sox 'both.sph' -t wav - |", slice(None)),
        ("cat both.sph |", slice(None)),
    ],
)
def test_commands_that_only_decode_are_read_without_running_them(entry, channel):
    both = np.hstack([CLIPS[0], -CLIPS[0]])
    write_files(Path(), {"both.sph": encoded(both, "NIST"), "data/wav.scp": f"a {entry}"})
    assert np.array_equal(clips_of(whole(SequenceDataModule(train="data")))[0], both[:, channel].reshape(len(both), -1))


def test_the_rate_that_a_command_asks_for_is_honoured():
    command = "a ffmpeg -threads 1 -i a.wav -ar 16000 -map_channel 0.0.0 -f wav -threads 1 pipe:1 |"
    write_files(Path(), {"a.wav": encoded(CLIPS[0]), "data/wav.scp": command})
    expected = soxr.resample(CLIPS[0] / np.float32(32768), 8000, 16_000)
    assert np.array_equal(whole(SequenceDataModule(train="data"))["input"][0], expected)


def test_each_toolkit_rounds_in_its_own_way():
    ramp, start, duration = np.arange(100, dtype=np.int16), 10.6 / 8000, 20.6 / 8000
    item = {"id": "a", "start": start, "duration": duration, "channel": 0, "supervisions": []}
    files = {"audio/long.flac": encoded(ramp, "FLAC"), "cuts.jsonl": lines([item | {"recording": corpora.recording()}])}
    files["nemo.json"] = lines([{"audio_filepath": "audio/long.flac", "offset": start, "duration": duration}])
    files |= {
        "k/wav.scp": "r audio/long.flac",
        "k/segments": f"a r {start} {start + duration}\nb r 0.01 -1\nc r 0.01 0.4",
    }
    write_files(Path(), files)
    for name, bounds in {
        "nemo.json": [(10, 30)],
        "cuts.jsonl": [(11, 32)],
        "k": [(11, 31), (80, 100), (80, 100)],
    }.items():
        found = clips_of(whole(SequenceDataModule(train=name)))
        assert [clip[:, 0].tolist() for clip in found] == [list(range(*each)) for each in bounds]


def test_paths_that_lead_to_two_places_need_audio_root(tmp_path):
    source = write_corpus("NeMo", tmp_path)
    write_files(Path(), {"audio/long.flac": encoded(np.zeros(9000), "FLAC")})
    with pytest.raises(DataError, match="from both .* Set audio_root"):
        SequenceDataModule(train=source).setup()
    assert_is_the_corpus(whole(SequenceDataModule(train=source, audio_root=tmp_path)), "NeMo")
    assert not whole(SequenceDataModule(train=source, audio_root="."))["input"].any()


def test_a_file_without_a_transcript_costs_no_other_its_text(tmp_path):
    folder = write_corpus("LibriSpeech", tmp_path, {"set/extra.wav": encoded(CLIPS[0])})
    with pytest.raises(DataError, match="extra.wav has no transcript.*'text': None.*on_error='skip'"):
        SequenceDataModule(train=folder).setup()
    with pytest.warns(UserWarning, match="Skipping 1 of"):
        assert whole(SequenceDataModule(train=folder, on_error="skip"))["text"] == TEXTS
    with pytest.warns(UserWarning, match="1 sample.* have no speaker"):
        batch = whole(SequenceDataModule(train=folder, columns={"text": None}))
    assert "text" not in batch and batch["speaker"] == [name.split("-")[0] for name in IDS] + [""]
    assert len(SequenceDataModule(predict=folder, columns={"speaker": None}).dataset("predict")) == 17


def test_transcripts_that_cannot_be_read_are_not_dropped(tmp_path):
    folder = write_corpus("LJSpeech", tmp_path, {"lj/metadata.csv": f"{IDS[0]}|caf".encode() + b"\xe9|x\n"})
    with pytest.raises(DataError, match="not UTF-8 .*'text': None"):
        SequenceDataModule(train=folder).setup()
    with pytest.warns(UserWarning, match="read as audio alone"):
        assert len(whole(SequenceDataModule(train=folder, columns={"text": None}))["name"]) == 16
    Path(folder, "metadata.csv").write_text("speaker,age\nAda,36\n")
    with pytest.warns(UserWarning, match="read as audio alone"):
        assert len(whole(SequenceDataModule(train=folder))["name"]) == 16


def test_a_source_without_transcripts_costs_no_other_its_text(tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/extra.wav").write_bytes(encoded(CLIPS[0]))
    sources = [write_corpus("NeMo", tmp_path), tmp_path / "bare"]
    with pytest.raises(DataError, match="extra.wav has no transcript"):
        SequenceDataModule(train=sources).setup()
    with pytest.warns(UserWarning, match="Skipping 1 of"):
        assert whole(SequenceDataModule(train=sources, on_error="skip"))["text"] == TEXTS
    assert len(whole(SequenceDataModule(train=sources, columns={"text": None, "speaker": None}))["name"]) == 17


def test_kaldis_text_beside_its_audio_is_not_dropped(tmp_path):
    files = {"a.wav": encoded(CLIPS[0]), "wav.scp": b"a a.wav\n", "text": b"a one\n"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match="give its wav.scp"):
        SequenceDataModule(train=tmp_path).setup()
    assert whole(SequenceDataModule(train=tmp_path / "wav.scp"))["text"] == ["one"]
    assert whole(SequenceDataModule(train=tmp_path, columns={"text": None}))["name"] == ["a"]


def test_columns(tmp_path):
    folder = write_corpus("LJSpeech", tmp_path, {f"lj/wavs/{name}.lab": f"{name}\n" for name in IDS})
    assert whole(SequenceDataModule(train=folder, columns={"text": "normalized_text"}))["text"] == ["other"] * 16
    assert "text" not in whole(SequenceDataModule(train=folder, columns={"text": None}))
    assert whole(SequenceDataModule(train=f"{folder}/wavs", columns={"text": "lab"}))["text"] == IDS
    with pytest.raises(DataError, match="names 'words', which no sample"):
        SequenceDataModule(train=write_corpus("NeMo", tmp_path), columns={"text": "words"}).setup()
    for layout, label in (("NeMo", "text"), ("shards", "txt"), ("Parquet", "text"), ("Common Voice", "sentence")):
        data = SequenceDataModule(train=write_corpus(layout, tmp_path), columns={"label": label})
        assert [data.classes[number] for number in whole(data)["label"]] == TEXTS


def test_a_list_of_sources_is_one_split(tmp_path):
    first, second = (write_corpus("LibriSpeech", tmp_path / name) for name in "ab")
    batch = whole(SequenceDataModule(train=[first, Path(second)]))
    assert batch["name"][::16] == [f"{name}/set/10/5/{IDS[0]}" for name in "ab"] and batch["text"] == TEXTS * 2
    sources = [write_corpus(layout, tmp_path) for layout in ("NeMo", "LJSpeech", "Parquet")]
    with pytest.warns(UserWarning, match="16 sample.* have no speaker"):
        batch = whole(SequenceDataModule(train=sources))
    assert are_equal(clips_of(batch), CLIPS * 3) and batch["text"] == TEXTS * 3
    assert batch["speaker"][16:32] == [""] * 16 and all(batch["speaker"][:16])
    with pytest.raises(DataError, match="repeats"):
        SequenceDataModule(train=[write_corpus(layout, tmp_path) for layout in ("Kaldi", "lhotse cuts")]).setup()
    with pytest.raises(DataError, match="no file at .*absent"):
        SequenceDataModule(train=[first, "absent"]).setup()


def test_a_manifest_names_the_files_of_features(tmp_path):
    source = write_corpus(
        "Kaldi", tmp_path, {f"f0/{name}.f0": np.float32([n, n]).tobytes() for n, name in enumerate(IDS)}
    )
    batch = whole(SequenceDataModule(train=source, inputs=[Feature(tmp_path / "f0", ".f0")]))
    assert batch["input"][:, 0, 0].tolist() == list(range(16)) and batch["text"] == TEXTS


def test_speakers_are_a_field(tmp_path):
    data = SequenceDataModule(train=write_corpus("Kaldi", tmp_path), val_fraction=0.25, group_by="speaker")
    assert len(held := set(data.field("val", "speaker"))) == 1 and not held & set(data.field("train", "speaker"))
    with pytest.raises(ConfigError, match="splits takes a mapping"):
        SequenceDataModule(train="x", splits={"dev": "a"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inspect_knows_each_layout(layout, tmp_path, capsys):
    main(["inspect", write_corpus(layout, tmp_path)])
    printed = capsys.readouterr().out
    assert "utterances: 16, " in printed and "hours" in printed and ("speakers: 4" in printed) == (layout != "LJSpeech")
    arguments = yaml.safe_load(printed)["data"]["init_args"] | {"val_fraction": None, "group_by": None}
    assert_is_the_corpus(whole(SequenceDataModule(**arguments)), layout)


def test_inspect_answers_mixed_rates_and_channels_by_converting(tmp_path, capsys):
    odd = {f"lj/wavs/{THIRD}.wav": encoded(np.zeros((99, 2)), rate=16_000)}
    main(["inspect", write_corpus("LJSpeech", tmp_path, odd)])
    arguments = yaml.safe_load(printed := capsys.readouterr().out)["data"]["init_args"]
    assert (arguments["sample_rate"], arguments["mono"]) == (8000, True) and "on_error" not in arguments
    assert "8000 (15), 16000 (1)" in printed


def test_previews_show_the_transcript(tmp_path):
    data = SequenceDataModule(train=write_corpus("Kaldi", tmp_path))
    assert data.preview(whole(data))["input_audio_1"].caption == f"{IDS[1]}: {TEXTS[1]}"


def test_json_as_python_writes_it(tmp_path):
    rows = [row | {"wer": float("inf"), "score": float("nan"), "speaker": 10**30} for row in corpora.nemo()]
    batch = whole(SequenceDataModule(train=write_corpus("NeMo", tmp_path, {"train.json": lines(rows)})))
    assert batch["text"] == TEXTS and batch["speaker"] == [str(10**30)] * 16


def test_a_large_manifest_adds_no_silence_to_a_segment_that_overshoots(large):
    soundfile.write("a.wav", np.full(8000, 0.5), 8000)
    sound, over = ({"audio_filepath": "a.wav", "offset": 0.5, "duration": each} for each in (0.25, 0.75))
    Path("probed.jsonl").write_text(json.dumps(over))
    assert whole(SequenceDataModule(train="probed.jsonl"))["input_length"].tolist() == [4000]
    Path("unseen.jsonl").write_text(
        "\n".join(map(json.dumps, [sound | {"offset": 0.2}, over, sound | {"offset": 0.1}]))
    )
    with pytest.raises(DataError, match=r"is 1\.000 s long.*on_error='skip'"):
        whole(SequenceDataModule(train="unseen.jsonl"))
    measured = whole(SequenceDataModule(train="unseen.jsonl", on_error="skip"))
    assert sorted(measured["input_length"].tolist()) == [2000, 2000, 4000]
