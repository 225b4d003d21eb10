"""Which frames make a clip, and what becomes of their pixels."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from feedline import ConfigError, DataError, WholeSample
from feedline.codecs import video as codec
from feedline.datamodules import CombinedDataModule, ImageDataModule, VideoDataModule
from feedline.datasets import videos
from feedline.media import Video
from feedline.testing import plain
from feedline.testing.probe import Probe, quiet_trainer
from support.pictures import encoded, write_files
from support.serving import check_processor, checkpoint_of
from support.videos import h264, in_order, lossless, numbered, numbered_frames, scene, sound_alone, write_classes


def module(files, **options):
    defaults = {"frames": 4, "dtype": "uint8", "num_workers": 0}
    return VideoDataModule(train=write_files(Path("set"), files), **defaults | options)


def numbers(batch):
    return batch["video"][..., 0, 0, 0].tolist()


def test_training_starts_anywhere_that_a_clip_fits():
    batch = module({"a.mp4": numbered(14)}, stride=3).batch("train", [0] * 60, augment=True)
    assert set(batch["start"].tolist()) == {0, 1, 2, 3, 4} and batch["video_mask"].all()
    assert numbers(batch) == (batch["start"][:, None] + torch.arange(0, 12, 3)).tolist()


def test_evaluation_takes_evenly_spaced_clips():
    files = {"a.mp4": numbered(30)}
    batch = module(files, stride=2, eval_clips=4).batch("train", [0])
    assert batch["start"].tolist() == [torch.linspace(0, 30 - 7, 4).int().tolist()] == [[0, 7, 15, 23]]
    assert batch["video"].shape == (1, 4, 4, 3, 8, 12) and batch["video_mask"].shape == (1, 4, 4)
    assert numbers(batch)[0][3] == [23, 25, 27, 29]
    assert numbers(module(files).batch("train", [0])) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("spacing", [{"stride": 2}, {"fps": 12.5}])
def test_a_short_video_repeats_its_last_frame_and_is_masked(spacing):
    batch = module({"a.mp4": numbered(4)}, **spacing).batch("train", [0], augment=True)
    assert numbers(batch) == [[0, 2, 3, 3]] and batch["video_mask"].tolist() == [[True, True, False, False]]


def test_fps_takes_the_frames_that_are_shown_at_each_time():
    files = {
        "a.mp4": numbered(8, times=[0, 1, 2, 3, 12, 14, 15, 16]),
        "b.mkv": numbered(30, format="matroska", rate=30),
    }
    assert numbers(module(files, fps=5).batch("train", [0, 1])) == [[0, 3, 3, 6], [0, 6, 12, 18]]
    batch = module(files, fps=30).batch("train", [1] * 40, augment=True)  # whose times are rounded
    assert numbers(batch) == (batch["start"][:, None] + torch.arange(4)).tolist()


@pytest.mark.parametrize(
    "geometry",
    [
        {"resize": 24, "keep_aspect": True, "crop": 20, "mirror": True, "mean": "imagenet", "std": "imagenet"},
        {"crop": (16, 20), "random_resized_crop": True, "interpolation": "bicubic", "dtype": "uint8"},
        {"pad": 3, "mirror": True, "dtype": "bfloat16"},
        {"resize": 40, "keep_aspect": "pad", "mean": [10, 20, 30], "scale": 0.5, "mirror": True},
    ],
)
@pytest.mark.sampled(4)
def test_every_frame_gets_what_an_image_gets(geometry):
    content = h264(frames=scene(3))
    data = module({"a.mp4": content}, frames=3, seed=2, **{"dtype": "float32"} | geometry)
    write_files(Path("frames"), {f"{number}.png": encoded(frame) for number, frame in enumerate(in_order(content))})
    images = ImageDataModule(train="frames", seed=2, num_workers=0, **geometry)
    for augment in (True, False):
        clips = data.batch("train", [0] * 8, augment=augment)["video"]
        for number in range(3):
            assert torch.equal(clips[:, number], images.batch("train", [number] * 8, augment=augment)["image"])


def test_augment_makes_one_draw_for_a_clip():
    files = {"a.mp4": lossless([scene(1)[0]] * 4)}
    options = {"augment": [v2.ColorJitter(0.5), lambda image: image.rotate(90 * np.random.rand())], "mirror": True}
    clips = module(files, **options).batch("train", [0] * 5, augment=True)["video"]
    assert (clips == clips[:, :1]).all() and len(clips.unique(dim=0)) == 5


def test_augment_gets_the_mirrored_clip_and_may_choose_the_size():
    files = {"a.mp4": numbered(6), "b.mp4": numbered(6, size=(10, 12))}
    plain_clips = module(files, mirror=True, crop=8).batch("train", [0] * 8, augment=True)["video"]
    inverted = module(files, mirror=True, crop=8, augment=v2.RandomInvert(1)).batch("train", [0] * 8, augment=True)
    assert torch.equal(inverted["video"], 255 - plain_clips)
    resized = module(files, augment=v2.Resize((4, 6))).batch("train", [0, 1], augment=True)
    assert resized["video"].shape == (2, 4, 3, 4, 6)


def test_a_whole_sample_may_reverse_time_and_change_the_label():
    def backwards(sample):
        flipped = {key: sample[key].flip(0) for key in ("video", "video_mask")}
        return sample | flipped | {"label": 1 - sample["label"]}

    data = module({"in/a.mp4": numbered(3), "out/b.mp4": numbered(3)}, augment=WholeSample(backwards))
    batch = data.batch("train", [0], augment=True)
    assert numbers(batch) == [[2, 2, 1, 0]] and batch["label"].tolist() == [1]
    assert batch["video_mask"].tolist() == [[False, True, True, True]]


def test_a_mirror_exchanges_left_and_right():
    classes = ["Pulling from left to right", "Pulling from right to left", "SwipeLeft", "SwipeRight", "upright"]
    data = module({f"{name}/a.mp4": numbered(4) for name in classes}, mirror=True)
    batch = data.batch("train", [*range(5)] * 6, augment=True)
    is_mirrored = batch["video"][:, 0, 2, 0, 0] > 0
    assert is_mirrored.any() and not is_mirrored.all()
    assert torch.equal(batch["label"], torch.tensor([1, 0, 3, 2, 4])[batch["index"]].where(is_mirrored, batch["index"]))


@pytest.mark.parametrize("library", ["torchvision", "albumentations"])
def test_a_flip_that_would_leave_labels_wrong_is_refused(library):
    flip = v2.Compose([v2.RandomHorizontalFlip()])
    if library == "albumentations":
        albumentations = pytest.importorskip(library)
        flip = albumentations.Compose([albumentations.HorizontalFlip()])
    files = {f"{name}/a.mp4": numbered(4) for name in ("SwipeLeft", "SwipeRight")}
    with pytest.raises(ConfigError, match="Set mirror=True in its place"):
        module(files, augment=flip).setup()


@pytest.mark.parametrize(
    ("stored", "mirrored"),
    [
        (("go left", "a cup goes left"), ("go right", "a cup goes right")),
        (("go left;sit", "a cup"), ("go right;sit", "a cup")),
        (("go left;go right", "a cup"), ("go left;go right", "a cup")),
        (("sit", "upright"), ("sit", "upright")),
        (("sit", "she has left"), None),
        (("right hook", "a punch"), None),
        (("turn clockwise", "a hand"), None),
        (("go left", "it spins Anticlockwise"), None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lacks the classes")
def test_a_mirror_leaves_no_label_or_text_wrong(stored, mirrored):
    files = {"a.mp4": numbered(4), "metadata.csv": 'video,label,text\na.mp4,"{}",{}\n'.format(*stored)}
    data = module(files, mirror=True, classes=["go left", "go right", "right hook", "sit", "turn clockwise"])
    batch = data.batch("train", [0] * 12, augment=True)
    found = set()
    for label, text, blue in zip(batch["label"], batch["text"], batch["video"][:, 0, 2, 0, 0], strict=True):
        numbers = label.nonzero().flatten() if label.ndim else [label]
        found.add((bool(blue), ";".join(data.classes[number] for number in numbers), text))
    assert found == {(False, *stored)} | ({(True, *mirrored)} if mirrored else set())


def test_statistics_are_of_the_stored_pixels():
    data = module({"a.mp4": numbered(4, 10), "b.mp4": numbered(4, 30)}, mean="compute", std="compute", dtype="float32")
    pixels = np.stack([numbered_frames(4, 10), numbered_frames(4, 30)])
    expected = (pixels - pixels.mean((0, 1, 2, 3))) / pixels.std((0, 1, 2, 3))
    assert data.batch("train", [0, 1])["video"].permute(0, 1, 3, 4, 2).numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("most_whole_bytes", [0, 2**20])
def test_a_video_is_indexed_once_for_all_runs_and_again_when_it_changes(most_whole_bytes, monkeypatch):
    indexed, index_frames = [], codec.index_frames
    monkeypatch.setattr(codec, "index_frames", lambda *given, **more: indexed.append(1) or index_frames(*given, **more))
    monkeypatch.setattr(videos, "_MOST_WHOLE_BYTES", most_whole_bytes)
    for _ in range(2):
        assert module({"a.mp4": numbered(9)}, eval_clips=2).batch("train", [0, 0])["start"].tolist() == [[0, 5]] * 2
    assert len(indexed) == 1
    assert module({"a.mp4": numbered(7)}, eval_clips=2).batch("train", [0])["start"].tolist() == [[0, 3]]


def test_a_long_video_among_short_ones_is_read_whole_only_once(monkeypatch):
    files = {f"{number:02}.mp4": numbered(40 if number == 1 else 4, number) for number in range(20)}
    monkeypatch.setattr(videos, "_MOST_WHOLE_BYTES", len(files["01.mp4"]) - 1)
    data = module(files)
    dataset = data.dataset("train").dataset
    whole, read = [], dataset.records.read
    monkeypatch.setattr(dataset.records, "read", lambda key, row: whole.append(row) or read(key, row))
    assert data.batch("train", [0, 1] * 3)["video"][:, 0, 1, 0, 0].tolist() == [0, 1] * 3
    assert whole == [0, 1, 0, 0] and len(dataset.spans(np.array([0, 1]))) == 1


def spoiled():
    content = bytearray(h264())
    content[len(content) // 2 : len(content) // 2 + 300] = bytes(300)
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "problem"),
    [(lambda: h264()[:3000], "cut"), (spoiled, "damaged"), (sound_alone, "no video stream"), (bytes, "no video")],
)
def test_a_bad_video_is_named_or_skipped(content, problem):
    files = {"bad.mp4": content(), "good.mp4": h264()}
    with pytest.raises(DataError, match=rf"bad\.mp4: .*{problem}.*Repair or remove it"):
        module(files, frames=40).batch("train", [0, 1])
    with pytest.warns(UserWarning, match=r"(?s)Skipping 1 of the 2 .*bad\.mp4"):
        assert module(files, on_error="skip").field("train", "name").tolist() == ["good.mp4"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, DataError, "b.mp4 gives 10x12 pixels, and .*a.mp4 8x12. Set crop or resize"),
        ({"crop": 10}, DataError, "a.mp4: it is 8x12 pixels, and the crop of 10x10 is larger. Lower crop"),
        ({"stride": 2, "fps": 5}, ConfigError, "Set one"),
        ({"fps": float("nan")}, ConfigError, "fps must be"),
        ({"frames": 10**9}, ConfigError, "limit"),
    ],
)
def test_what_makes_no_batch_is_refused_in_setup(options, error, message):
    with pytest.raises(error, match=message):
        module({"a.mp4": numbered(4), "b.mp4": numbered(4, size=(10, 12))}, **options).setup()


def test_the_preview_is_a_video_in_true_colours():
    data = module({"cat/a.mp4": numbered(6, 200)}, mean="imagenet", std="imagenet", dtype="float32", eval_clips=2)
    shown = data.preview(data.batch("train", [0]))["video"]
    assert isinstance(shown, Video) and shown.frames[:, :, 5, 5].tolist() == [
        [n, 200, 0] for n in (0, 1, 2, 3, 2, 3, 4, 5)
    ]


def test_two_sets_mix():
    sets = [write_classes(Path(name), 3, size=size) for name, size in (("one", (8, 12)), ("two", (10, 10)))]
    modules = [VideoDataModule(train=each, frames=2, crop=8, dtype="uint8") for each in sets]
    [batch] = CombinedDataModule(modules=modules, batch_size=6, num_workers=0).train_dataloader()
    assert batch["video"].shape == (6, 2, 3, 8, 8) and sorted(batch["source"].tolist()) == [0, 0, 0, 1, 1, 1]
    assert torch.equal(batch["video"][:, 0, 1, 0, 0].long(), batch["label"])


def test_sets_mix_by_shares_and_mirrored_clips_keep_true_labels():
    sets = {"hands": ["wave left", "wave right"], "feet": ["kick", "wave right"]}
    modules = {}
    for number, (name, classes) in enumerate(sets.items()):
        root = write_files(Path(name), {f"{each}/{n}.mp4": numbered(3, number) for each in classes for n in range(6)})
        modules[name] = VideoDataModule(train=root, frames=2, mirror=True, dtype="uint8")
    data = CombinedDataModule(modules=modules, mix={"hands": 3, "feet": 1}, batch_size=4, num_workers=0)
    for batch in data.train_dataloader():
        assert batch["video"][:, 0, 1, 0, 0].bincount().tolist() == batch["source"].bincount().tolist() == [3, 1]
        for name, label, blue in zip(batch["name"], batch["label"], batch["video"][:, 0, 2, 0, 0], strict=True):
            stored = name.partition("/")[0]
            mirrored = {"wave left": "wave right", "wave right": "wave left", "kick": "kick"}[stored]
            assert data.classes[label] == (mirrored if blue else stored)


@pytest.mark.slow
def test_clips_of_real_files_equal_pyavs(real_data):
    data = VideoDataModule(train=real_data / "video", stride=3, eval_clips=3, crop=224, dtype="uint8", num_workers=0)
    for row, name in enumerate(data.field("train", "name").tolist()):
        frames = torch.from_numpy(in_order((real_data / "video" / name).read_bytes())).permute(0, 3, 1, 2)
        numbers = torch.linspace(0, len(frames) - 46, 3).int()[:, None] + torch.arange(0, 48, 3)
        assert torch.equal(data.batch("train", [row])["video"][0], v2.CenterCrop(224)(frames[numbers])), name


@pytest.mark.filterwarnings("ignore:.*stride was 2")
def test_evaluation_follows_the_checkpoint_unless_it_is_given_its_own_spacing():
    root = write_classes(Path("set"), 3)
    options = {"frames": 3, "stride": 2, "crop": 8, "random_resized_crop": True, "mean": "compute"}
    trained = VideoDataModule(train=root, num_workers=0, **options)
    checkpoint = checkpoint_of(trained)
    for own, spacing in (({}, 2), ({"fps": 25}, 1)):
        data = VideoDataModule(val=root, num_workers=0, **own)
        quiet_trainer().validate(Probe(), data, ckpt_path=checkpoint, verbose=False)
        assert data.batch("val", [0])["video"][0, :, 0, 0, 0].diff().tolist() == pytest.approx([spacing] * 2)
        assert own or plain(data.batch("val", [1])) == plain(trained.batch("train", [1]))


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({"crop": 16, "random_resized_crop": True, "mean": "compute", "std": 60, "stride": 3, "eval_clips": 2}, {}),
        ({"resize": 20, "keep_aspect": "pad", "fps": 10, "dtype": "uint8"}, {"eval_augment": v2.ColorJitter(0.5)}),
    ],
)
@pytest.mark.slow
def test_the_processor_gives_evaluations_batch_without_the_data(options, given):
    root = write_files(Path("set"), {"cat/a.mp4": h264(), "dog/b.mkv": h264("matroska", frames=scene(5, seed=1))})
    data = VideoDataModule(train=root, frames=4, num_workers=0, **options, **given)
    samples = {0: root / "cat/a.mp4", 1: {"video": (root / "dog/b.mkv").read_bytes(), "label": "dog"}}
    processor = check_processor(data, samples, keys=["video", "video_mask", "start"], gone=[root], **given)
    assert processor.restore("label", torch.tensor([[0.1, 0.9]])) == ["dog"]
    assert [step["step"] for step in processor.to_dict()["steps"]][:4] == ["choose", "decode", "resize", "crop"]


def test_the_processor_takes_a_stretch_and_names_what_it_cannot_take():
    processor = module({"a.mp4": numbered(4)}).processor()
    assert numbers(processor({"video": numbered(30), "start": 0.4, "end": 0.52})) == [[10, 11, 12, 12]]
    with pytest.raises(DataError, match="Expected a path or a file's bytes"):
        processor(numbered_frames(4))
    with pytest.raises(DataError, match="the given video: .*no video"):
        processor(b"no video")
