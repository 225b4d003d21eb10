"""An image processor's settings, spelled out for those who serve without Feedline."""

from typing import Any

import torch

from feedline.codecs.rasters import Depth
from feedline.serving.processor import Settings, own_step

Step = dict[str, Any]

_RESIZING = {
    False: "to exactly size",
    True: "by one factor until it just covers size, with the longer side rounded down",
    "pad": "by one factor until it just fits inside size, with the shorter side rounded to the nearest",
}
_OFFSETS = {"floor": "rounded down", "ceil": "rounded up", "round": "rounded to the even number"}


def steps_of(settings: Settings, eval_augment: Any) -> list[Step]:
    """Sizes are heights and widths."""
    scale = "as stored" if settings["has_floats"] else "0 to 255, with fractions for files of more than 8 bits"
    steps: list[Step] = [
        {"step": "decode", "channels": settings["channels"], "upright_by_exif": settings["exif"], "values": scale}
    ]
    if settings["resize"]:
        resizing = {"size": settings["resize"], "rule": _RESIZING[settings["keep_aspect"]]}
        method = {"interpolation": settings["interpolation"], "antialias": settings["interpolation"] != "nearest"}
        steps.append({"step": "resize", **resizing, **method, "values_of": "Pillow"})
    size = _output_size(settings)
    if settings["keep_aspect"] == "pad":
        colour = "the whole levels that come nearest to pad_value once normalised"
        margin = "half of what is lacking, rounded down"
        steps.append({"step": "pad", "size": size, "top_and_left": margin, "colour": colour})
        steps[-1]["pad_value"] = settings["pad_value"]
    if size and (settings["keep_aspect"] or size != settings["resize"]):
        offset = f"half of what is spare, {_OFFSETS[settings['center']]}"
        steps.append({"step": "crop", "size": size, "top_and_left": offset})
    if eval_augment is not None:
        steps.append(own_step("eval_augment", eval_augment))
    if settings["output_order"] == "bgr":
        steps.append({"step": "reorder", "order": "bgr"})
    if settings["dtype"] != "uint8":
        numbers = {name: settings[name] for name in ("mean", "std", "scale")}
        steps.append({"step": "normalize", "formula": "(pixel - mean) * scale / std", **numbers})
        if _is_per_pixel(settings):
            steps[-1]["per_pixel"] = "[C, H, W] values lie on the uncropped image, and are cropped with it"
    return [*steps, {"step": "batch", "shape": "[1, C, H, W]", "dtype": settings["dtype"]}]


def torchvision_pipeline(settings: Settings) -> list[Step] | None:
    """Each "name" in `torchvision.transforms.v2` with its "arguments", for a Pillow image that is upright.

    "interpolation" is a value of `InterpolationMode`, and "dtype" a name in torch. None where they cannot do the same.
    """
    if not _suits_torchvision(settings):
        return None
    pipeline = []
    if settings["channels"]:
        pipeline.append(_call("RGB" if settings["channels"] == 3 else "Grayscale"))
    resize, size = settings["resize"], _output_size(settings)
    if resize:
        target = resize[0] if settings["keep_aspect"] else resize
        pipeline.append(_call("Resize", size=target, interpolation=settings["interpolation"], antialias=True))
    if size and (settings["keep_aspect"] or size != resize):
        pipeline.append(_call("CenterCrop", size=size))
    pipeline.append(_call("PILToTensor"))
    if settings["dtype"] == "uint8":
        return pipeline
    pipeline.append(_call("ToDtype", dtype="float32", scale=False))
    std = [each / settings["scale"] for each in settings["std"]]
    pipeline.append(_call("Normalize", mean=settings["mean"], std=std))
    if settings["dtype"] != "float32":
        pipeline.append(_call("ToDtype", dtype=settings["dtype"], scale=False))
    return pipeline


def _suits_torchvision(settings: Settings) -> bool:
    resize = settings["resize"]
    if settings["channels"] not in (1, 3, None) or settings["depth"] != Depth.BYTES or settings["has_bands"]:
        return False
    if settings["output_order"] == "bgr" or settings["keep_aspect"] == "pad" or _is_per_pixel(settings):
        return False
    if settings["keep_aspect"] and resize[0] != resize[1]:
        return False
    size = _output_size(settings)
    if size is None or settings["center"] == "round":
        return True
    # CenterCrop rounds its offset to the even number, which matters wherever an odd number of pixels is spare.
    has_one_size = resize and not settings["keep_aspect"]
    return bool(has_one_size) and all((side - kept) % 2 == 0 for side, kept in zip(resize, size, strict=True))


def _output_size(settings: Settings) -> list[int] | None:
    return settings["crop"] or settings["resize"]


def _is_per_pixel(settings: Settings) -> bool:
    return any(isinstance(settings[name], torch.Tensor) for name in ("mean", "std"))


def _call(name: str, **arguments: Any) -> Step:
    return {"name": name, "arguments": arguments}
