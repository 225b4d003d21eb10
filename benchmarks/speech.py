"""LibriSpeech's FLAC files decoded for each batch, and starting on a manifest of a million lines."""

import json
import shutil
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from benchmarks.harness import Pass, compare
from benchmarks.real_data import real_files
from benchmarks.startup import print_startup
from feedline.datamodules import SequenceDataModule

COUNT, BATCH_SIZE, RATE, LINES = 384, 16, 16_000, 1_000_000


def run(folder: Path) -> None:
    torch.set_num_threads(1)
    root = _corpus(folder)
    for rate in (RATE, 8000):
        contenders = {"Feedline": partial(_feedline, root, rate), "lhotse": partial(_lhotse, root, rate)}
        if rate == RATE:
            contenders["Feedline, `pack=True`"] = partial(_feedline, root, rate, pack=True)
            contenders["Limit: `soundfile.read` alone"] = partial(_decoding, root)
        compare(
            f"{COUNT} utterances at {rate:,} Hz, in random order; batch {BATCH_SIZE}; one thread",
            contenders,
            count=lambda batch, rate=rate: int(sum(batch[1])) / rate,
            check=partial(_check, rate),
            unit="seconds",
            forget=partial(shutil.rmtree, folder / "cache", ignore_errors=True),
        )
    sources = {f"{LINES:,} lines of {kind}": _manifest(root, kind) for kind in ("NeMo", "lhotse cuts", "Kaldi")}
    modules = {name: partial(_module, source, RATE, folder / "packs") for name, source in sources.items()}
    print_startup("A large manifest: starting up", modules, folder, most_batches=50)


@cache
def _utterances() -> list[tuple[Path, str, int]]:
    files = real_files("speech-corpora/LibriSpeech/**/*.flac", "some of LibriSpeech")
    transcripts = real_files("speech-corpora/LibriSpeech/**/*.trans.txt", "its transcripts")
    texts = dict(line.split(" ", 1) for each in transcripts for line in each.read_text().splitlines())
    return [(file, texts[file.stem], soundfile.info(file).frames) for file in files]


def _corpus(folder: Path) -> Path:
    """The real files, copied byte for byte."""
    if not (root := folder.absolute() / "librispeech/1/1").exists():
        root.mkdir(parents=True)
        copies = [(f"1-1-{number:04}", *_utterances()[number % len(_utterances())]) for number in range(COUNT)]
        for name, file, *_ in copies:
            (root / f"{name}.flac").write_bytes(file.read_bytes())
        (root / "1-1.trans.txt").write_text("".join(f"{name} {text}\n" for name, _, text, _ in copies))
    return root


def _module(source: Path, rate: int, cache_dir: Path, pack: bool = False) -> SequenceDataModule:
    options = {"pack": pack, "batch_size": BATCH_SIZE, "num_workers": 0, "cache_dir": cache_dir}
    return SequenceDataModule(train=source, sample_rate=rate, **options)


def _feedline(root: Path, rate: int, pack: bool = False) -> Pass:
    loader = _module(root, rate, root.parents[2] / "cache", pack).train_dataloader()
    return lambda: ((batch["input"][..., 0], batch["input_length"], batch["text"]) for batch in loader)


def _lhotse(root: Path, rate: int) -> Pass:
    from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
    from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset, SimpleCutSampler

    texts = dict(line.split(" ", 1) for line in (root / "1-1.trans.txt").read_text().splitlines())
    recordings = RecordingSet.from_recordings(map(Recording.from_file, sorted(root.glob("*.flac"))))
    supervisions = (SupervisionSegment(each.id, each.id, 0, each.duration, text=texts[each.id]) for each in recordings)
    cuts = CutSet.from_manifests(recordings, SupervisionSet.from_segments(supervisions))
    cuts = (cuts if rate == RATE else cuts.resample(rate)).to_eager()
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples())
    sampler = SimpleCutSampler(cuts, max_cuts=BATCH_SIZE, shuffle=True)

    def one_pass() -> Iterator[Any]:
        for batch in map(dataset.__getitem__, sampler):
            yield batch["inputs"], batch["supervisions"]["num_samples"], batch["supervisions"]["text"]

    return one_pass


def _decoding(root: Path) -> Pass:
    files = sorted(root.glob("*.flac"))
    return lambda: ((None, [len(soundfile.read(file, dtype="float32")[0])]) for file in files)


def _check(rate: int, name: str, batch: Any) -> None:
    files = {text: file for file, text, _ in _utterances()}
    for values, length, text in () if name.startswith("Limit") else zip(*batch, strict=True):
        stored = soundfile.read(files[text], dtype="float32")[0][:: RATE // rate]
        if abs(length - len(stored)) > 1 or np.corrcoef(values[: length - 1], stored[: length - 1])[0, 1] < 0.8:
            raise AssertionError(f"{name} gives other values for {text!r}")


def _manifest(root: Path, kind: str) -> Path:
    """Each line names a stretch of its own, and has the length of a transcript of LibriSpeech's training sets."""
    if not (path := root.parents[2] / f"{kind.split()[0]}{'.jsonl' * (kind != 'Kaldi')}").exists():
        if kind == "Kaldi":
            path.mkdir()
            tables = {
                "segments": "{name} {number} {start} {end}\n",
                "text": "{name} {text}\n",
                "utt2spk": "{name} {who}\n",
            }
            for table, form in tables.items():
                with (path / table).open("w") as file:
                    file.writelines(form.format(**row) for row in _rows(root))
            (path / "wav.scp").write_text("".join(f"{n} {root}/1-1-{n:04}.flac\n" for n in range(COUNT)))
        else:
            with path.open("w") as file:
                file.writelines(json.dumps((_nemo if kind == "NeMo" else _cut)(row)) + "\n" for row in _rows(root))
    return path


def _rows(root: Path) -> Iterator[dict[str, Any]]:
    for line in range(LINES):
        number, start = line % COUNT, line // COUNT / 4000
        _, text, frames = _utterances()[number % len(_utterances())]
        names = {"name": f"{line % 2338}-{line:07}", "who": str(line % 2338), "path": f"{root}/1-1-{number:04}.flac"}
        yield names | {"number": number, "start": start, "end": frames / RATE, "text": (f"{text} " * 9)[:180]}


def _nemo(row: dict[str, Any]) -> dict[str, Any]:
    times = {"offset": row["start"], "duration": round(row["end"] - row["start"], 5)}
    return {"audio_filepath": row["path"], **times, "text": row["text"], "speaker": row["who"]}


def _cut(row: dict[str, Any]) -> dict[str, Any]:
    common = {"id": row["name"], "duration": round(row["end"] - row["start"], 5), "channel": 0}
    supervision = common | {"recording_id": str(row["number"]), "start": 0, "text": row["text"], "speaker": row["who"]}
    source = {"type": "file", "channels": [0], "source": row["path"]}
    recording = {"id": str(row["number"]), "sources": [source], "sampling_rate": RATE, "duration": row["end"]}
    return common | {"start": row["start"], "supervisions": [supervision], "recording": recording, "type": "MonoCut"}
