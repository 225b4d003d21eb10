"""Resizing, cropping and decoding only part of a file, against Pillow and torchvision."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from feedline import DataError
from feedline.datamodules import ImageDataModule
from feedline.examples.fine_tuning import recipe_of
from feedline.kernels.resampling import INTERPOLATIONS, Box, Cut, resample
from support.pictures import encoded, picture, write_files

SIDES = st.integers(1, 90)


@st.composite
def boxes(draw, height, width):
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    return Box(
        top,
        left,
        height - top - draw(st.integers(0, height - top - 1)),
        width - left - draw(st.integers(0, width - left - 1)),
    )


@settings(max_examples=600)
@given(
    st.data(),
    st.integers(1, 300),
    st.integers(1, 300),
    SIDES,
    SIDES,
    st.sampled_from([1, 2, 3, 4]),
    st.sampled_from(list(INTERPOLATIONS)),
)
def test_any_window_of_any_resized_box_has_pillows_values(data, height, width, rows, columns, channels, interpolation):
    random = np.random.default_rng(height * width)
    image = (random.integers(0, 256, (height, width, channels)) * random.integers(1, 9)).clip(max=255).astype(np.uint8)
    cut = Cut(data.draw(boxes(height, width)), (rows, columns), data.draw(boxes(rows, columns)))
    planes = cut.box.of(image.transpose(2, 0, 1))
    expected = np.stack(
        [Image.fromarray(plane).resize((columns, rows), INTERPOLATIONS[interpolation]) for plane in planes]
    )
    needed = cut.needed(interpolation)
    part = needed.of(image.transpose(2, 0, 1)).copy(order="K")
    assert np.array_equal(resample(part, cut, interpolation, needed[:2]), cut.window.of(expected))


def test_a_part_that_lacks_what_a_cut_needs_is_refused():
    cut, part = Cut(Box(10, 10, 20, 20), (7, 7), Box(0, 0, 7, 7)), np.zeros((3, 20, 20), np.uint8)
    for corner in ((9, 10), (11, 10), (10, 9), (10, 11)):
        with pytest.raises(IndexError, match="does not lie on"):
            resample(part, cut, "bilinear", corner)


@pytest.mark.parametrize(
    "options", [{"progressive": True}, {"restart_marker_rows": 1}, {"quality": 100, "optimize": True}]
)
def test_other_jpegs_give_the_same_crops(tmp_path, options):
    content = encoded(picture(0, (200, 40)), "JPEG", **options)
    data = ImageDataModule(train=write_files(tmp_path, {"a.jpg": content}), resize=32, keep_aspect=True, dtype="uint8")
    expected = transforms.CenterCrop(32)(transforms.Resize(32)(Image.open(io.BytesIO(content))))
    assert np.array_equal(data.batch("train", [0])["image"][0].permute(1, 2, 0), expected)


@pytest.mark.parametrize("end", [b"", b"\xff\xd9"])
def test_a_jpeg_that_is_cut_above_the_crop_is_never_served(tmp_path, end):
    content = encoded(picture(0, (400, 40)), "JPEG")
    write_files(tmp_path, {"a.jpg": content, "b.jpg": content[: len(content) // 3] + end})
    with pytest.raises(DataError, match="b.jpg holds a damaged JPEG"):
        ImageDataModule(train=tmp_path, resize=32, keep_aspect=True).batch("train", [1])


def check_evaluation(folder, interpolation, resize, crop):
    mode = transforms.InterpolationMode(interpolation)
    recipe = transforms.Compose(
        [transforms.Resize(resize, mode), transforms.CenterCrop(crop), transforms.PILToTensor()]
    )
    options = {"resize": resize, "keep_aspect": True, "crop": crop, "interpolation": interpolation, "dtype": "uint8"}
    count = 0
    for batch in ImageDataModule(val=folder, **options).val_dataloader():
        for name, image in zip(batch["name"], batch["image"], strict=True):
            assert torch.equal(image, recipe(Image.open(folder / name).convert("RGB"))), name
            count += 1
    return count


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_evaluation_crops_equal_torchvisions(tmp_path, interpolation):
    sizes = np.random.default_rng(0).integers(20, 150, (30, 2)).tolist()
    write_files(
        tmp_path, {f"{n}.jpg": encoded(picture(n, size), "JPEG", subsampling=n % 3) for n, size in enumerate(sizes)}
    )
    assert check_evaluation(tmp_path, interpolation, 40, 33) == 30


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_evaluation_crops_of_real_photographs_equal_torchvisions(real_data, interpolation):
    assert check_evaluation(real_data / "photos", interpolation, 256, 224) == 45


@pytest.mark.slow
def test_a_pretrained_model_ranks_the_same_top_five_as_through_timms_own_loader(real_data):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config = timm.data.resolve_data_config(model=model)
    theirs = timm.data.create_loader(
        timm.data.create_dataset("", real_data / "photos"), **config, batch_size=9, use_prefetcher=False, num_workers=1
    )
    ours = ImageDataModule(val=real_data / "photos", batch_size=9, **recipe_of(model)).val_dataloader()
    with torch.no_grad():
        expected = dict(
            zip(
                theirs.dataset.filenames(basename=True),
                torch.cat([model(images).topk(5).indices for images, _ in theirs]).tolist(),
                strict=True,
            )
        )
        found = {
            name: top
            for batch in ours
            for name, top in zip(batch["name"], model(batch["image"]).topk(5).indices.tolist(), strict=True)
        }
    assert found == expected and len(found) == 45
