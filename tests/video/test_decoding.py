"""Any frames of any video equal those that PyAV decodes in order."""

import errno
import io
import os
import struct
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest

from feedline.codecs.video import IndexedDecoder, VideoDecoder
from feedline.codecs.video_index import FrameIndex
from feedline.errors import DecodeError
from support.videos import COUNT, copied, encoded, h264, in_order, scene, sound_alone

X265 = {"x265-params": "keyint=10:log-level=none:pools=none"}
UNEVEN = np.cumsum([0, *np.resize([1, 1, 7, 2, 1, 30], COUNT - 1)])


def shifted(frames, packets):
    for packet in packets:
        packet.pts -= frames * packet.duration
        packet.dts -= frames * packet.duration
    return packets


def in_stored_order(packets):
    for packet in packets:
        packet.pts = packet.dts = packet.dts + 2 * packet.duration
    return packets


def from_second_key(packets):
    return packets[[number for number, packet in enumerate(packets) if packet.is_keyframe][1] :]


def with_wrong_count():
    content = bytearray(encoded(scene(), "avi", "mpeg4", g="10"))
    struct.pack_into("<I", content, content.index(b"avih") + 24, 431)
    struct.pack_into("<I", content, content.index(b"strh") + 40, 431)
    return bytes(content)


def tagged(stream):
    stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2  # BT.709, in the full range


def with_matrix(a, b, c, d):
    content = bytearray(h264())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *(each << 16 for each in (a, b, 0, c, d)))
    return bytes(content)


TRAPS = {
    "B-frames": h264,
    "a variable rate": partial(h264, times=UNEVEN),
    "an edit list": lambda: copied(h264(), change=partial(shifted, 5)),
    "an edit list past a key frame": lambda: copied(h264(), change=partial(shifted, 13)),
    "open groups": partial(h264, more=":open-gop=1"),
    "a start in an open group": lambda: copied(h264(more=":open-gop=1"), "matroska", from_second_key),
    "times in stored order": lambda: copied(h264(), change=in_stored_order),
    "gradual refresh": partial(h264, more=":intra-refresh=1:bframes=0"),
    "interlacing": partial(h264, more=":interlaced=1"),
    "a quarter turn": partial(with_matrix, 0, -1, 1, 0),
    "a quarter turn back": partial(with_matrix, 0, 1, -1, 0),
    "a half turn": partial(with_matrix, -1, 0, 0, -1),
    "colour tags": partial(h264, prepare=tagged),
    "a wrong count": with_wrong_count,
    "AVI with B-frames": lambda: encoded(scene(), "avi", "mpeg4", g="9", bf="2"),
    "AVI with dropped frames": lambda: encoded(scene(), "avi", "mpeg4", g="9", times=UNEVEN),
    "H.264 in AVI": partial(h264, "avi"),
    "fragments": partial(h264, muxing={"movflags": "frag_keyframe+empty_moov"}),
    "Matroska": partial(h264, "matroska", ":open-gop=1"),
    "a live recording": partial(h264, "matroska", muxing={"live": "1"}),
    "a transport stream": partial(h264, "mpegts"),
    "M2TS": partial(h264, "mpegts", muxing={"mpegts_m2ts_mode": "1"}),
    "FLV": partial(h264, "flv"),
    "MPEG-2": lambda: encoded(scene(), "mpeg", "mpeg2video", g="9", bf="2"),
    "WMV": lambda: encoded(scene(), "asf", "wmv2", g="9"),
    "VP8": lambda: encoded(scene(), "webm", "libvpx", g="20", **{"auto-alt-ref": "1", "lag-in-frames": "8"}),
    "VP9": lambda: encoded(scene(), "webm", "libvpx-vp9", g="10", deadline="realtime"),
    "AV1": lambda: encoded(scene(size=(64, 64)), "mp4", "libsvtav1", g="10", preset="12"),
    "HEVC": lambda: encoded(scene(size=(64, 128)), "mp4", "libx265", **X265),
    "bare H.264": partial(h264, "h264"),
    "bare HEVC": lambda: encoded(scene(size=(64, 128)), "hevc", "libx265", **X265),
    "bare MPEG-2": lambda: encoded(scene(), "mpeg2video", "mpeg2video", g="9", bf="2"),
    "MXF": lambda: encoded(scene(), "mxf", "mpeg2video", g="9", bf="2"),
    "DV": lambda: encoded(scene(3, (576, 720)), "dv", "dvvideo"),
    "RealMedia": lambda: encoded(scene(), "rm", "rv20", g="9"),
    "Y4M": lambda: encoded(scene(), "yuv4mpegpipe", "rawvideo"),
    "IVF": lambda: encoded(scene(), "ivf", "libvpx-vp9", g="10", deadline="realtime"),
    "an odd size": lambda: encoded(scene(size=(31, 45)), "mov", "mjpeg"),
    "one frame": lambda: h264(frames=scene(1)),
}


def frames_of(content, numbers, index=None):
    return np.stack(list(IndexedDecoder(io.BytesIO(content), index).frames(numbers)))


def index_of(content, **options):
    return IndexedDecoder(io.BytesIO(content), **options).index


def check_against_pyav(content, starts):
    expected, index = in_order(content), FrameIndex.from_bytes(index_of(content).to_bytes())
    assert (len(index), *index.picture.size) == expected.shape[:3]
    assert index_of(content, checks=True).packets.tolist() == index.packets.tolist()
    assert np.array_equal(frames_of(content, range(len(index))), expected)
    for start in range(0, len(index), starts):
        numbers = [number for number in (start, start + 1, start + 3, start + 24) if number < len(index)]
        assert np.array_equal(frames_of(content, numbers, index), expected[numbers]), numbers


@pytest.mark.parametrize("trap", TRAPS)
def test_generated_files(trap):
    check_against_pyav(TRAPS[trap](), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["demo.mp4", "demo_spatiotemporal_det.mp4", "test.mp4", "test.avi"])
def test_real_files(name):
    file = Path(os.environ.get("FEEDLINE_TEST_DATA", ""), "video", name)
    if not file.exists():
        pytest.skip("FEEDLINE_TEST_DATA has no videos")
    check_against_pyav(file.read_bytes(), 23)


def test_the_traps_are_set():
    def first_frame(trap):
        return next(av.open(io.BytesIO(TRAPS[trap]())).decode(video=0))

    def declared(trap):
        return av.open(io.BytesIO(TRAPS[trap]())).streams.video[0].frames

    assert (declared("an edit list"), len(in_order(TRAPS["an edit list"]()))) == (COUNT, COUNT - 5)
    assert declared("a wrong count") == 431
    assert [first_frame(trap).rotation for trap in ("a quarter turn", "a quarter turn back")] == [90, -90]
    assert first_frame("interlacing").interlaced_frame
    index = index_of(TRAPS["open groups"]())
    assert index.packets[index.keys[1, 1] - 1] > index.keys[1, 0]  # stored after a key frame, and shown before it


def test_colours_follow_the_tags():
    luma, blue, red = 100, 100, 180
    planes = np.concatenate([np.full(16 * 16, luma), np.full(64, blue), np.full(64, red)]).astype(np.uint8)
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream("libx264", 25, {"qp": "0"}, width=16, height=16)
        tagged(stream)
        output.mux(stream.encode(av.VideoFrame.from_ndarray(planes.reshape(24, 16), "yuv420p")) + stream.encode())
    by_bt709 = luma + np.array([[0, 1.5748], [-0.1873, -0.4681], [1.8556, 0]]) @ [blue - 128, red - 128]
    assert abs(frames_of(file.getvalue(), [0]) - by_bt709).max() < 2


def test_a_mirroring_matrix_mirrors():
    assert np.array_equal(frames_of(with_matrix(-1, 0, 0, 1), [3]), in_order(h264())[[3], :, ::-1])


@pytest.mark.parametrize("trap", ["a variable rate", "AVI with dropped frames"])
def test_times_are_each_frames_own(trap):
    assert index_of(TRAPS[trap]()).times == pytest.approx(UNEVEN / 25)


@pytest.mark.parametrize("trap", ["B-frames", "Matroska", "H.264 in AVI", "FLV"])
def test_only_the_group_of_a_frame_is_read_and_only_what_it_needs_is_decoded(trap):
    content = TRAPS[trap]()
    decoder, decoded = IndexedDecoder(io.BytesIO(content), index_of(content)), []
    decode, reopened = decoder._file.decoded, decoder._file.codec
    decoder._file.decoded = lambda *given: (decoded.append(frame) or frame for frame in decode(*given))
    list(decoder.frames([int(decoder.index.keys[2, 1]) + 8]))
    assert 1 < len(decoded) < 8 and decoder._file.codec is reopened


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_a_cut_file_is_refused(format, tmp_path):
    with av.open(io.BytesIO(h264(format))) as source:
        options = {"movflags": "faststart"} if format == "mp4" else {}  # with its index at the end, it would not open
        with av.open(tmp_path / "whole", "w", format, container_options=options) as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            for packet in filter(lambda packet: packet.size, source.demux()):
                packet.stream = stream
                output.mux(packet)
    content = (tmp_path / "whole").read_bytes()
    assert len(index_of(content + b"trailing bytes, as phones add")) == COUNT
    with pytest.raises(DecodeError, match="it is cut, with"):
        index_of(content[:-900])


@pytest.mark.parametrize("trap", ["a transport stream", "M2TS", "FLV", "WMV"])
def test_a_cut_stream_is_refused(trap):
    content = TRAPS[trap]()
    with pytest.raises(DecodeError, match="it is cut, with"):
        index_of(content[: len(content) * 3 // 5 + 1])


@pytest.mark.parametrize("decoder", [IndexedDecoder, partial(VideoDecoder, fps=25)])
@pytest.mark.parametrize(("packet", "frame"), [(0, 8), (1, 8), (1, 1)])  # the last is shown before the damaged one
def test_a_frame_that_is_built_on_a_damaged_one_is_refused(decoder, packet, frame):
    sound = h264(more=":cabac=0", frames=scene(size=(64, 96)))  # CABAC decodes zeros without noticing
    spoiled = list(av.open(io.BytesIO(sound)).demux())[packet]
    end, count = spoiled.pos + spoiled.size - 2, spoiled.size // 3
    content = sound[: end - count] + bytes(count) + sound[end:]
    assert not np.array_equal(in_order(content)[frame], in_order(sound)[frame])
    with pytest.raises(DecodeError, match=f"frame {frame} is damaged"):
        list(decoder(io.BytesIO(content)).frames([frame]))
    assert np.array_equal(next(decoder(io.BytesIO(content)).frames([25])), in_order(sound)[25])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (sound_alone, "no video stream"),
        (bytes, "no video"),
        (lambda: b"ffconcat version 1.0\nfile a.mp4\n", "no video"),
    ],
)
def test_what_is_no_video_is_refused(content, message):
    with pytest.raises(DecodeError, match=message):
        index_of(content())


def test_a_failed_read_is_no_damage():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise OSError(errno.EIO, "the disk has failed")

    with pytest.raises(OSError, match="the disk has failed"):
        IndexedDecoder(Failing(h264()))
