"""The ways that programs lay images out in a database, and how to tell them apart.

Readers raise `DecodeError` with what they found. `DecodedImages` adds the file, the key and the fix.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from feedline.codecs import is_image_file
from feedline.codecs.caffe import is_annotated_datum, parse_datum
from feedline.codecs.guard import Encoded
from feedline.codecs.msgpack_values import decode_msgpack
from feedline.codecs.pickles import load_plain
from feedline.errors import DataError, DecodeError
from feedline.storage.base import Storage
from feedline.storage.failures import retried
from feedline.util.texts import FlatTexts

Label = int | str | None
Stored = tuple[np.ndarray | Encoded, Label]
"""[C, H, W] pixels or an image file, and its label."""

_PAIR_METADATA = (b"__keys__", b"__len__")
_MOST_VALUES_TRIED = 64
_STYLEGAN_KEY = re.compile(rb"(\d+)-\d{5,}|length")
READABLE = (
    "Feedline reads Caffe Datums, bare image files (LSUN), pickled or msgpack (image, label) pairs "
    "(folder2lmdb), and the layouts of text recognition and StyleGAN2. For any other, give read_record."
)
# The first bytes of values that Feedline knows and does not read.
_REFUSED = {
    b"\x0a": "Caffe2 TensorProtos or TensorFlow Examples",
    b"\x93NUMPY": "NumPy .npy arrays",
    b"\x1f\x8b": "gzip-compressed values",
    b"\x78\x9c": "zlib-compressed values",
    b"\x04\x22\x4d\x18": "LZ4-compressed values",
    b"PK\x03\x04": "zip archives, as torch.save and numpy.savez write",
    b"{": "JSON objects",
}


def _itself(key: bytes) -> tuple[bytes, ...]:
    return (key,)


@dataclass(frozen=True)
class DatabaseLayout:
    """One program's way to store images in a database."""

    name: str
    keys: Callable[[Storage], Iterator[bytes]]
    """The samples' keys, in stored order."""
    read: Callable[[Storage, bytes], Stored]
    has_labels: bool = True
    entries: Callable[[bytes], tuple[bytes, ...]] = _itself
    """The keys that `read` asks for."""


def find_layout(storage: Storage) -> tuple[DatabaseLayout, FlatTexts]:
    try:
        layout = retried(storage.path, partial(_recognise, storage))
        return layout, retried(storage.path, lambda: FlatTexts.of_keys(layout.keys(storage)))
    except DecodeError as error:
        raise DataError(f"{storage.path} holds {error}. {READABLE}") from error


def _recognise(storage: Storage) -> DatabaseLayout:
    if storage.read(b"num-samples") is not None:
        return _TEXT_RECOGNITION
    if storage.read(b"length") is not None and all(
        map(_STYLEGAN_KEY.fullmatch, islice(storage.keys(), _MOST_VALUES_TRIED))
    ):
        return _STYLEGAN
    keys = list(islice(_sample_keys(storage), _MOST_VALUES_TRIED))
    if not keys:
        raise DataError(f"{storage.path} holds no records. Check that its writer committed them.")
    problems = []
    for key in keys:  # more than the first, which may be the one damaged record
        try:
            layout = _layout_of(_value(storage, key))
            layout.read(storage, key)
            return layout
        except DecodeError as error:
            problems.append(error)
    raise problems[0]


def _layout_of(value: Encoded) -> DatabaseLayout:
    start = bytes(value[:16])
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return _PICKLED_PAIRS
    if start.startswith(b"\x92"):
        return _MSGPACK_PAIRS
    if is_image_file(value):
        return _BARE_IMAGES
    if is_annotated_datum(value):
        raise DecodeError("Caffe SSD's AnnotatedDatums, whose boxes would be lost")
    for signature, name in _REFUSED.items():
        if start.startswith(signature):
            raise DecodeError(name)
    if start.startswith((b"\x08", b"\x10", b"\x18", b"\x22", b"\x28", b"\x32", b"\x35", b"\x38")):
        return CAFFE  # the tags of a Datum's fields, which may come in any order
    if b"\xff\xff\xff\xff" in bytes(value[:32]):  # Arrow's message marker, after pyarrow's counts
        raise DecodeError("values from pyarrow.serialize, which pyarrow has since removed")
    if start[:1] and start[0] in (*range(0x81, 0x90), *range(0x91, 0xA0)):
        raise DecodeError("what seem to be msgpack maps or lists other than pairs")
    seems = ", which seem to be text" if start and start.isascii() and start.decode().isprintable() else ""
    raise DecodeError(f"values of an unknown kind, starting with {start!r}{seems}")


def _value(storage: Storage, key: bytes) -> Encoded:
    value = storage.read(key)
    if value is None:
        raise DecodeError(f"no entry under the key {key!r}")
    return value


def _sample_keys(storage: Storage) -> Iterator[bytes]:
    return (key for key in storage.keys() if key not in _PAIR_METADATA)  # noqa: SIM118


def _read_datum(storage: Storage, key: bytes) -> Stored:
    return parse_datum(_value(storage, key))


def _read_bare_image(storage: Storage, key: bytes) -> Stored:
    return _value(storage, key), None


# folder2lmdb


def _pair_keys(storage: Storage) -> Iterator[bytes]:
    """The writer's own order, which bytewise order would turn into 0, 1, 10, 100."""
    listed = storage.read(b"__keys__")
    if listed is None:
        return iter(sorted(_sample_keys(storage), key=lambda key: (len(key) if key.isdigit() else 0, key)))
    keys = load_plain(listed) if listed[:1] == b"\x80" else _unpack(listed)
    if not isinstance(keys, list | tuple) or not all(isinstance(key, bytes | str) for key in keys):
        raise DecodeError(f"a __keys__ entry that is a {type(keys).__name__}, not one list of keys")
    return (key.encode(errors="surrogatepass") if isinstance(key, str) else key for key in keys)


def _read_pickled_pair(storage: Storage, key: bytes) -> Stored:
    return _checked_pair(load_plain(_value(storage, key)))


def _read_msgpack_pair(storage: Storage, key: bytes) -> Stored:
    return _checked_pair(_unpack(_value(storage, key)))


def _unpack(value: Encoded) -> Any:
    return decode_msgpack(value, extra="images", raw=True)  # old writers stored bytes in the string type


def _checked_pair(pair: Any) -> Stored:
    match pair:
        case ({b"nd": True}, _):
            raise DecodeError("NumPy arrays from msgpack-numpy, whose axes and colour order are not recorded")
        case (bytes(image) | {b"data": bytes(image)}, int(label)) if abs(label) < 2**63:
            return image, label
        case (first, second):
            found = f"a pair of {type(first).__name__} and {type(second).__name__}"
        case _:
            found = f"a {type(pair).__name__}"
    raise DecodeError(f"{found} in place of a pair of an image file's bytes and an integer label")


# StyleGAN2 in PyTorch


def _stylegan_keys(storage: Storage) -> Iterator[bytes]:
    """Each picture is stored at several sizes, and this takes the largest."""
    by_size: dict[int, list[bytes]] = {}
    for key in storage.keys():  # noqa: SIM118
        found = _STYLEGAN_KEY.fullmatch(key)
        if found is None:
            raise DecodeError(f"StyleGAN2's keys, and also {key!r}")
        if found[1]:
            by_size.setdefault(int(found[1]), []).append(key)
    keys, declared = by_size.get(max(by_size, default=0), []), bytes(_value(storage, b"length")[:32]).strip()
    if not declared.isdigit() or int(declared) != len(keys):
        raise DecodeError(
            f"{len(keys)} pictures under StyleGAN2's keys, although its length is {declared.decode('latin1')!r}"
        )
    return iter(sorted(keys, key=len))


# Text recognition


def _word_image_keys(storage: Storage) -> Iterator[bytes]:
    count = 0
    for key in storage.keys():  # noqa: SIM118
        if key.startswith(b"image-"):
            count += 1
            yield key
    declared = bytes(_value(storage, b"num-samples")[:32]).strip()
    if not count or not declared.isdigit() or int(declared) != count:
        raise DecodeError(f"{count} 'image-' keys, although its num-samples is {declared.decode('latin1')!r}")


def _word_image_entries(key: bytes) -> tuple[bytes, ...]:
    return key, b"label-" + key.removeprefix(b"image-")


def _read_word_image(storage: Storage, key: bytes) -> Stored:
    label = _value(storage, _word_image_entries(key)[1])
    try:
        return _value(storage, key), str(label, "utf-8-sig")
    except UnicodeDecodeError:
        raise DecodeError(f"the label {bytes(label[:64])!r}, which is not UTF-8") from None


CAFFE = DatabaseLayout("Caffe Datum", _sample_keys, _read_datum)
_BARE_IMAGES = DatabaseLayout("bare image files (LSUN)", _sample_keys, _read_bare_image, has_labels=False)
_PICKLED_PAIRS = DatabaseLayout("pickled pairs (folder2lmdb)", _pair_keys, _read_pickled_pair)
_MSGPACK_PAIRS = DatabaseLayout("msgpack pairs (folder2lmdb)", _pair_keys, _read_msgpack_pair)
_TEXT_RECOGNITION = DatabaseLayout("text recognition", _word_image_keys, _read_word_image, entries=_word_image_entries)
_STYLEGAN = DatabaseLayout("StyleGAN2", _stylegan_keys, _read_bare_image, has_labels=False)
