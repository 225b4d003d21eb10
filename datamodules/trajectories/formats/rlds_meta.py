"""The two JSON files of an RLDS set: its splits' shards, and the features of its episodes."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.text import decode_json
from feedline.codecs.tfrecord import MOST_FEATURES
from feedline.datamodules.trajectories.formats.base import MOST_EPISODES, MOST_FRAME_VALUES, NUMBER_TYPES, json_field
from feedline.datamodules.trajectories.formats.rlds_features import RldsFeature
from feedline.errors import DataError, DecodeError, UnsupportedError, listed
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

INFO, FEATURES = "dataset_info.json", "features.json"
SHARD_FILE = re.compile(r".+\.tfrecord-[0-9]+(-of-[0-9]+)?")

_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MOST_JSON_BYTES, _MOST_SHARDS, _MOST_NAME_CHARACTERS = 2**26, 2**18, 1024
_MOST_DEPTH, _MOST_AXES = 16, 16
_LEAST_SHARD_DIGITS = 5
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_KIND_OF_CLASS = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "Text": "text",
    "ClassLabel": "classLabel",
    "BBoxFeature": "boundingBox",
}
_FIXED_TENSORS = {"text": ((), "string"), "classLabel": ((), "int64"), "boundingBox": ((4,), "float32")}

Declared = RldsFeature | str | DecodeError
"""A feature, or else why it is not served, or why it is refused."""


class Shard(NamedTuple):
    """A shard's file name, and the numbers of its episodes."""

    name: str
    numbers: range
    """The numbers of the shard's episodes, which are counted through all splits."""


def holds_rlds(folder: Entry) -> bool:
    return (folder / FEATURES).is_file and (folder / INFO).is_file


def read_splits(folder: Entry) -> dict[str, list[Shard]]:
    """The shards of each split that has episodes."""
    file = folder / INFO
    info = file.decode(decode_json, _MOST_JSON_BYTES)
    splits: dict[str, list[Shard]] = {}
    episodes = shards = 0
    with reading(file):
        dataset = json_field(info, "name", str)
        if info.get("fileFormat", "tfrecord") != "tfrecord":
            raise UnsupportedError(f"its files are {info['fileFormat']!r:.80}, and only 'tfrecord' is read")
        for split in json_field(info, "splits", list):
            name = json_field(split, "name", str, "a split")
            lengths = _whole_numbers(split.get("shardLengths", []), "shardLengths")
            shards += len(lengths)
            if min(lengths, default=0) < 0 or name in splits:
                raise DecodeError(f"its split {name!r} is there twice, or has a negative length")
            if shards > _MOST_SHARDS or episodes + sum(lengths) > MOST_EPISODES:
                raise UnsupportedError(f"it passes the limit of {_MOST_SHARDS:,} shards or {MOST_EPISODES:,} episodes")
            template = str(split.get("filepathTemplate") or _USUAL_TEMPLATE)
            for place, length in enumerate(lengths):
                if length:
                    shard_name = _shard_name(template, dataset, name, place, len(lengths))
                    splits.setdefault(name, []).append(Shard(shard_name, range(episodes, episodes + length)))
                episodes += length
        if not splits:
            raise DecodeError("it lists no episodes")
        if len({shard.name for own in splits.values() for shard in own}) < sum(map(len, splits.values())):
            raise DecodeError("its filepathTemplate gives several shards one name")
    return splits


def _shard_name(template: str, dataset: str, split: str, place: int, count: int) -> str:
    digits = max(len(str(count)), _LEAST_SHARD_DIGITS)
    values = {
        "DATASET": dataset,
        "SPLIT": split,
        "FILEFORMAT": "tfrecord",
        "SHARD_INDEX": f"{place:0{digits}}",
        "NUM_SHARDS": f"{count:0{digits}}",
        "SHARD_X_OF_Y": f"{place:0{digits}}-of-{count:0{digits}}",
    }
    if len(template) + len(dataset) + len(split) > _MOST_NAME_CHARACTERS:
        raise DecodeError(f"the names of its shards pass the limit of {_MOST_NAME_CHARACTERS:,} characters")
    name = re.sub(r"\{(\w+)\}", lambda field: values.get(field[1], field[0]), template)
    if "{" in name or not {"", ".."}.isdisjoint(name.replace("\\", "/").split("/")):
        raise DecodeError(f"its shard {name!r:.80} has unknown fields, or leads out of the set")
    return name


def read_features(folder: Entry) -> dict[str, Declared]:
    """The declared features. Those of the steps are named without `steps/`."""
    file = folder / FEATURES
    stored = file.decode(decode_json, _MOST_JSON_BYTES)
    with reading(file):
        kind, content = _kind_and_content(stored)
        members = _members(content) if kind == "featuresDict" else {}
        if "steps" not in members or _kind_and_content(members["steps"])[0] != "sequence":
            raise DataError(f"{folder} has {listed(members)} and no sequence of steps, so it is not RLDS. Give one.")
        step = json_field(_kind_and_content(members["steps"])[1], "feature", dict, "its steps")
        features = {path.removeprefix("steps/"): leaf for path, leaf in _leaves(step, "steps")}
        for name, member in members.items():
            for path, leaf in _leaves(member, name) if name != "steps" else ():
                features[f"episode/{path}" if path in features else path] = leaf
        if len(features) > MOST_FEATURES:
            raise UnsupportedError(f"it has more features than the limit of {MOST_FEATURES:,}")
    return features


def _leaves(stored: Any, path: str, lengths: tuple[int, ...] = ()) -> Iterator[tuple[str, Declared]]:
    """The features at and below this one, by their paths.

    Args:
        lengths: The lengths of the sequences around it, apart from the steps. -1 stands for any.
    """
    if path.count("/") + len(lengths) > _MOST_DEPTH:
        raise UnsupportedError(f"its features pass the limit of {_MOST_DEPTH} nested levels")
    kind, content = _kind_and_content(stored)
    if kind == "featuresDict":
        for name, member in _members(content).items():
            yield from _leaves(member, f"{path}/{name}", lengths)
    elif kind == "sequence":
        length = _whole_numbers([content.get("length", 0)], "length")
        yield from _leaves(json_field(content, "feature", dict, repr(path)), path, (*lengths, *length))
    else:
        yield path, _leaf(kind, content, path, lengths)


def _leaf(kind: str, content: dict[str, Any], path: str, lengths: tuple[int, ...]) -> Declared:
    if kind in _FIXED_TENSORS:
        shape, dtype = _FIXED_TENSORS[kind]
    elif kind in ("tensor", "image"):
        sides = content.get("shape", [])
        shape = _whole_numbers(sides.get("dimensions", []) if isinstance(sides, dict) else sides, "shape")
        dtype = json_field(content, "dtype", str, repr(path))
    else:
        return f"it holds {kind}, and not numbers, pictures or text"
    encoding = "image" if kind == "image" else str(content.get("encoding") or "none").lower()
    is_text = dtype in ("string", "object", "str")
    if not is_text and dtype not in NUMBER_TYPES:
        return f"it holds {dtype}, and not numbers, pictures or text"
    if encoding not in ("none", "bytes", "zlib", "image") or len(shape) > _MOST_AXES:
        return f"it has the encoding {encoding!r} and {len(shape)} axes"
    if (is_text and shape not in ((), (1,))) or (lengths and (is_text or encoding != "none")):
        return "it holds a list of texts or of encoded arrays"
    shape = (*lengths, *shape)
    is_sized_later = kind == "image" and len(shape) == 3
    if 0 in shape or (min(shape, default=1) < 0 and not is_sized_later):
        return "it has no fixed size"
    if abs(prod(shape)) > MOST_FRAME_VALUES:
        return DecodeError(f"its frames of {list(shape)} pass the limit of {MOST_FRAME_VALUES:,} values")

    in_steps = path.startswith("steps/")
    is_ragged = len(lengths) + int(in_steps) > 1
    return RldsFeature(
        path=f"{path}/ragged_flat_values" if is_ragged else path,
        shape=() if is_text else shape,
        dtype=np.dtype(object if is_text else dtype),
        encoding=encoding,
        in_steps=in_steps,
        is_optional=bool(content.get("optional")),
    )


def _kind_and_content(stored: Any) -> tuple[str, dict[str, Any]]:
    """A feature's kind and content, from the JSON of today's TensorFlow Datasets or the older one with a `type`."""
    if not isinstance(stored, dict):
        raise DecodeError(f"it has {stored!r:.80} for a feature")
    class_name = str(stored.get("type") or stored.get("pythonClassName", "an unknown kind")).rpartition(".")[2]
    if "type" not in stored:
        kind = next((kind for kind in _KIND_OF_CLASS.values() if kind in stored), None)
        return (kind, json_field(stored, kind, dict)) if kind else (class_name, {})
    kind = _KIND_OF_CLASS.get(class_name, class_name)
    content = stored.get("content")
    if isinstance(content, str):
        content = decode_json(content.encode(errors="replace"))
    if not isinstance(content, dict):
        raise DecodeError(f"it has {content!r:.80} for a feature")
    if kind == "featuresDict" and "proto_cls" not in stored:
        content = {"features": content}
    return kind, content


def _members(content: dict[str, Any]) -> dict[str, Any]:
    """A dict's features in the order of their names, as the stored order differs from one writing to the next."""
    members = json_field(content, "features", dict, "a dict of features") if content else {}
    return dict(sorted(members.items()))


def _whole_numbers(stored: Any, name: str) -> tuple[int, ...]:
    """Protobuf's JSON has them as strings. Older files have null for -1."""
    if not isinstance(stored, list):
        raise DecodeError(f"it has {stored!r:.80} for {name!r}")
    texts = ["-1" if each is None else str(each) for each in stored]
    if not all(map(_WHOLE_NUMBER.fullmatch, texts)):
        raise DecodeError(f"it has {stored!r:.80} for {name!r}")
    return tuple(map(int, texts))
