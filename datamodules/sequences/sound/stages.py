"""`augment` or `eval_augment`, divided into what runs before the front end and what runs after it."""

from dataclasses import replace
from typing import Any

from feedline.datamodules.sequences.sound.augmentations import SoundAugmentation
from feedline.datamodules.sequences.sound.form import Signals
from feedline.datamodules.sequences.sound.spec_augment import SpecAugment
from feedline.datamodules.sequences.tracks import Reading
from feedline.errors import ConfigError
from feedline.samples.stage import Stage
from feedline.storage.cache.policy import Packing


class Stages:
    """A function gets the stored values, or the features if it follows a `SpecAugment` in the list.

    Args:
        form: How the stored values are handed to transforms.
    """

    def __init__(self, argument: str, transforms: list[Any], form: Signals, *, has_frontend: bool) -> None:
        early: list[Any] = []
        late: list[Any] = []
        for each in transforms:
            if isinstance(each, SoundAugmentation):
                if not form.is_waveform:
                    raise ConfigError(f"{type(each).__name__} changes sound, but the inputs are stored features.")
                early.append(each)
            elif late or isinstance(each, SpecAugment):
                late.append(each)
            else:
                early.append(each)
        if late and form.is_waveform and not has_frontend:
            raise ConfigError("SpecAugment masks features, but the input is a waveform. Set frontend=LogMel().")
        self.argument, self._rate = argument, form.rate
        self.early = Stage(argument, early, form) if early else None
        self.late = Stage(argument, late, replace(form, is_waveform=False)) if late else None

    def __bool__(self) -> bool:
        return bool(self._stages())

    @property
    def take_whole_samples(self) -> bool:
        return any(stage.takes_whole_samples for stage in self._stages())

    @property
    def are_thread_safe(self) -> bool:
        return all(stage.thread_safe for stage in self._stages())

    def open_sounds(self, options: Reading, packing: Packing) -> None:
        for each in self.early.transforms if self.early else ():
            if isinstance(each, SoundAugmentation):
                each.open(self._rate, options, packing)

    def _stages(self) -> list[Stage]:
        return [stage for stage in (self.early, self.late) if stage is not None]
