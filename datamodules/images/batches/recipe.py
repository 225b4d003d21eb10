"""The arguments that add to a crop: `augment`, `eval_augment`, `erase`, `views` and `crop_schedule`."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from feedline.errors import ConfigError
from feedline.kernels.resampling import Size
from feedline.samples.stage import checked_transforms
from feedline.util.arguments import as_size, whole_number

MOST_VIEWS = 64


@dataclass(frozen=True, kw_only=True)
class ImageRecipe:
    """What is done to an image after its crop."""

    augment: list[Any]
    eval_augment: list[Any]
    erase: float
    views: int
    schedule: dict[int, Size]
    """The training crop from each step on, in order."""
    views_apart: bool = True
    """Whether torchvision's transforms in `transform` draw for each view."""

    @classmethod
    def of(cls, *, augment: Any, eval_augment: Any, erase: Any, views: Any, schedule: Any) -> "ImageRecipe":
        if not (isinstance(erase, Real) and 0 <= float(erase) <= 1):
            raise ConfigError(f"erase is a probability from 0 to 1, but is {erase!r}.")
        if whole_number("views", views, minimum=1) > MOST_VIEWS:
            raise ConfigError(f"views={views} is above the limit of {MOST_VIEWS}.")
        if schedule is not None and not (isinstance(schedule, Mapping) and 0 in schedule):
            raise ConfigError(f"crop_schedule takes {{step: crop}} from step 0 on, but is {schedule!r}.")
        sizes: dict[int, Any] = {
            whole_number("A step of crop_schedule", step, minimum=0): as_size("crop_schedule", size or 0)
            for step, size in (schedule or {}).items()
        }
        return cls(
            augment=checked_transforms("augment", augment),
            eval_augment=checked_transforms("eval_augment", eval_augment),
            erase=float(erase),
            views=views,
            schedule=dict(sorted(sizes.items())),
        )

    def __bool__(self) -> bool:
        return bool(self.augment or self.eval_augment or self.erase or self.views > 1 or self.schedule)

    def crop_at(self, step: int | None) -> Size:
        """The schedule's crop at this step. Outside a run, where there is no step, its last."""
        steps = list(self.schedule)
        return self.schedule[steps[-1 if step is None else bisect_right(steps, step) - 1]]
