"""The sound in each container is FFmpeg's, and a cut file is refused where the container can tell."""

import gc
import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from feedline import DataError, codecs
from feedline.codecs import AUDIO
from feedline.codecs.audio_parts import AudioFile
from feedline.errors import DecodeError
from feedline.storage.failures import reading

# By suffix: FFmpeg's container, its sound codec and rate, and a video codec.
LOSSLESS = {
    ".w64": ("w64", "pcm_s16le", 8000, None),
    ".caf": ("caf", "pcm_s16be", 8000, None),
    ".au": ("au", "pcm_s16be", 8000, None),
    ".oga": ("ogg", "flac", 8000, None),
    ".mka": ("matroska", "flac", 8000, None),
    ".m4b": ("ipod", "alac", 8000, None),
    ".wv": ("wv", "wavpack", 8000, None),
    ".tta": ("tta", "tta", 8000, None),
    ".mov": ("mov", "pcm_s16le", 8000, "mpeg4"),
    ".avi": ("avi", "pcm_s16le", 8000, "mpeg4"),
}
WITH_A_SIZE = {
    **LOSSLESS,
    ".mp4": ("mp4", "aac", 16_000, "mpeg4"),
    ".3gp": ("3gp", "aac", 16_000, None),
    ".webm": ("webm", "libopus", 48_000, "libvpx"),
    ".mkv": ("matroska", "ac3", 48_000, "mpeg4"),
    ".wma": ("asf", "wmav2", 16_000, None),
    ".wmv": ("asf", "wmav2", 16_000, "wmv2"),
    ".ogv": ("ogg", "libopus", 48_000, "libvpx"),
}
KINDS = {
    **WITH_A_SIZE,
    ".aac": ("adts", "aac", 16_000, None),
    ".ac3": ("ac3", "ac3", 48_000, None),
    ".eac3": ("eac3", "eac3", 48_000, None),
    ".mp2": ("mp2", "mp2", 48_000, None),
    ".flv": ("flv", "aac", 16_000, "flv"),
    ".mpg": ("mpeg", "mp2", 48_000, "mpeg2video"),
    ".mts": ("mpegts", "aac", 16_000, "mpeg2video"),
}


@pytest.fixture(autouse=True, scope="module")
def no_resampler_left():
    """PyAV's filters lie in cycles and own threads, so a later test's forked worker would hang in collecting them."""
    yield
    gc.collect()


class Pipe:
    """An output that cannot seek, so that the sizes in a header stay open."""

    def __init__(self, file):
        self.write = file.write


def tones(rate, channels):
    """Two seconds of int16 [T, channels], with another pitch in each channel."""
    return (np.sin(np.arange(2 * rate)[:, None] * (np.arange(channels) + 2) * 900 / rate) * 9000).astype(np.int16)


def encoded(container, codec, rate, video_codec, *, layout="mono", piped=False):
    file = io.BytesIO()
    with av.open(Pipe(file) if piped else file, "w", container) as output:
        packets = []
        if video_codec:
            video = output.add_stream(video_codec, 25, width=32, height=32)
        if codec:
            sound = output.add_stream(codec, rate, layout=layout, bit_rate=96_000)
            if codec in ("wavpack", "tta"):  # which would choose 8 bits
                sound.format = "s16p" if codec == "wavpack" else "s16"
            frame = av.AudioFrame.from_ndarray(tones(rate, sound.channels).reshape(1, -1), "s16", layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
            packets += [*sound.encode(frame), *sound.encode()]
        if video_codec:
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            for picture.pts in range(75):  # longer than the sound
                packets += video.encode(picture)
            packets += video.encode()
        output.mux(packets)
    return file.getvalue()


def ffmpegs_samples(content):
    with av.open(io.BytesIO(content)) as container:
        to_floats = av.AudioResampler("fltp")
        frames = [each for frame in container.decode(audio=0) for each in to_floats.resample(frame)]
    return np.hstack([frame.to_ndarray() for frame in frames]).T


def as_floats(samples):
    return samples / 32768 if samples.dtype == np.int16 else samples


@pytest.mark.parametrize("suffix", KINDS)
def test_the_samples_are_ffmpegs(suffix):
    content = encoded(*KINDS[suffix], layout="stereo")
    samples, rate = AUDIO[suffix](content)
    assert rate == KINDS[suffix][2]
    expected = ffmpegs_samples(content)
    if suffix in (".mp4", ".3gp"):  # these state their length, and FFmpeg adds the encoder's padding
        expected = expected[: len(tones(rate, 2))]
    np.testing.assert_allclose(as_floats(samples), expected, atol=1e-4)
    if suffix in LOSSLESS:
        assert np.array_equal(as_floats(samples) * 32768, tones(rate, 2))
    with AudioFile(io.BytesIO(content), AUDIO[suffix]) as file:
        assert file.header()[:3] == (len(samples), rate, samples.shape[1])
        assert np.array_equal(file.part(5000, 9000, roughly=False)[:], samples[5000:9000])


@pytest.mark.parametrize("suffix", WITH_A_SIZE)
def test_a_cut_file_is_refused(suffix):
    content = encoded(*KINDS[suffix])
    for size in np.random.default_rng(0).integers(0, len(content) * 0.95, 20):
        with pytest.raises(DecodeError), AudioFile(io.BytesIO(content[:size]), AUDIO[suffix]) as file:
            file.header()


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *((container, "pcm_s16le") for container in ("wav", "matroska", "avi", "asf", "caf")),
        *((container, "pcm_s16be") for container in ("au", "aiff")),
        ("wv", "wavpack"),
    ],
)
def test_a_file_that_was_written_to_a_pipe_is_read_whole(container, codec):
    content = encoded(container, codec, 8000, None, piped=True)
    assert np.array_equal(AUDIO[".wav"](content).samples, tones(8000, 1))
    with AudioFile(io.BytesIO(content), AUDIO[".wav"]) as file:
        assert file.header().frames == 16_000


def test_amr_is_read():
    frames = np.random.default_rng(0).integers(0, 256, (50, 32), np.uint8)
    frames[:, 0] = 0x3C  # 12.2 kbit/s, 20 ms
    content = b"#!AMR\n" + frames.tobytes()
    samples, rate = AUDIO[".amr"](content)
    assert (len(samples), rate) == (8000, 8000)
    assert np.array_equal(samples, ffmpegs_samples(content))


def test_eight_channels_keep_their_order():
    content = encoded("wv", "wavpack", 8000, None, layout="7.1")
    assert np.array_equal(AUDIO[".wv"](content).samples, tones(8000, 8))


def test_a_silent_video_is_not_called_damaged():
    with pytest.raises(DataError, match=r"a.mp4: it is a video with no sound track\.$"), reading(Path("a.mp4")):
        AUDIO[".mp4"](encoded("mp4", None, None, "mpeg4"))


def test_without_pyav_the_suffixes_that_need_it_are_named(monkeypatch):
    assert codecs.unreadable_audio() == {}
    monkeypatch.setattr(codecs, "find_spec", lambda _: None)
    reasons = codecs.unreadable_audio()
    assert "'speech' extra" in reasons[".m4a"] and ".webm" in reasons
    assert not {".wav", ".mp3", ".caf"} & set(reasons)
