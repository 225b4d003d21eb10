"""Videos behind a URL."""

import numpy as np
import pytest

from feedline.datamodules import VideoDataModule
from support.pictures import tar_bytes, write_files
from support.served import epoch, fail_a_fifth, http_only
from support.videos import lossless, numbered


def module(source, **options):
    return VideoDataModule(train=source, frames=2, crop=8, dtype="uint8", batch_size=2, num_workers=0, **options)


@pytest.mark.slow
@pytest.mark.parametrize("most_whole_bytes", [0, 2**20])
@pytest.mark.parametrize("source", ["set", "set.tar", "set/list.txt"])
def test_a_url_gives_the_local_batches_although_requests_fail(served, source, most_whole_bytes, monkeypatch):
    monkeypatch.setattr("feedline.datasets.videos._MOST_WHOLE_BYTES", most_whole_bytes)
    videos = {f"{'ab'[number % 2]}/{number}.mp4": numbered(9, number) for number in range(4)}
    write_files(served.folder / "set", videos | {"list.txt": "a/0.mp4 1\nb/1.mp4 0\n"})
    write_files(served.folder, {"set.tar": tar_bytes(videos)})
    fail_a_fifth(served)
    local = served.folder / source
    assert epoch(module(served.url(local), **served.options)) == epoch(module(local))


@pytest.mark.slow
@http_only
def test_a_clip_of_a_long_video_fetches_a_small_part_of_it(served):
    frames = np.random.default_rng(0).integers(0, 256, (400, 128, 128, 3), np.uint8)
    content = lossless(frames)
    url = served.url(write_files(served.folder, {"long.mp4": content}) / "long.mp4")
    module(url).setup()  # which indexes it
    served.proxy.log.clear()
    batch = module(url).batch("train", [0], augment=True)
    start = batch["start"].item()
    assert start > 0 and len(content) > 2**24 and served.bytes_sent() < len(content) / 4
    whole = VideoDataModule(train=url, frames=2, dtype="uint8", num_workers=0).batch("train", [0], augment=True)
    assert np.array_equal(whole["video"][0].permute(0, 2, 3, 1), frames[start : start + 2])
