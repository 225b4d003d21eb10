"""What an audio file says of its own length. libsndfile reads a cut or mislabelled file as a shorter one."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import BinaryIO, Literal

from feedline.errors import DecodeError, UnsupportedError

_HEAD_BYTES = 1024
_STREAMED_SIZE = 0x7FFF0000  # writers that cannot seek declare this or more
_OPEN_SIZE = b"\xff\xff\xff\xff"
_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF, _ASF_PROPERTIES = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("a1dcab8c47a9cf11")
_MOST_CHUNKS, _STRAY_BYTES = 1000, 256
_CHUNK_OR_TAG = re.compile(rb"\0?(?:ID3[\2-\4]|TAG|APETAGEX)")
_SAMPLE_COUNT = re.compile(rb"\nsample_count -i (\d{1,18})\s")
_FLAC_NUMBER = rb"([\0-\x7f]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})"
_FLAC_FRAME = re.compile(rb"\xff\xf8(?=(.)." + _FLAC_NUMBER + rb"(..))", re.DOTALL)
_OGG_PAGE, _MOST_OGG_PAGE_BYTES = re.compile(rb"OggS\0"), 65_307
_OGG_PAGE_HEADER = re.compile(rb"OggS\0(.).{8}(....)", re.DOTALL)  # its flags and its stream
_ID3_TAG = re.compile(rb"ID3[\x02-\x04]..(....)", re.DOTALL)
_MP3_RATES = ((11_025, 12_000, 8_000, 0), (0, 0, 0, 0), (22_050, 24_000, 16_000, 0), (44_100, 48_000, 32_000, 0))
"""The sample rates of MPEG 2.5, a reserved version, MPEG 2 and MPEG 1. A reserved one is 0."""
_MP3_KILOBITS = (
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)
_XING = re.compile(rb".{13,38}?(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f](....)", re.DOTALL)
_MP3_TRIMMED_FRAMES = 6  # the frame that holds the count, and the encoder's delay and padding


def least_frames(stream: BinaryIO) -> int:
    """How many a whole decode must give, or 0 if nothing tells. Raises `DecodeError` where the bytes show a cut."""
    size = stream.seek(0, io.SEEK_END)
    head, least = _at(stream, 0, _HEAD_BYTES), 0
    if size < _declared_bytes(stream, head):
        raise DecodeError("it is truncated")
    if head.startswith((b"RIFF", b"RF64", b"RIFX", b"FORM")):
        least = _check_chunks(stream, head, size)
    elif head.startswith(b"OggS"):
        _check_last_page(head, _at(stream, max(size - 2 * _MOST_OGG_PAGE_BYTES, 0), size))
    elif head.startswith(b"fLaC"):
        least = _flac_frames(stream, head, size)
    elif head.startswith(b"NIST"):
        count = _SAMPLE_COUNT.search(head)
        least = int(count[1]) if count else 0
    stream.seek(0)
    return least


def least_mp3_frames(content: memoryview) -> int:
    """The fewest samples that an MP3 must give. Its frames are walked, as libsndfile guesses from the first."""
    place, count, samples = 0, 0, 0
    while True:
        if content[place : place + 1] != b"\xff":
            place += tag_bytes(content[place:])
        if content[place : place + 3] == b"TAG":  # between files that were joined
            place += 128
            continue
        frame = _mp3_frame(content[place : place + 3])
        if not frame or place + frame[0] > len(content):
            break
        place += frame[0]
        samples = frame[1]
        count += 1
    declared = _XING.match(content)
    # Encoders differ in whether they count the frame that holds the count.
    most_declared = count if place == len(content) else count - 1
    if count and declared and int.from_bytes(declared[1]) > most_declared:
        raise DecodeError(f"it is truncated or damaged after {count:,} of its {int.from_bytes(declared[1]):,} frames")
    return max(count - _MP3_TRIMMED_FRAMES, 0) * samples


def tag_bytes(content: bytes | memoryview) -> int:
    """The size of the ID3 tags at a file's start."""
    place = 0
    while tag := _ID3_TAG.match(content, place):
        place = tag.end() + sum((byte & 0x7F) << shift for byte, shift in zip(tag[1], (21, 14, 7, 0), strict=True))
    return place


def _at(stream: BinaryIO, start: int, size: int) -> bytes:
    stream.seek(start)
    return stream.read(size)


def _declared_bytes(stream: BinaryIO, head: bytes) -> int:
    """The size that a container gives for itself. 0 if it gives none, or its writer could not seek and left it open."""
    if head.startswith(b".snd") and head[8:12] != _OPEN_SIZE:
        return int.from_bytes(head[4:8]) + int.from_bytes(head[8:12])
    if head.startswith(b"RIFF") and head[8:12] == b"AVI " and head[4:8] != _OPEN_SIZE:
        return 8 + int.from_bytes(head[4:8], "little")
    if head.startswith(b"riff") and head[20:24] != _OPEN_SIZE:  # Wave64
        return int.from_bytes(head[16:24], "little")
    if head.startswith(b"caff"):
        return _end_of_caf_chunks(stream)
    if head.startswith(_MATROSKA) and _MATROSKA_SEGMENT in head[:-12]:
        place = head.index(_MATROSKA_SEGMENT) + 4
        width = max(9 - head[place].bit_length(), 1)  # the first set bit tells how many bytes the number has
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(head[place : place + width]) & unknown
        return 0 if length == unknown else place + width + length
    if head.startswith(_ASF) and _ASF_PROPERTIES in head[:-92]:
        properties = head[head.index(_ASF_PROPERTIES) :]
        is_broadcast = properties[88] & 1
        return 0 if is_broadcast else int.from_bytes(properties[40:48], "little")
    return 0


def _end_of_caf_chunks(stream: BinaryIO) -> int:
    place = 8
    for _ in range(_MOST_CHUNKS):
        chunk = _at(stream, place, 12)
        length = int.from_bytes(chunk[4:], signed=True)
        if len(chunk) < 12 or not 0 <= length < 2**48:  # -1 stands for the rest of the file
            break
        place += 12 + length
    return place


def _check_chunks(stream: BinaryIO, head: bytes, size: int) -> int:
    """1 if samples follow a header that declares none, as a writer that cannot seek may leave it. Else 0."""
    order: Literal["big", "little"] = "big" if head.startswith((b"RIFX", b"FORM")) else "little"
    place = 12
    for _ in range(_MOST_CHUNKS):
        chunk = _at(stream, place, 8)
        if len(chunk) < 8:
            return 0
        length = int.from_bytes(chunk[4:], order)
        if chunk[:4] in (b"data", b"SSND"):
            break
        place += 8 + length + length % 2
    else:
        return 0
    if head.startswith(b"RF64") and head[12:16] == b"ds64":
        length = int.from_bytes(head[28:36], order)
    elif length >= _STREAMED_SIZE and size - place <= length:
        return 0
    end = place + 8 + length
    if end > size:
        raise DecodeError("it is truncated")
    after = _at(stream, end, _HEAD_BYTES)
    follows = (_is_chunk(after[pad:], order, size - end) for pad in (0, 1))
    if not after or any(follows) or _CHUNK_OR_TAG.match(after):
        return 0
    if not length:
        return 1
    if len(after.strip(b"\0")) > _STRAY_BYTES:
        raise DecodeError(f"its header is wrong, as {size - end:,} bytes follow the audio that it declares")
    return 0


def _is_chunk(start: bytes, order: Literal["big", "little"], room: int) -> bool:
    return all(32 <= byte < 127 for byte in start[:4]) and int.from_bytes(start[4:8], order) <= room


def _check_last_page(head: bytes, tail: bytes) -> None:
    # A video's streams all begin on its first pages. One that begins later is a second recording.
    first_pages = takewhile(lambda page: page[1] == b"\2", _OGG_PAGE_HEADER.finditer(head))
    streams = {head[14:18], *(page[2] for page in first_pages)}
    for page in reversed([found.start() for found in _OGG_PAGE.finditer(tail)]):
        lacing = tail[page + 27 : page + 27 + sum(tail[page + 26 : page + 27])]
        end = page + 27 + len(lacing) + sum(lacing)
        if end > len(tail):
            continue
        if tail[page + 14 : page + 18] not in streams:
            raise UnsupportedError("it holds several streams, of which only the first would be read, so split it")
        if end == len(tail) or tail[page + 5] & 4:  # the flag of the last page
            return
        break
    raise DecodeError("it is truncated")


def _flac_frames(stream: BinaryIO, head: bytes, size: int) -> int:
    """The header's count, or more if the number of the last frame says so."""
    declared = int.from_bytes(head[21:26]) % 2**36
    if not declared:
        return 0
    block, reach = int.from_bytes(head[10:12]), min(2 * int.from_bytes(head[15:18]) + 256, 2**17)
    before: dict[int, tuple[int, int]] = {}
    end = 0
    for frame in _flac_frames_in(_at(stream, max(size - reach, 0), reach)):
        with suppress(UnicodeError):
            number, (code, rate) = ord(frame[2].decode(errors="surrogatepass")), divmod(frame[1][0], 16)
            earlier = before.get(number - 1)
            if earlier and earlier[1] == rate:  # one match alone may be chance
                stated = int.from_bytes(frame[3][: code - 5]) + 1 if code in (6, 7) else 1
                end = number * block + (block if code == earlier[0] and code not in (6, 7) else stated)
            before[number] = code, rate
    return max(declared, end)


def _flac_frames_in(content: bytes) -> Iterator[re.Match[bytes]]:
    """`find` is several times quicker than the expression's own search."""
    place = content.find(b"\xff\xf8")
    while place >= 0:
        frame = _FLAC_FRAME.match(content, place)
        if frame:
            yield frame
        place = content.find(b"\xff\xf8", place + 1)


def _mp3_frame(header: memoryview) -> tuple[int, int] | None:
    """The bytes and the samples of a frame of layer III."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version = header[1] >> 3 & 3
    is_mpeg_1 = version == 3
    rate = _MP3_RATES[version][header[2] >> 2 & 3]
    kilobits = _MP3_KILOBITS[is_mpeg_1][header[2] >> 4]
    if not rate or not kilobits:
        return None
    samples = 1152 if is_mpeg_1 else 576
    padding = header[2] >> 1 & 1
    return samples * 125 * kilobits // rate + padding, samples
