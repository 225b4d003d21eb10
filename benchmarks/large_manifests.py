"""Starting on a speech manifest of a million lines."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speech import COUNT, RATE, corpus, module, utterances
from benchmarks.startup import print_startup

LINES = 1_000_000


def run(folder: Path) -> None:
    root = corpus(folder)
    sources = {f"{LINES:,} lines of {kind}": _manifest(root, kind) for kind in ("NeMo", "lhotse cuts", "Kaldi")}
    modules = {name: partial(module, source, RATE, folder / "packs") for name, source in sources.items()}
    print_startup("A large manifest: starting up", modules, folder, most_batches=50)


def _manifest(root: Path, kind: str) -> Path:
    """A manifest whose lines each name a stretch of their own, with a transcript of LibriSpeech's usual length."""
    if kind == "Kaldi":
        path = root.parents[2] / kind
    else:
        path = root.parents[2] / f"{kind.split()[0]}.jsonl"
    if path.exists():
        return path
    if kind == "Kaldi":
        _write_kaldi(root, path)
    else:
        as_entry = _nemo if kind == "NeMo" else _cut
        with path.open("w") as file:
            file.writelines(json.dumps(as_entry(row)) + "\n" for row in _rows(root))
    return path


def _write_kaldi(root: Path, folder: Path) -> None:
    folder.mkdir()
    tables = {"segments": "{name} {number} {start} {end}\n", "text": "{name} {text}\n", "utt2spk": "{name} {who}\n"}
    for table, form in tables.items():
        with (folder / table).open("w") as file:
            file.writelines(form.format(**row) for row in _rows(root))
    (folder / "wav.scp").write_text("".join(f"{n} {root}/1-1-{n:04}.flac\n" for n in range(COUNT)))


def _rows(root: Path) -> Iterator[dict[str, Any]]:
    for line in range(LINES):
        number, start = line % COUNT, line // COUNT / 4000
        _, text, frames = utterances()[number % len(utterances())]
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
