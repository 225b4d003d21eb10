"""What forked processes need of a set: indexing on several, and nothing that only one of them knows."""

import pytest
import torch

from feedline import DataError, StorageError
from feedline.codecs.video import VideoDecoder
from feedline.datamodules import TrajectoryDataModule
from feedline.storage.fetching import open_files
from feedline.storage.files import file_at
from feedline.workers import map_on_processes
from support import trajectories as made
from support.indexing import fork_to_index
from support.trajectories import CAMERA, FORMATS, pictures, write_video

VIDEO = f"videos/chunk-000/{CAMERA}/episode_000001.mp4"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.sampled(3)
def test_an_index_built_on_processes_has_the_stored_values(format, tmp_path, monkeypatch):
    forks = fork_to_index(monkeypatch)
    lengths = [2, 3] * 12
    source, names = FORMATS[format](tmp_path, lengths)
    data = TrajectoryDataModule(train=source, pack=False, num_workers=1)
    rows = torch.arange(sum(lengths))
    batch = data.batch("train", rows.tolist())
    assert forks
    assert torch.equal(batch[names.action], torch.from_numpy(made.actions(rows.numpy())).float())
    assert batch["episode"].bincount().tolist() == lengths


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.sampled(3)
def test_forks_read_the_files_that_their_parent_holds_open(format, tmp_path):
    source, names = FORMATS[format](tmp_path)
    data = TrajectoryDataModule(train=source, window={names.camera: [-1, 0]}, pack=False, num_workers=0)
    jobs = [[23, 2, 9], [0, 15], [9, 10, 1], [20]]
    expected = [data.batch("train", rows)[names.camera] for rows in jobs]
    built = map_on_processes(lambda rows: data.batch("train", rows)[names.camera], jobs, 2)
    assert all(torch.equal(*pair) for pair in zip(built, expected, strict=True))


def test_a_video_that_is_replaced_before_its_first_batch_is_refused(tmp_path):
    source, _ = FORMATS["LeRobot v2.0 video"](tmp_path)
    TrajectoryDataModule(train=source, pack=False).setup()  # so that the next one opens no video
    data = TrajectoryDataModule(train=source, pack=False)
    data.setup()
    write_video(source / VIDEO, pictures(range(40, 60)))
    with pytest.raises(StorageError, match="episode_000001.mp4 changed"):
        data.batch("train", [6])


def test_a_download_that_left_zeros_is_found_at_setup(tmp_path):
    source, _ = FORMATS["LeRobot v2.0 video"](tmp_path)
    content = (source / VIDEO).read_bytes()
    (source / VIDEO).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(DataError, match=f"episode 1 in .*{VIDEO}"):
        TrajectoryDataModule(train=source, pack=False).setup()


def test_idle_decoders_are_bounded_by_their_memory(tmp_path, monkeypatch):
    height, width = made.SIZE
    monkeypatch.setattr(open_files, "MOST_IDLE_BYTES", 10 * height * width)
    files, streams = open_files.OpenFiles(), []

    def open_decoder(file):
        streams.append(file.hold())
        return VideoDecoder(streams[-1], made.FPS)

    for number in range(4):
        path = write_video(tmp_path / f"{number}.mp4", pictures(range(2)))
        with files.reader(file_at(path), open_decoder) as decoder:
            list(decoder.frames([0]))
    assert [stream.closed for stream in streams] == [True, True, False, False]
