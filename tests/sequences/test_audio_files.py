"""Audio is read whole and right, or refused."""

import io
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from feedline import DataError
from feedline.codecs import AUDIO, ffmpeg_audio
from feedline.codecs.audio_parts import AudioFile
from feedline.datamodules import SequenceDataModule
from feedline.datamodules.sequences.features import usable
from feedline.errors import DecodeError, MissingExtraError
from support.corpora import encoded, whole
from support.pictures import write_files

SIGNAL = (np.sin(np.arange(40_000) / 7) * 9000 + np.random.default_rng(0).normal(0, 900, 40_000)).astype(np.int16)


def aac(**options):
    with av.open(str(file := Path("made.m4a")), "w", options=options) as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(SIGNAL[None] / np.float32(32768), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.read_bytes()


FILES = {
    "a.wav": lambda: encoded(SIGNAL),
    "float.wav": lambda: encoded(SIGNAL / 32768, subtype="FLOAT"),
    "big-endian.wav": lambda: encoded(SIGNAL, endian="BIG"),
    "gsm.wav": lambda: encoded(SIGNAL, subtype="GSM610"),
    "rf64.wav": lambda: encoded(SIGNAL, "RF64"),
    "timit.WAV": lambda: encoded(SIGNAL, "NIST"),
    "a.flac": lambda: encoded(SIGNAL, "FLAC"),
    "24.flac": lambda: encoded(SIGNAL, "FLAC", subtype="PCM_24"),
    "a.ogg": lambda: encoded(SIGNAL, "OGG"),
    "a.opus": lambda: encoded(SIGNAL, "OGG", subtype="OPUS"),
    "a.mp3": lambda: encoded(SIGNAL, "MP3"),
    "a.aiff": lambda: encoded(SIGNAL, "AIFF"),
    "a.aif": lambda: encoded(SIGNAL, "AIFF"),
    "a.sph": lambda: encoded(SIGNAL, "NIST", subtype="ULAW"),
    "a.m4a": lambda: aac(movflags="faststart"),
}


def served(name, content, **options):
    write_files(Path("audio"), {name: content})
    return whole(SequenceDataModule(train="audio", **options))["input"][0, :, 0].numpy()


def test_every_common_extension_is_among_these():
    assert {Path(name).suffix.lower() for name in FILES} == set(list(AUDIO)[:9])


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_values_are_soundfiles(name, pack):
    found = served(name, content := FILES[name](), pack=pack)
    if name.endswith(".m4a"):
        assert 0 <= len(found) - len(SIGNAL) < 1024 and np.corrcoef(found[: len(SIGNAL)], SIGNAL)[0, 1] > 0.95
    else:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            assert np.array_equal(found, file.read(file.frames, "float32"))


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_anywhere_is_refused(name):
    content, decode = FILES[name](), AUDIO[Path(name).suffix.lower()]
    for size in np.random.default_rng(0).integers(0, len(content) - 2, 40):
        with pytest.raises(DecodeError):
            usable(decode(content[:size]).samples)
    with pytest.raises(DataError, match=name):
        served(name, content[: len(content) // 2], pack=False)


@pytest.mark.parametrize("name", FILES)
def test_a_header_and_a_part_agree_with_the_whole(name):
    samples, rate = (decode := AUDIO[Path(name).suffix.lower()])(content := FILES[name]())
    with AudioFile(io.BytesIO(content), decode) as file:
        assert file.header()[:4] == (len(samples), rate, 1, samples.dtype == np.int16)
        assert np.array_equal(file.part(20_000, 30_000, roughly=False)[5:900], samples[20_005:20_900])
    with AudioFile(io.BytesIO(content), decode) as file:
        np.testing.assert_allclose(file.part(20_000, 30_000, roughly=True)[:], samples[20_000:30_000], atol=0.01)


def with_flac_count(content, count, *, checksum):
    packed = (int.from_bytes(content[21:26]) >> 36 << 36 | count).to_bytes(5)
    return content[:21] + packed + (content[26:42] if checksum else bytes(16)) + content[42:]


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("count", [0, 9000, 39_999])
@pytest.mark.parametrize("name", ["a.flac", "24.flac"])
def test_a_flac_whose_count_is_missing_or_too_low_is_read_whole(name, count, checksum, pack):
    found = served(name, with_flac_count(FILES[name](), count, checksum=checksum), pack=pack)
    assert np.array_equal(found * 32768, SIGNAL)


def test_a_flac_with_flipped_bits_or_no_count_and_a_cut_is_refused():
    content = FILES["a.flac"]()
    for place in np.random.default_rng(0).integers(200, len(content), 30):
        flipped = content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]
        for damaged in (flipped, with_flac_count(content, 0, checksum=False)[:place]):
            with pytest.raises(DecodeError):
                AUDIO[".flac"](damaged)


def test_wav_lengths():
    def sized(size):
        return content[:40] + size.to_bytes(4, "little") + content[44:]

    content = FILES["a.wav"]()
    tagged = content + b"LIST" + (1000).to_bytes(4, "little") + b"x" * 1000
    streamed = sized(0xFFFFFFFF), sized(0x7FFFF000), sized(0), b"RIFF" + bytes(4) + sized(0)[8:]
    for sound in (*streamed, tagged, content + bytes(5000), content + b"ID3\3" + b"x" * 999):
        assert np.array_equal(AUDIO[".wav"](sound).samples[:, 0], SIGNAL)
    for damaged, message in (
        (sized(20_000), "header is wrong"),
        (sized(90_000), "truncated"),
        (sized(0)[:44], "empty"),
    ):
        with pytest.raises(DataError, match=message):
            served("a.wav", damaged)


def test_mp3s_without_a_length_or_joined_are_read_whole():
    quiet_later = np.concatenate([SIGNAL[:8000], SIGNAL[8000:] * 0])
    content = encoded(quiet_later, "MP3", bitrate_mode="VARIABLE", compression_level=0.4)
    headless = content[content.index(content[:2], 100) :]
    assert b"Xing" in content and b"Xing" not in headless and soundfile.info(io.BytesIO(headless)).frames < 30_000
    assert 40_000 <= len(served("a.mp3", headless, pack=False)) < 42_000
    assert 80_000 <= len(served("a.mp3", content + content, pack=False)) < 84_000


def test_chained_ogg_streams_are_refused():
    with pytest.raises(DataError, match="several streams"):
        served("a.ogg", FILES["a.ogg"]() + FILES["a.ogg"]())


def test_a_playlist_opens_no_other_file():
    write_files(Path(), {"other.wav": FILES["a.wav"]()})
    with pytest.raises(DataError, match="not audio"):
        served("a.m4a", b"ffconcat version 1.0\nfile other.wav\n")


def test_without_ffmpeg_the_message_names_the_extra(monkeypatch):
    def missing(*_, **__):
        raise MissingExtraError

    monkeypatch.setattr(ffmpeg_audio, "import_extra", missing)
    with pytest.raises(DataError, match="a.m4a.* the 'speech' extra"):
        served("a.m4a", aac())


def test_originals_beside_their_conversions_stay_out():
    write_files(Path("audio"), {"a.m4a": aac()})
    assert np.array_equal(served("a.m4a.wav", encoded(SIGNAL)) * 32768, SIGNAL)
    assert SequenceDataModule(train="audio").field("train", "name").tolist() == ["a.m4a"]
