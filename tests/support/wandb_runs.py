"""Reads an offline W&B run back from its log, which is laid out like LevelDB's."""

import json
import struct
from pathlib import Path

import wandb
from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7


def history(folder):
    """The logged rows of the one run below `folder`. A media entry gains `file`, its absolute path."""
    wandb.teardown()  # older versions write the end of the log only as their service stops
    logs = sorted(Path(folder).glob("wandb/offline-run-*/run-*.wandb"))
    assert len({log.name for log in logs}) == 1, f"{logs} are not the parts of one run"
    return [row for log in logs for row in _rows(log)]


def _rows(log):
    rows = []
    for record in _records(log.read_bytes()):
        row = {}
        for item in record.history.item:
            *parents, name = item.nested_key or [item.key]
            place = row
            for parent in parents:
                place = place.setdefault(parent, {})
            place[name] = json.loads(item.value_json)
        for entry in row.values():
            if isinstance(entry, dict) and "path" in entry:
                entry["file"] = log.parent / "files" / entry["path"]
        rows += [row] if row else []
    return rows


def _records(content):
    offset, pending = _HEADER, b""
    while offset + _HEADER <= len(content):
        if -offset % _BLOCK < _HEADER:
            offset += -offset % _BLOCK
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        pending += content[offset + _HEADER : offset + _HEADER + length]
        offset += _HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""
