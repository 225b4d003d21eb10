"""What becomes of "Swiping Left" when its clip is mirrored."""

import re
from typing import Any

import torch

from feedline.dataset import Batch
from feedline.errors import ConfigError
from feedline.layouts.label_columns import LabelColumn
from feedline.samples.vision import class_names

_SIDE = re.compile(r"(?<![a-z])(left|right)(?![a-z])|(Left|Right)(?![a-z])|(?<![A-Z])(LEFT|RIGHT)(?![A-Z])")
_OTHER_SIDE = {"left": "right", "right": "left", "Left": "Right", "Right": "Left", "LEFT": "RIGHT", "RIGHT": "LEFT"}
_TURNING = re.compile("clockwise", re.IGNORECASE)  # which a mirror reverses too
_FLIPS = {"RandomHorizontalFlip", "HorizontalFlip"}  # of torchvision and of albumentations


class Mirror:
    """Exchanges left and right in a sample's label and text."""

    def __init__(self, labels: LabelColumn | None) -> None:
        self._twins: dict[int, int | None] = {}
        """For each class that names a side, the class of its mirror image, if there is one."""
        if labels is not None and labels.vocabulary is not None:
            for number, name in enumerate(labels.vocabulary.names):
                if _TURNING.search(name):
                    self._twins[number] = None
                elif _SIDE.search(name):
                    self._twins[number] = labels.vocabulary.number_of(_exchanged(name))

    def refuse_flips(self, transforms: list[Any]) -> None:
        """A library's flip would turn a clip into one of another class, and leave its label."""
        if all(twin is None for twin in self._twins.values()):
            return
        if any(map(_flips, transforms)):
            raise ConfigError(
                "augment has a horizontal flip, which would leave labels wrong, as some classes differ only by left "
                "and right. Set mirror=True in its place, which exchanges them."
            )

    def exchange(self, batch: Batch, place: int) -> bool:
        """Change one sample in place. False, with nothing changed, if its mirror image would be wrongly described."""
        text = batch["text"][place] if "text" in batch else ""
        if _TURNING.search(text):
            return False
        sided = self._sided_classes(batch["label"][place]) if self._twins else []
        if not sided:
            return not _SIDE.search(text)  # where "left" may be a verb
        twins = [self._twins[number] for number in sided]
        if None in twins:
            return False
        labels = batch["label"]
        if labels.ndim == 1:
            labels[place] = twins[0]
        else:
            labels[place, sided + twins] = labels[place, twins + sided]
        if text:
            batch["text"][place] = _exchanged(text)
        return True

    def _sided_classes(self, label: torch.Tensor) -> list[int]:
        numbers = (label > 0).nonzero().flatten().tolist() if label.ndim else [int(label.item())]
        return [number for number in numbers if number in self._twins]


def _flips(transform: Any) -> bool:
    members = transform if type(transform) is torch.nn.Sequential else getattr(transform, "transforms", ())
    return bool(_FLIPS & class_names(transform, package="")) or any(map(_flips, members))


def _exchanged(text: str) -> str:
    return _SIDE.sub(lambda side: _OTHER_SIDE[side[0]], text)
