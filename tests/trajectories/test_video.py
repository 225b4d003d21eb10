"""Frames by number, each decoded once, on a bounded number of open files."""

import gc
import os
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.codecs.video import VideoDecoder
from feedline.datamodules import TrajectoryDataModule
from feedline.errors import DecodeError
from feedline.storage.containers.zarr_arrays import ZarrArray
from feedline.storage.fetching import open_files
from support import trajectories as made
from support.trajectories import FORMATS, pictures, write_video

COUNT = 50
ENCODINGS = {
    "AV1": {"codec": "libsvtav1", "g": "2", "crf": "30", "preset": "12"},
    "H.264 with B-frames": {"codec": "libx264", "x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"},
    "H.264 with open groups": {
        "codec": "libx264",
        "x264-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:open-gop=1",
    },
    "HEVC": {"codec": "libx265", "x265-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:log-level=none:pools=none"},
}


class Counting:
    """Around a real codec."""

    def __init__(self, codec):
        self.codec, self.flush_buffers, self.fed = codec, codec.flush_buffers, []

    def decode(self, packet):
        self.codec.skip_frame = getattr(self, "skip_frame", "DEFAULT")
        self.fed += [] if packet is None else [packet.pts]
        return self.codec.decode(packet)


@pytest.fixture(scope="module", params=ENCODINGS)
def video(request, tmp_path_factory):
    os.environ["SVT_LOG"] = "0"
    path = tmp_path_factory.mktemp("video") / "video.mp4"
    frames = pictures(np.arange(COUNT)).repeat(4, 1).repeat(4, 2)
    write_video(path, frames, Fraction(30000, 1001), faststart=False, **ENCODINGS[request.param])
    with av.open(path) as container:
        in_order = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    with closing(VideoDecoder(path.open("rb"), 29.97)) as decoder:
        decoder._file.codec = Counting(decoder._file.codec)
        yield decoder, in_order


@settings(max_examples=40)
@given(numbers=st.sets(st.integers(0, COUNT - 1), min_size=1).map(sorted))
def test_any_frames_equal_those_decoded_in_order_and_none_is_decoded_twice(video, numbers):
    decoder, in_order = video
    decoder._file.codec.fed.clear()
    assert np.array_equal(list(decoder.frames(numbers)), in_order[numbers])
    assert len(set(decoder._file.codec.fed)) == len(decoder._file.codec.fed) >= len(numbers)


def test_frames_are_exact_after_hours_and_a_gap_is_no_frame(tmp_path):
    numbers = [*range(20), *range(20 * 3600 * 30, 20 * 3600 * 30 + 20)]
    with av.open(path := tmp_path / "day.mp4", "w") as output:
        stream = output.add_stream("libx264rgb", 30, {"qp": "0", "g": "2"})
        stream.height, stream.width, stream.pix_fmt = *made.SIZE, "rgb24"
        for number in numbers:
            (frame := av.VideoFrame.from_ndarray(pictures(number), "rgb24")).pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    with closing(VideoDecoder(path.open("rb"), 30)) as decoder:
        assert np.array_equal(list(decoder.frames(numbers[::3])), pictures(numbers[::3]))
        with pytest.raises(DecodeError, match="no frame 25"):
            list(decoder.frames([25]))


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "real.mp4", pictures(range(3)))
    (path := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with path.open("rb") as stream, pytest.raises(DecodeError, match="no video"):
        VideoDecoder(stream, 10)


@pytest.mark.parametrize("format", ["LeRobot v2.0 video", "ALOHA"])
@pytest.mark.sampled(2)
def test_open_files_are_bounded_and_go_with_their_module(format, tmp_path, monkeypatch):
    def held():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]

    monkeypatch.setattr(open_files, "MOST_IDLE", 3)
    data = TrajectoryDataModule(train=FORMATS[format](tmp_path, [2] * 12)[0], pack=False, batch_size=2, num_workers=2)
    assert len(list(data.train_dataloader())) == 12 and len(held()) == 3
    del data
    gc.collect()
    assert held() == []


@pytest.mark.parametrize("format", ["Zarr", "zipped Zarr"])
def test_a_chunk_is_fetched_once_a_batch(format, tmp_path, monkeypatch):
    data = TrajectoryDataModule(train=FORMATS[format](tmp_path)[0], window={"img": range(-3, 3)}, pack=False)
    data.setup()
    fetched, fetch = [], ZarrArray._fetch
    monkeypatch.setattr(ZarrArray, "_fetch", lambda array, name: fetched.append(name) or fetch(array, name))
    data.batch("train", [*range(24), 3, 3])
    assert len(fetched) == len(set(fetched)) == (24 if "zip" in format else 6)
