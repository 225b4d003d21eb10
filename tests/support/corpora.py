"""One small corpus of noise and made-up words, in each layout."""

import gzip
import io
import json

import numpy as np
import soundfile

from support.pictures import tar_bytes, write_files

RATE = 8000
TEXTS = ['"an open quote', "café, naïve", "a  b", "'x' \\ y", '"all quoted"', "雨です", "seven", "eight; nine"] * 2
SPEAKERS = [str(10 + number // 4) for number in range(len(TEXTS))]
IDS = [f"{speaker}-5-{number:04}" for number, speaker in enumerate(SPEAKERS)]
CLIPS = [np.random.default_rng(n).integers(-9999, 9999, (80 + 8 * n, 1), np.int16) for n in range(len(TEXTS))]
STARTS = np.cumsum([8, *(len(clip) + 8 for clip in CLIPS)])[:-1].tolist()
ROWS = list(zip(IDS, TEXTS, SPEAKERS, CLIPS, STARTS, strict=True))


def encoded(samples, kind="WAV", rate=RATE, **options):
    soundfile.write(content := io.BytesIO(), samples, rate, format=kind, **options)
    return content.getvalue()


def lines(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows).encode()


def clip_files(folder, suffix="wav"):
    kind = "WAV" if suffix == "wav" else "FLAC"  # also under the name .mp3, which keeps the values exact
    return {f"{folder}/{name}.{suffix}": encoded(clip, kind) for name, _, _, clip, _ in ROWS}


def long_file():
    return {
        "audio/long.flac": encoded(np.concatenate([part for clip in CLIPS for part in (clip[:8] * 0, clip)]), "FLAC")
    }


def recording():
    source = {"type": "file", "channels": [0], "source": "audio/long.flac"}
    return {"id": "long", "sources": [source], "sampling_rate": RATE, "duration": (STARTS[-1] + 200) / RATE}


def supervisions():
    return [
        {"id": name, "recording_id": "long", "start": start / RATE, "duration": len(clip) / RATE, "channel": 0}
        | {"text": text, "speaker": speaker}
        for name, text, speaker, clip, start in ROWS
    ]


def cuts():
    return [
        {"id": f"cut{n}", "start": each["start"], "duration": each["duration"], "channel": 0, "type": "MonoCut"}
        | {"supervisions": [each | {"start": 0}], "recording": recording()}
        for n, each in enumerate(supervisions())
    ]


def nemo():
    return [
        {"audio_filepath": "audio/long.flac", "offset": each["start"]}
        | {key: each[key] for key in ("duration", "text", "speaker")}
        for each in supervisions()
    ]


def _librispeech():
    files = {f"set/{speaker}/5/{name}.flac": encoded(clip, "FLAC") for name, _, speaker, clip, _ in ROWS}
    for speaker in set(SPEAKERS):
        own = (f"{name} {text}" for name, text, other, *_ in ROWS if other == speaker)
        files[f"set/{speaker}/5/{speaker}-5.trans.txt"] = lines(own)
    return files, "set"


def _kaldi(files):
    described = {"text": zip(IDS, TEXTS, strict=True), "utt2spk": zip(IDS, SPEAKERS, strict=True)}
    return files | {f"data/train/{name}": lines(map(" ".join, rows)) for name, rows in described.items()}, "data/train"


def _parquet():
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [
        {"audio": {"bytes": encoded(clip), "path": f"{name}.wav"}, "text": text, "speaker_id": int(speaker)}
        for name, text, speaker, clip, _ in ROWS
    ]
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO(), 5)
    return {"set.parquet": content.getvalue()}, "set.parquet"


def _shards():
    members = [
        [
            (f"{name}.flac", encoded(clip, "FLAC")),
            (f"{name}.txt", text.encode()),
            (f"{name}.json", lines([{"speaker": who}])),
        ]
        for name, text, who, clip, _ in ROWS
    ]
    halves = (dict(member for sample in half for member in sample) for half in (members[:8], members[8:]))
    return {f"shard-{n}.tar": tar_bytes(half) for n, half in enumerate(halves)}, "shard-{0..1}.tar"


def _quoted(text):
    return '"' + text.replace('"', '""') + '"'


LAYOUTS = {
    "LibriSpeech": _librispeech,
    "LJSpeech": lambda: (
        clip_files("lj/wavs") | {"lj/metadata.csv": lines(f"{name}|{text}|other" for name, text, *_ in ROWS)},
        "lj",
    ),
    "Common Voice": lambda: (
        clip_files("en/clips", "mp3")
        | {
            "en/train.tsv": lines(["client_id\tpath\tsentence\tage", *(f"{s}\t{n}.mp3\t{t}\t" for n, t, s, *_ in ROWS)])
        },
        "en/train.tsv",
    ),
    "Kaldi": lambda: _kaldi(
        clip_files("audio", "flac")
        | {"data/train/wav.scp": lines(f"{name} flac -c -d -s audio/{name}.flac |" for name in IDS)}
    ),
    "Kaldi segments": lambda: _kaldi(
        long_file()
        | {"data/train/wav.scp": b"long audio/long.flac\n"}
        | {"data/train/segments": lines(f"{n} long {at / RATE} {(at + len(c)) / RATE}" for n, _, _, c, at in ROWS)}
    ),
    "NeMo": lambda: (long_file() | {"train.json": lines(nemo())}, "train.json"),
    "lhotse cuts": lambda: (
        long_file() | {"m/cuts.jsonl.gz": gzip.compress(lines(cuts()), mtime=0)},
        "m/cuts.jsonl.gz",
    ),
    "lhotse array": lambda: (long_file() | {"cuts.json": json.dumps(cuts(), indent=2).encode()}, "cuts.json"),
    "lhotse supervisions": lambda: (
        long_file() | {"m/recordings.jsonl": lines([recording()]), "m/supervisions.jsonl": lines(supervisions())},
        "m/supervisions.jsonl",
    ),
    "audiofolder": lambda: (
        clip_files("set")
        | {
            "set/metadata.csv": lines(
                ["file_name,transcription,speaker", *(f"{n}.wav,{_quoted(t)},{s}" for n, t, s, *_ in ROWS)]
            )
        },
        "set",
    ),
    "shards": _shards,
    "Parquet": _parquet,
    "packed folder": lambda: ({"set.tar": tar_bytes(_librispeech()[0])}, "set.tar"),
}


def write_corpus(layout, folder, changed=None):
    """Returns the source. `changed` maps a file's name to its other content, or to a function of its own."""
    files, source = LAYOUTS[layout]()
    for name, change in (changed or {}).items():
        files[name] = change(files[name]) if callable(change) else change
    write_files(folder, {name: content for name, content in files.items() if content is not None})
    return f"{folder}/{source}"


def clips_of(batch):
    """As int16, without their padding."""
    rows = zip(batch["input"], batch["input_length"], strict=True)
    return [(values[:length].numpy() * 32768).round().astype(np.int16) for values, length in rows]


def whole(data, split="train"):
    return data.batch(split, range(len(data.dataset(split))))


def are_equal(clips, others):
    return len(clips) == len(others) and all(map(np.array_equal, clips, others))


def assert_is_the_corpus(batch, layout):
    assert are_equal(clips_of(batch), CLIPS) and batch["text"] == TEXTS
    assert batch.get("speaker") == (None if layout == "LJSpeech" else SPEAKERS)


def with_line(number, new):
    def change(content):
        rows = content.decode().split("\n")
        rows[number - 1] = new if isinstance(new, str) else json.dumps(new(json.loads(rows[number - 1])))
        return "\n".join(rows).encode()

    return change
