"""Small videos, with the traps that real ones have."""

import io
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

SIZE = (32, 48)
COUNT = 40
X264 = "keyint=10:bframes=3:b-adapt=0:scenecut=0:mbtree=0"  # with mbtree, equal frames give unequal files


def scene(count=COUNT, size=SIZE, seed=0):
    """A texture that drifts, so that frames differ and depend on one another."""
    height, width = size
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, (width + count) // 4 + 1, 3), np.uint8)
    wide = coarse.repeat(4, 0).repeat(4, 1)
    return np.stack([wide[:height, start : start + width] for start in range(count)])


def encoded(frames, format="mp4", codec="libx264", *, times=None, prepare=None, muxing=None, rate=25, **options):
    """The file's bytes. `times` are in frames of that rate."""
    os.environ["SVT_LOG"] = "0"
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=muxing or {}) as output:
        stream = output.add_stream(codec, rate, options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"libx264rgb": "rgb24", "png": "rgb24", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        for pixels, time in zip(frames, range(len(frames)) if times is None else times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = int(time), 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def lossless(frames, **options):
    return encoded(frames, codec="libx264rgb", qp="0", g="4", preset="ultrafast", **options)


def h264(format="mp4", more="", frames=None, **options):
    return encoded(scene() if frames is None else frames, format, **{"x264-params": X264 + more}, **options)


def numbered_frames(count, video=0, size=(8, 12)):
    """Red is the frame's number, green the video's, and blue rises to the right."""
    frames = np.zeros((count, *size, 3), np.uint8)
    frames[..., 0] = np.arange(count)[:, None, None]
    frames[..., 1] = video
    frames[..., 2] = np.arange(size[1]) * 10
    return frames


def numbered(count, video=0, size=(8, 12), **options):
    return lossless(numbered_frames(count, video, size), **options)


def write_classes(root, count=15, frames=9, size=(8, 12)):
    for number in range(count):
        path = Path(root, "abc"[number * 3 // count], f"{number:02}.mp4")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(numbered(frames, number, size))
    return root


def in_order(content):
    """The oracle: each frame as PyAV decodes it from the start, turned as it says."""
    with av.open(io.BytesIO(content)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = container.decode(video=0)
        return np.stack([np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90) for frame in frames])


def copied(content, format="mp4", change=lambda packets: packets):
    """The same packets in a new file."""
    file = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(file, "w", format) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def sound_alone():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()
