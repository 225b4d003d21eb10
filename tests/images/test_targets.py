"""Finding and reading masks and second images."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from feedline import ConfigError, DataError
from feedline.datamodules import ImageDataModule
from support.pictures import encoded, picture, tar_bytes, write_files

MASKS = np.random.default_rng(0).integers(0, 3, (3, 8, 8), np.uint8)
DEPTHS = MASKS.astype(np.uint16) * 20_000
COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [224, 224, 192]])


def written(root, image, other, values=MASKS):
    for number, each in enumerate(values):
        write_files(root, {image.format(number): encoded(picture(number, (8, 8))), other.format(number): encoded(each)})
    return root


def whole(**options):
    data = ImageDataModule(**options)
    return data.batch("train", range(len(data.dataset("train"))))


@pytest.mark.parametrize(
    ("image", "mask", "train", "options"),
    [
        ("images/{}.png", "masks/{}_mask.png", "images", {"masks": "masks/{stem}_mask.png"}),
        ("images/a/{}.png", "masks/a/m_{}.PNG", "images", {"masks": "set/masks/m_{stem}.png"}),
        ("all/a/{}.png", "all/a/{}_mask.png", "all", {"masks": "{stem}_mask.png"}),
        ("all/{}.png", "all/{}_mask.png", "all", {"columns": {"mask": "set/all/{stem}_mask.png"}}),
        ("all/{}.png", "all/{}.seg.png", "all", {"columns": {"mask": "seg.png"}}),
        ("left/train/x/{}_left.png", "fine/train/x/{}_ids.png", "left", {"masks": "fine/{stem}_ids.png"}),
    ],
)
def test_masks_are_found_by_a_pattern_and_are_no_samples(tmp_path, monkeypatch, image, mask, train, options):
    monkeypatch.chdir(tmp_path)
    root = written(tmp_path / "set", image, mask)
    splits = {"splits": {"train": "train"}} if train == "left" else {}
    assert np.array_equal(whole(train=root / train, **options, **splits)["mask"], MASKS)


def test_each_source_of_a_list_has_its_own_masks(tmp_path):
    roots = [written(tmp_path / str(n), "images/{}.png", "masks/{}.png", MASKS + n) / "images" for n in range(2)]
    assert np.array_equal(whole(train=roots, masks="masks/{stem}.png")["mask"], [*MASKS, *MASKS + 1])


def indexed(mask):
    (image := Image.fromarray(2 - mask)).putpalette(COLOURS[::-1].tobytes())
    return image


@pytest.mark.parametrize(
    ("stored", "palette", "classes"),
    [
        (COLOURS[MASKS], COLOURS.tolist(), [0, 1, 2]),
        (list(map(indexed, MASKS)), {(0, 0, 0): 0, "#800000": 0, (224, 224, 192): -100}, [0, 0, -100]),
        (np.uint8([0, 255, 7])[MASKS], [0, 255, 7], [0, 1, 2]),
    ],
)
def test_a_palette_turns_colours_into_classes(tmp_path, stored, palette, classes):
    options = {
        "train": written(tmp_path, "images/{}.png", "masks/{}.png", stored) / "images",
        "masks": tmp_path / "masks",
    }
    assert np.array_equal(whole(**options, palette=palette, on_error="skip")["mask"], np.array(classes)[MASKS])
    (tested := ImageDataModule(**options)).load_state_dict(ImageDataModule(**options, palette=palette).state_dict())
    assert np.array_equal(tested.batch("train", range(3))["mask"], np.array(classes)[MASKS])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, DataError, r"masks/0.png, a mask of mode RGB. Set palette"),
        ({"palette": COLOURS[:2]}, DataError, r"masks/0.png, the colour \(224, 224, 192\) at row 0 .* Add it"),
        ({"palette": [0, (0, 0, 0)]}, ConfigError, "to two classes"),
        ({"palette": ["red"]}, ConfigError, "A colour of palette is"),
        ({"masks": "nowhere/{stem}.png"}, DataError, "nowhere, which is not there"),
        ({"masks": "masks/{stem}_x.png"}, DataError, "has 0 masks named 0_x.png"),
    ],
)
def test_bad_masks_are_named(tmp_path, options, error, message):
    written(tmp_path, "images/{}.png", "masks/{}.png", COLOURS[MASKS])
    with pytest.raises(error, match=message):
        whole(**{"train": tmp_path / "images", "masks": tmp_path / "masks"} | options)


def in_a_table(root):
    written(root, "images/{}.png", "depths/{}.png", DEPTHS)
    write_files(root, {"set.csv": "image,far\n" + "".join(f"images/{n}.png,depths/{n}.png\n" for n in range(3))})
    return root / "set.csv", "far"


def in_parquet(root):
    rows = [{"photo": encoded(picture(0, (8, 8))), "far": encoded(each)} for each in DEPTHS]
    pq.write_table(pa.Table.from_pylist(rows), root / "set.parquet")
    return root / "set.parquet", "far"


def in_a_shard(root):
    members = {path.name: path.read_bytes() for path in sorted(beside(root / "loose")[0].iterdir())}
    return write_files(root, {"set.tar": tar_bytes(members)}) / "set.tar", "far.png"


def beside(root):
    return written(root, "{}.png", "{}.far.png", DEPTHS), "far.png"


@pytest.mark.parametrize("write", [in_a_table, in_parquet, in_a_shard, beside])
def test_a_second_image_keeps_its_stored_values(tmp_path, write):
    source, name = write(tmp_path)
    data = ImageDataModule(train=source, columns={"depth": name}, mean="imagenet", std="imagenet")
    batch = data.batch("train", range(len(data.dataset("train"))))
    assert batch["depth"].dtype == torch.float32 and np.array_equal(batch["depth"], DEPTHS[:, None])
    assert set(data.preview(batch)) == {"image", "depth"}


def test_a_column_of_names_that_are_no_files_stays_text(tmp_path):
    table, _ = in_a_table(tmp_path)
    table.write_text(table.read_text().replace("depths/", "camera/"))
    assert whole(train=table, columns={"origin": "far"})["origin"] == [f"camera/{n}.png" for n in range(3)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (DEPTHS[2, :5], r"is 8x8 pixels, and its depth 5x8. Resize .*2.far.png"),
        (MASKS[2], r"2.far.png has .* of 8 bits"),
    ],
)
def test_a_second_image_that_does_not_fit_is_named(tmp_path, values, message):
    write_files(beside(tmp_path)[0], {"2.far.png": encoded(values)})
    with pytest.raises(DataError, match=message):
        whole(train=tmp_path, columns={"depth": "far.png"})


def test_masks_beside_images_that_end_in_one_word(tmp_path):
    assert np.array_equal(
        whole(train=written(tmp_path, "{}_sat.png", "{}_mask.png"), masks="{stem}_mask.png")["mask"], MASKS
    )


def test_a_mask_that_lies_in_alpha_is_refused(tmp_path):
    written(tmp_path, "images/{}.png", "masks/{}.png", np.pad(MASKS[..., None], [(0, 0)] * 3 + [(3, 0)]))
    with pytest.raises(DataError, match="shape is in its alpha"):
        whole(train=tmp_path / "images", masks=tmp_path / "masks")


def test_a_folder_of_masks_is_no_class(tmp_path):
    write_files(tmp_path, {name: encoded(np.tri(8, dtype=np.uint8)) for name in ("images/0.png", "Masks/0.png")})
    with pytest.raises(DataError, match="look like images and their masks"):
        whole(train=tmp_path)
    assert whole(train=tmp_path, labelled=True)["label"].tolist() == [0, 1]


def test_a_black_and_white_jpeg_mask(tmp_path):
    mask = np.tri(8, dtype=np.uint8)
    write_files(tmp_path, {"images/0.png": encoded(mask), "masks/0.jpg": encoded(mask * 255, "JPEG")})
    options = {"train": tmp_path / "images", "masks": tmp_path / "masks"}
    assert np.array_equal(whole(**options, palette=[0, 255])["mask"][0], mask)
    with pytest.raises(DataError, match=r"0\.jpg, a JPEG, .*palette=\[0, 255\]"):
        whole(**options)


def test_previews_keep_a_pictures_levels_and_pass_over_missing_data(tmp_path):
    def shown(pixels, depth):
        files = {"image/0.png": encoded(pixels), "clean/0.png": encoded(pixels), "depth/0.tif": encoded(depth, "TIFF")}
        write_files(root := tmp_path / str(depth.min()), files)
        data = ImageDataModule(train=root / "image", columns={"clean": "clean/{stem}.png", "depth": "depth/{stem}.tif"})
        return {key: np.asarray(each.pixels) for key, each in data.preview(data.batch("train", [0])).items()}

    depth = MASKS[0].astype(np.float32)
    marked, unmarked = (shown(MASKS[0] + 100, each) for each in (np.where(depth == 0, -9999, depth), depth.clip(1)))
    assert np.array_equal(marked["clean"], marked["image"]) and np.array_equal(marked["depth"], unmarked["depth"])
