"""Target audio in manifests, SpeechBrain's JSON, lhotse's windows and stated rates."""

import json
from pathlib import Path

import numpy as np
import pytest
import soxr

from feedline import ConfigError, DataError
from feedline.datamodules import Feature, SequenceDataModule
from support.corpora import encoded, lines, whole
from support.pictures import tar_bytes, write_files

RAMP = np.arange(8000, dtype=np.int16)
SOUNDS = {"mix/a.wav": encoded(RAMP), "s1/a.wav": encoded(RAMP + 1), "s2/a.wav": encoded(RAMP + 2)}


def values(batch, key="input"):
    rows = zip(batch[key], batch[f"{key}_length"], strict=True)
    return [(row[:length] * 32768).T.tolist() for row, length in rows]


def ramps(first, stop, *offsets):
    return [list(range(first + offset, stop + offset)) for offset in offsets]


def recording(path, rate=8000):
    source = {"type": "file", "channels": [0], "source": path}
    return {"id": path, "sources": [source], "sampling_rate": rate, "duration": 1.0}


def cut(name, start, duration, supervisions=(), **more):
    times = {"id": name, "start": start, "duration": duration, "channel": 0, "type": "MonoCut"}
    return times | {"recording": recording("mix/a.wav"), "supervisions": list(supervisions)} | more


@pytest.fixture(autouse=True)
def sounds():
    write_files(Path(), SOUNDS)


@pytest.mark.parametrize("pack", [True, False])
def test_librimix_gives_its_sources_unasked(pack):
    header = "mixture_ID,mixture_path,source_1_path,source_2_path,noise_path,length"
    paths = ",".join(str(Path(folder, "a.wav").absolute()) for folder in ("mix", "s1", "s2", "s1"))
    write_files(Path(), {"metadata/mixture.csv": f"\ufeff{header}\r\na,{paths},8000\r\n"})
    data = SequenceDataModule(train="metadata/mixture.csv", predict="metadata/mixture.csv", pack=pack)
    assert values(whole(data)) == [ramps(0, 8000, 0)] and values(whole(data), "output") == [ramps(0, 8000, 1, 2)]
    assert "output" not in whole(data, "predict")
    assert "output" not in whole(SequenceDataModule(train="metadata/mixture.csv", columns={"output": None}))
    chosen = SequenceDataModule(train="metadata/mixture.csv", columns={"output": "source_2_path"})
    assert values(whole(chosen), "output") == [ramps(0, 8000, 2)]


def place(folder):
    return {"file": f"{{data_root}}/{folder}/a.wav", "start": 2000, "stop": 3000}


SEGMENTS = {
    "table": (
        {"m.csv": "in,one,two,start,end\nmix/a.wav,s1/a.wav,s2/a.wav,0.25,0.375"},
        {"audio": "in", "output": ["one", "two"], "start": "start", "end": "end"},
    ),
    "NeMo": (
        {
            "m.json": lines(
                [{"audio_filepath": "mix/a.wav", "x": "s1/a.wav", "y": "s2/a.wav", "offset": 0.25, "duration": 0.125}]
            )
        },
        {"output": ["x", "y"]},
    ),
    "Kaldi": (
        {
            "k/wav.scp": "r mix/a.wav",
            "k/spk1.scp": "r s1/a.wav",
            "k/spk2.scp": "r s2/a.wav",
            "k/segments": "u r 0.25 0.375",
        },
        {"output": ["spk1.scp", "spk2.scp"]},
    ),
    "lhotse": (
        {"m.jsonl": lines([cut("u", 0.25, 0.125, custom={"x": recording("s1/a.wav"), "y": recording("s2/a.wav")})])},
        {"output": ["x", "y"]},
    ),
    "SpeechBrain": (
        {"m.json": json.dumps({"u": {"mix_wav": place("mix"), "s2_wav": place("s2"), "s1_wav": place("s1")}})},
        None,
    ),
}


@pytest.mark.parametrize("layout", SEGMENTS)
def test_targets_are_cut_with_their_segment(layout):
    files, columns = SEGMENTS[layout]
    write_files(Path(), files)
    data = SequenceDataModule(train=next(iter(files)), columns=columns)
    assert values(whole(data)) == [ramps(2000, 3000, 0)] and values(whole(data), "output") == [ramps(2000, 3000, 1, 2)]
    assert data.hparams["columns"] == columns
    Path("s2/a.wav").unlink()
    with pytest.raises(DataError, match="s2/a.wav"):
        SequenceDataModule(train=next(iter(files)), columns=columns).setup()


@pytest.mark.parametrize("source", ["set", "set.tar"])
def test_targets_beside_their_files_and_in_shards(source):
    pair = {"a.clean.wav": SOUNDS["s1/a.wav"], "a.wav": SOUNDS["mix/a.wav"]}
    write_files(Path(), {"set.tar": tar_bytes(pair)} | {f"set/{name}": content for name, content in pair.items()})
    batch = whole(SequenceDataModule(train=source, columns={"output": "clean.wav"}))
    assert values(batch) == [ramps(0, 8000, 0)] and values(batch, "output") == [ramps(0, 8000, 1)]


def test_a_row_without_its_target_is_named_or_skipped():
    rows = [{"audio_filepath": "s2/a.wav"}, {"audio_filepath": "mix/a.wav", "clean": "s1/a.wav"}]
    options = {"train": write_files(Path(), {"m.json": lines(rows)}) / "m.json", "columns": {"output": "clean"}}
    with pytest.raises(DataError, match="line 1 .* no file of target audio under 'clean'"):
        SequenceDataModule(**options).setup()
    with pytest.warns(UserWarning, match="Skipping 1"):
        assert values(whole(SequenceDataModule(**options, on_error="skip")), "output") == [ramps(0, 8000, 1)]
    with pytest.raises(ConfigError, match="in one way"):
        SequenceDataModule(**options, outputs=[Feature("s1", ".wav")])


def test_a_folder_of_outputs_may_hold_recordings_or_segments():
    files = {"k/wav.scp": "r mix/a.wav", "k/segments": "a r 0.25 0.375\nb r 0.5 0.75"}
    files |= {"cut/a.wav": encoded(RAMP[2000:3000] + 1), "cut/b.wav": encoded(RAMP[4000:6000] + 1)}
    write_files(Path(), files | {"f0/a.f0": np.ones(100, "<f4").tobytes()})
    for folder in ("s1", "cut"):
        batch = whole(SequenceDataModule(train="k", outputs=[Feature(folder, ".wav")]))
        assert values(batch, "output") == [ramps(2000, 3000, 1), ramps(4000, 6000, 1)]
    with pytest.raises(DataError, match="only audio is cut to match"):
        SequenceDataModule(train="k", outputs=[Feature("f0", ".f0", resolution=80)]).setup()


ENTRIES = {
    "first": {"wav": "{data_root}/s1/a.wav", "length": 1.0, "words": "café", "spk_id": "7", "emo": "calm"},
    "second": {"wav": {"file": "{data_root}/mix/a.wav", "start": 7001}, "words": "b", "spk_id": "8", "emo": "sad"},
    "third": {"wav": {"file": "mix/a.wav", "start": 11, "stop": 14}, "words": "c", "spk_id": "8", "emo": "calm"},
}


@pytest.mark.parametrize("indent", [None, 2])
def test_speechbrains_json(indent):
    text = json.dumps(ENTRIES, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    write_files(Path(), {"save/train.json": f"\ufeff{text}\n"})
    batch = whole(SequenceDataModule(train="save/train.json", columns={"label": "emo"}))
    assert values(batch) == [ramps(0, 8000, 1), ramps(7001, 8000, 0), ramps(11, 14, 0)]
    assert (batch["name"], batch["text"], batch["speaker"]) == (list(ENTRIES), ["café", "b", "c"], ["7", "8", "8"])
    assert batch["label"].tolist() == [0, 1, 0]


SEGMENT = {"wav": "{data_root}/mix/a.wav", "duration": 0.5, "wrd": "a b", "speaker_id": "x"}
SPEECHBRAIN_SEGMENTS = {
    "samples.json": json.dumps({"one": SEGMENT | {"start": 2000, "stop": 6000}}),
    "samples.csv": "ID,duration,wav,start,stop,spk_id,wrd\none,0.5,mix/a.wav,2000,6000,x,a b\n",
    "options.csv": (
        "\ufeffID, duration, wav, wav_format, wav_opts, spk_id, wrd\r\n\r\n"
        "one, 0.5, $data_root/mix/a.wav, wav, start:2000 stop:6000, x, a b\r\n"
    ),
}


@pytest.mark.parametrize("name", SPEECHBRAIN_SEGMENTS)
def test_speechbrains_segments_in_samples(name):
    write_files(Path(), {name: SPEECHBRAIN_SEGMENTS[name]})
    batch = whole(SequenceDataModule(train=name))
    assert values(batch) == [ramps(2000, 6000, 0)]
    assert (batch["name"], batch["text"], batch["speaker"]) == (["one"], ["a b"], ["x"])


def test_speechbrains_chunks_may_state_the_duration_of_their_whole_file():
    long = np.resize(RAMP, 20 * 8000)
    table = "ID,duration,wav,start,stop,spk_id\na,20.0,long.wav,0,24000,x\nb,20.0,long.wav,24001,48001,x\n"
    write_files(Path(), {"long.wav": encoded(long), "m.csv": table})
    assert values(whole(SequenceDataModule(train="m.csv"))) == [[long[:24000].tolist()], [long[24001:48001].tolist()]]
    write_files(Path(), {"ms.csv": "ID,duration,wav,start,stop\na,5.0,long.wav,1000,6000\n"})
    with pytest.raises(DataError, match="has the column 'start'"):
        SequenceDataModule(train="ms.csv").setup()


def test_speechbrains_segments_in_seconds_must_be_named():
    write_files(Path(), {"m.json": json.dumps({"one": SEGMENT | {"start": 0.25, "stop": 0.75}})})
    with pytest.raises(DataError, match="has the column 'start'"):
        SequenceDataModule(train="m.json").setup()
    named = SequenceDataModule(train="m.json", columns={"start": "start", "end": "stop"})
    assert values(whole(named)) == [ramps(2000, 6000, 0)]
    assert values(whole(SequenceDataModule(train="m.json", columns={"start": None}))) == [ramps(0, 8000, 0)]


@pytest.mark.parametrize("options", ["", "start:5 stop:9"])
def test_speechbrains_csv_gives_its_texts_and_speakers(options):
    table = f"ID,duration,wav,wav_opts,spk_id,wrd\n1,1.0,s1/a.wav,,x,a\n2,1.0,mix/a.wav,{options},y,b\n"
    batch = whole(SequenceDataModule(train=write_files(Path(), {"m.csv": table}) / "m.csv"))
    assert values(batch) == [ramps(0, 8000, 1), ramps(5, 9, 0) if options else ramps(0, 8000, 0)]
    assert (batch["text"], batch["speaker"]) == (["a", "b"], ["x", "y"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(ENTRIES)[:-9], "cut or damaged JSON"),
        (json.dumps(ENTRIES).replace("third", "first"), "'first' .* repeats"),
        (json.dumps(ENTRIES).replace("14", "9"), "'third' .* no start and later stop"),
        (json.dumps(ENTRIES).replace("7001", "9000"), "'second' .* runs from 1.125 s"),
        (json.dumps(ENTRIES | {"fourth": 3}, indent=1), "'fourth' .* names no single audio file"),
        ('{"a": {"b": 1}}', "first entry has only 'b'"),
        ('{"a": {"x": "s1/a.wav", "y": "s2/a.wav"}}', "could each be the audio"),
        ('{"a": ' * 100_000, "cut or damaged JSON"),
    ],
    ids=range(8),
)
def test_bad_speechbrain_json(text, message):
    with pytest.raises(DataError, match=message):
        SequenceDataModule(train=write_files(Path(), {"m.json": text}) / "m.json").setup()


def test_windows_that_share_a_supervision():
    said = {"id": "said", "duration": 0.5, "channel": 0, "text": "two words", "speaker": "x"}
    windows = [cut(f"w-{n}", n / 4, 0.25, [said | {"start": 0.125 - n / 4}]) for n in range(3)]
    write_files(Path(), {"cuts.jsonl": lines(windows)})
    with pytest.warns(UserWarning, match="read whole and once"):
        batch = whole(SequenceDataModule(train="cuts.jsonl"))
    assert values(batch) == [ramps(1000, 5000, 0)] and batch["text"] == ["two words"]
    batch = whole(SequenceDataModule(train="cuts.jsonl", columns={"text": None}))
    assert values(batch) == [ramps(1000, 2000, 0), ramps(2000, 4000, 0), ramps(4000, 5000, 0)]
    assert batch["name"] == ["w-0", "w-1", "w-2"] and batch["speaker"] == ["x"] * 3


def stereo(offset):
    path = f"stereo-{offset}.wav"
    write_files(Path(), {path: encoded(np.stack([RAMP + offset, RAMP + offset + 1], 1))})
    return recording(path) | {"sources": [{"type": "file", "channels": [0, 1], "source": path}]}


@pytest.mark.parametrize("duration", [0.5, 1.0])
def test_channels_that_share_a_supervision_are_all_read(duration):
    said = {"id": "said", "start": 0, "duration": 0.5, "text": "two words"}
    cuts = [cut(f"c-{n}", 0, duration, [said | {"channel": n}], recording=stereo(0), channel=n) for n in range(2)]
    batch = whole(SequenceDataModule(train=write_files(Path(), {"cuts.jsonl": lines(cuts)}) / "cuts.jsonl"))
    assert values(batch) == [ramps(0, 4000, 0), ramps(0, 4000, 1)] and batch["name"] == ["said", "said:1"]


def test_lhotses_marks_on_a_target_are_followed_or_refused():
    def batch(**custom):
        write_files(Path(), {"cuts.jsonl": lines([cut("u", 0.25, 0.125, recording=stereo(0), custom=custom)])})
        return whole(SequenceDataModule(train="cuts.jsonl", columns={"output": "x"}))

    assert values(batch(x=stereo(5), x_channel_selector=[0]), "output") == [ramps(2000, 3000, 5)]
    files = [{"type": "file", "channels": [n], "source": f"s{n + 1}/a.wav"} for n in range(2)]
    assert values(batch(x=stereo(5) | {"sources": files}, x_channel_selector=1), "output") == [ramps(2000, 3000, 2)]
    with pytest.raises(DataError, match="selects other channels"):
        batch(x=stereo(5), x_channel_selector=[1])
    with pytest.raises(DataError, match="marks 'x' as unaligned"):
        batch(x=recording("s1/a.wav"), x_unaligned=True)


@pytest.mark.parametrize(
    "options",
    [
        {"train": "m.csv", "columns": {"output": "x"}},
        {"train": "cuts.jsonl", "columns": {"output": "x"}},
        {"train": "mix", "outputs": [Feature("fast", ".wav")]},
    ],
)
def test_a_target_at_another_rate_does_not_drift(options):
    fast = np.arange(8400, dtype=np.int16)
    cuts = [cut("u", 0, 1.0, custom={"x": recording("fast/a.wav", 8400)})]
    files = {"m.csv": "path,x\nmix/a.wav,fast/a.wav", "cuts.jsonl": lines(cuts)}
    write_files(Path(), files | {"fast/a.wav": encoded(fast, rate=8400)})
    with pytest.raises(DataError, match="8000 Hz .* 8400 Hz, so they would drift apart. Set sample_rate"):
        SequenceDataModule(**options).setup()
    batch = whole(SequenceDataModule(**options, sample_rate=8400))
    assert values(batch, "output") == [[fast.tolist()]] and batch["input_length"].tolist() == [8400]


@pytest.mark.parametrize("trusted", [False, True])
def test_a_stated_rate_is_honoured(trusted, monkeypatch):
    if trusted:
        monkeypatch.setattr("feedline.datamodules.sequences.audio_track.MOST_CHECKED", 0)
        monkeypatch.setattr("feedline.datamodules.sequences.audio_track._PROBED", 1)
    cuts = [cut(str(n), 0.5, 0.25, recording=recording(path, 4000)) for n, path in enumerate(["slow.wav", "s1/a.wav"])]
    write_files(Path(), {"slow.wav": encoded(RAMP[:4000], rate=4000), "cuts.jsonl": lines(cuts)})
    batch = whole(SequenceDataModule(train="cuts.jsonl"))
    assert values(batch)[0] == ramps(2000, 3000, 0)
    assert np.array_equal(batch["input"][1, :, 0], soxr.resample((RAMP[4000:6000] + 1) / np.float32(32768), 8000, 4000))
