"""Pretrained models for images, and the arguments that equal their own preprocessing."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.cli.pretrained.models import Pretrained
from feedline.datamodules import ImageDataModule
from feedline.errors import ConfigError, DataError
from feedline.examples.fine_tuning import recipe_of
from feedline.inspection import Report, Source

Arguments = dict[str, Any]

_TRAINING = {"random_resized_crop": True, "crop_area": [0.4, 1.0]}
_INTERPOLATIONS = {
    Image.Resampling.NEAREST: "nearest",
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
}
_CONVNEXT_SQUASHES_FROM = 384
_DETECTOR_STRIDES = [8, 16, 32]
_SEGMENTER_MAPS = 4
_TRIAL_SIZES = ((333, 500), (481, 359), (97, 131))
_MOST_MEAN_LEVELS = 0.5  # torchvision's resizing of tensors rounds a few pixels otherwise than Pillow's


def classify_or_segment(report: Report, model: Pretrained, source: Source) -> None:
    _refuse_floats(report, model, source)
    if "masks" in report.arguments:
        _segment(report, model)
    else:
        _classify(report, model)


def _segment(report: Report, model: Pretrained) -> None:
    """The model becomes the backbone of the example. Its crop is not taken, as every pixel needs a class."""
    if len(_strides_of(model)) < _SEGMENTER_MAPS:
        raise ConfigError(
            f"The images have masks, so --model takes a timm backbone for images of any size, with {_SEGMENTER_MAPS} "
            f"feature maps, such as resnet18.a1_in1k. {model.name} is none."
        )
    recipe = recipe_of(model.description)
    report.arguments |= {name: _tidy(recipe[name]) for name in ("mean", "std")}
    report.model_arguments |= {"name": model.name, "pretrained": True}


def _classify(report: Report, model: Pretrained) -> None:
    if model.library == "timm":
        import timm

        network = model.description
        recipe = recipe_of(network)
        own = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        _check_equal(recipe, own, model)
        # Networks without batch normalisation lose what they have learned at the higher rate.
        has_batch_norm = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())
        report.model = "fine_tuning.TimmClassifier"
        report.model_arguments = {"name": model.name, "learning_rate": 1e-3 if has_batch_norm else 1e-4}
    elif model.is_among("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING"):
        processor = model.load("AutoImageProcessor")
        recipe = _recipe_of_processor(processor, model)
        _check_equal(recipe, lambda image: processor(image, return_tensors="pt")["pixel_values"][0], model)
        report.model = "fine_tuning.TransformersClassifier"
        report.model_arguments = {"name": model.name}
    else:
        raise ConfigError(
            f"The data are images, and transformers cannot classify those with {model.name}. Choose a model such as "
            "facebook/dinov2-small, or one of timm's."
        )
    report.arguments |= {name: _tidy(value) for name, value in recipe.items()} | _TRAINING
    report.class_count_argument = "classes"


def detect(report: Report, model: Pretrained, source: Source) -> None:
    """The model becomes the backbone of the example, which normalises as that expects."""
    if _strides_of(model)[-3:] != _DETECTOR_STRIDES:
        raise ConfigError(
            "For detection, --model takes a timm backbone for images of any size, with feature maps at the strides 8, "
            f"16 and 32, such as resnet18.a1_in1k. {model.name} is none. For a detector of transformers, write a "
            "LightningModule that gives it data.targets(batch, 'transformers')."
        )
    report.model_arguments = {"name": model.name}


def _strides_of(model: Pretrained) -> list[int]:
    """The strides of a model's feature maps, if it is a timm backbone for images of any size."""
    if model.library != "timm" or model.description.pretrained_cfg.get("fixed_input_size"):
        return []
    features = getattr(model.description, "feature_info", None)
    return [each["reduction"] for each in getattr(features, "info", features) or ()]


def _refuse_floats(report: Report, model: Pretrained, source: Source) -> None:
    """Refuse files of floats. They keep their values, which statistics for 0 to 255 would flatten into one grey."""
    dataset: Any = report.datamodule(**report.arguments).open_split("train")
    if dataset.images.has_float_files:
        raise DataError(
            f"{source.path} has images of floats, and the preprocessing of {model.name} is for 0 to 255. Save them "
            "with 8 or 16 bits, or leave out --model for a config with the data's own mean and std."
        )


def _recipe_of_processor(processor: Any, model: Pretrained) -> Arguments:
    """The arguments of `ImageDataModule` for one of transformers' image processors."""
    settings = processor.to_dict()
    size, crop = dict(settings.get("size") or {}), None
    if settings.get("do_center_crop"):
        crop = [settings["crop_size"][side] for side in ("height", "width")]
    side, share = size.get("shortest_edge"), settings.get("crop_pct")
    resize: Any = side or [size.get("height"), size.get("width")]
    keep_aspect = side is not None
    if side and share:  # whose size is that of the crop
        if crop is None and side >= _CONVNEXT_SQUASHES_FROM:
            keep_aspect = False
        else:
            resize, crop = int(side / share), crop or side
    if resize == [None, None] or settings.get("resample") not in _INTERPOLATIONS:
        raise _no_equal(model)
    white = 1 / settings["rescale_factor"] if settings.get("do_rescale") else 1
    statistics = {"mean": 0.0, "std": 1.0}
    if settings.get("do_normalize"):
        statistics = {"mean": settings["image_mean"], "std": settings["image_std"]}
    return {
        "resize": resize,
        "keep_aspect": keep_aspect,
        "crop": crop or resize,
        "center": "floor",
        "interpolation": _INTERPOLATIONS[settings["resample"]],
        "channels": 3,
        "output_order": "bgr" if settings.get("do_flip_channel_order") else "rgb",
        "pixel_range": 255,
        **{name: (np.broadcast_to(values, 3) * white).tolist() for name, values in statistics.items()},
    }


def _check_equal(recipe: Arguments, own: Callable[[Image.Image], torch.Tensor], model: Pretrained) -> None:
    """Compare the recipe with the model's own preprocessing on noise, in which a shift by one pixel shows."""
    noise = np.random.default_rng(0)
    images = [Image.fromarray(noise.integers(0, 256, (*size, 3), np.uint8)) for size in _TRIAL_SIZES]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "images").mkdir()
        images[0].save(Path(folder, "images", "noise.png"))
        try:
            data = ImageDataModule(predict=Path(folder, "images"), cache_dir=Path(folder, "cache"), **recipe)
            processor = data.processor()
        except ConfigError as error:
            raise _no_equal(model) from error
    std = torch.tensor(recipe["std"])[:, None, None]
    for image in images:
        ours, theirs = processor(image)["image"][0], own(image)
        if ours.shape != theirs.shape or ((ours - theirs) * std).abs().mean() > _MOST_MEAN_LEVELS:
            raise _no_equal(model)


def _no_equal(model: Pretrained) -> ConfigError:
    return ConfigError(
        f"{model.name} prepares images in a way that the arguments of ImageDataModule cannot equal. Choose another "
        "model, or write a config that gives its own preprocessing as augment and eval_augment."
    )


def _tidy(value: Any) -> Any:
    """A value for YAML: lists in place of tuples, and 123.675 for 123.67500000000001."""
    if isinstance(value, list | tuple):
        return [_tidy(each) for each in value]
    return float(f"{value:.12g}") if isinstance(value, float) else value
