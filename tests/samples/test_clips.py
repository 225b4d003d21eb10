"""`augment` on stacks of frames: one draw for all the frames of a stack."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import RandomRotation, v2

from feedline import ConfigError, WholeSample
from feedline.samples.clips import Clips, ClipStage
from support.augmenting import albumentations

FRAME = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)


def still(frame=FRAME):
    return {"left": np.stack([frame] * 3), "wrist": np.stack([frame] * 2)}


def stage_of(augment, sample=None):
    stage = ClipStage("augment", augment, Clips(keys=("left", "wrist")))
    stage.try_out(sample or still(), "the first", 2)
    return stage


def changed(stage, *seeds):
    return stage.apply([still() for _ in seeds], np.array(seeds), str)


def pipeline():
    A = albumentations()
    return A.Compose([A.Rotate(p=1), A.RandomBrightnessContrast(p=1)])


def by_all_generators(image):
    return image.rotate(90 * (random.random() + np.random.rand() + torch.rand(()).item()))


@pytest.mark.parametrize(
    "augment",
    [
        lambda: v2.ColorJitter(0.5, 0.5),
        lambda: RandomRotation(180),
        lambda: by_all_generators,
        lambda: [v2.Compose([v2.RandomRotation(90), by_all_generators]), v2.RandAugment()],
        pytest.param(pipeline, marks=pytest.mark.slow),
    ],
)
def test_the_frames_of_a_stack_share_a_draw_and_stacks_and_seeds_do_not(augment):
    first, second, again = changed(stage_of(augment()), 1, 2, 1)
    assert all((stack == stack[0]).all() for stack in first.values())
    assert len({each[key][0].tobytes() for each in (first, second) for key in each}) == 4
    assert all(np.array_equal(first[key], again[key]) for key in first)


def test_torchvision_gets_a_video():
    augment = v2.Compose([v2.RandomResizedCrop((12, 16)), v2.ColorJitter(0.4, hue=0.1)])
    clip = np.random.default_rng(1).integers(0, 256, (4, 12, 16, 3), np.uint8)
    (found,) = ClipStage("augment", augment, Clips(keys=("video",))).apply([{"video": clip}], np.array([5]), str)
    torch.manual_seed(5)
    expected = augment(tv_tensors.Video(torch.from_numpy(clip).permute(0, 3, 1, 2)))
    assert np.array_equal(found["video"], expected.permute(0, 2, 3, 1))


def test_a_thread_gets_the_same_draws_and_other_generators_keep_it_off_threads():
    stage = stage_of(RandomRotation(180))
    assert stage.thread_safe and not stage_of(by_all_generators).thread_safe
    with ThreadPoolExecutor(1) as pool:
        (found,) = pool.submit(changed, stage, 3).result()
    assert np.array_equal(found["wrist"], changed(stage, 3)[0]["wrist"])


def test_a_whole_sample_gets_every_stack():
    def swap(sample):
        assert isinstance(sample["left"], tv_tensors.Video) and sample["left"].shape == (3, 3, 12, 16)
        return sample | {"left": sample["left"].flip(-1), "flipped": True}

    (found,) = changed(stage_of(WholeSample(swap)), 0)
    assert np.array_equal(found["left"][1], FRAME[:, ::-1]) and found["flipped"]


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (v2.Resize(6), "6x8 pixels for 'left', and not the size that it is given, 12x16"),
        (v2.UniformTemporalSubsample(1), r"1 frame\(s\) of 3 channel\(s\) for 'left', which has 3 of 3"),
        (v2.ToDtype(torch.float32), "float32 values for 'left', which is uint8"),
        (WholeSample(lambda sample: sample | {"left": sample["left"][0]}), r"shape \(3, 12, 16\) for a clip"),
    ],
)
def test_a_result_that_no_batch_can_hold_is_refused(augment, message):
    with pytest.raises(ConfigError, match=message):
        stage_of(augment)


def test_colour_transforms_are_refused_on_depths():
    with pytest.raises(ConfigError, match="clamps floats"):
        stage_of(v2.ColorJitter(0.5), still(FRAME.astype(np.float32)))
