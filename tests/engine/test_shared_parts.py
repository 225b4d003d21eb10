"""The mechanisms that several sources share, against plain references."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from feedline.codecs import AUDIO
from feedline.datasets.moments import Moments
from feedline.layouts.windows import Windows


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.sampled_from([0, 1e6]), st.integers(0, 99))
def test_moments_equal_numpys_however_the_values_are_divided(counts, offset, seed):
    pieces = [np.random.default_rng([seed, n]).normal(offset, 2, (3, 1, count)) for n, count in enumerate([2, *counts])]
    added, merged, by_channel = Moments(3), Moments(3), Moments(3)
    for piece in pieces:
        added.add(piece)
        (own := Moments(3)).add(piece)
        merged.merge(own)
        for channel in range(3):
            by_channel.add(piece[channel, None], channel)
    whole = np.concatenate(pieces, 2)
    for moments in (added, merged, by_channel):
        np.testing.assert_allclose([moments.mean, moments.std()], [whole.mean((1, 2)), whole.std((1, 2))], 1e-6, 1e-12)


def test_a_deviation_that_cannot_be_divided_by_is_one():
    (moments := Moments(4)).add(np.array([[[5, 5]], [[0, 2e-9]], [[0, 4]]]))
    assert moments.std().tolist() == [1, 1e-9, 2, 1] and moments.std(1e-8).tolist() == [1, 1, 2, 1]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(1, 8), st.integers(0, 8))
def test_windows_tile_each_recording(lengths, size, least):
    windows = Windows.cut(np.array(lengths), size, least=least)
    expected = [
        (owner, start, min(length - start, size))
        for owner, length in enumerate(lengths)
        for start in range(0, max(length, 1), size)
        if not length or min(length - start, size) >= least
    ]
    assert list(zip(windows.owners, windows.starts, windows.lengths, strict=True)) == expected
    reasons = {owner: str(owner) for owner, length in enumerate(lengths) if not length}
    assert windows.damage(reasons) == {n: str(owner) for n, (owner, _, steps) in enumerate(expected) if not steps}


TAG = b"ID3\x03\0\0\0\0\x01\x20" + bytes(160)


@pytest.mark.parametrize(
    ("suffix", "before"),
    [
        *((suffix, TAG * count) for suffix in (".wav", ".aiff", ".flac", ".mp3") for count in range(3)),
        *((".mp3", junk) for junk in (TAG + bytes(100), b"junk" * 30, b"\0\xff\xfb\x10" + bytes(40))),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_audio_from_bytes_equals_what_libsndfile_reads_from_the_path(suffix, before, tmp_path):
    soundfile.write(file := io.BytesIO(), np.sin(np.arange(8000) / 9) / 2, 8000, format=suffix[1:])
    (path := tmp_path / f"a{suffix}").write_bytes(before + file.getvalue())
    samples, rate = AUDIO[suffix](path.read_bytes())
    with soundfile.SoundFile(path) as by_path:
        assert rate == 8000 and np.array_equal(samples, by_path.read(dtype=samples.dtype, always_2d=True))
