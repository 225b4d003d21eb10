"""The processor of one module of a mixture."""

from functools import partial
from typing import Any

import torch

from feedline.datamodules.combined.forms import marked_keys, stored_forms
from feedline.dataset import Batch
from feedline.datasets.vision import ImageKeys
from feedline.serving.processor import Processor, Restorer, Settings

_OF_THE_MIXTURE = ("split_seed", "as_tuple")


class MixtureProcessor(Processor):
    """A module's processor, whose batch gets the mixture's class numbers, `source`, filled keys and transform."""

    def __init__(self, module: Processor, mixture: Settings, eval_transform: Any = None) -> None:
        shared = {"classes": mixture["classes"] or module.classes} if module.classes else {}
        self.module = type(module)({**module.settings, **shared, "as_tuple": None}, **module.given)
        self._mixture = mixture
        self._filled = stored_forms(mixture["filled"])
        settings = {**self.module.settings, **{name: mixture[name] for name in _OF_THE_MIXTURE}}
        super().__init__(settings, eval_transform=eval_transform)

    def build(self, sample: Any, index: int) -> Batch:
        own = self.module(sample, index=index)
        count = self.rows_in(own)
        blanks = {key: form.blank(key, count) for key, form in self._filled.items() if key not in own}
        marks = {f"{key}_present": torch.tensor([key in own] * count) for key in marked_keys(self._filled)}
        return own | blanks | {"source": torch.tensor([self._mixture["source"]] * count)} | marks

    def rows_in(self, batch: Batch) -> int:
        return self.module.rows_in(batch)

    def steps(self) -> list[dict[str, Any]]:
        filled = {
            key: form._asdict() | {"fill": form.fill(key)} if form.kind == "tensor" else {"kind": form.kind}
            for key, form in self._filled.items()
        }
        mixing = {"step": "mix", "source": self._mixture["source"], "filled_where_lacking": filled}
        return [*self.module.to_dict()["steps"], mixing]

    def to_dict(self) -> dict[str, Any]:
        """The steps, with what only the module's processor states, such as the equal torchvision pipeline."""
        stated = self.module.to_dict() | super().to_dict()
        if "torchvision" in stated and self.given["eval_transform"] is not None:
            stated["torchvision"] = None
        return stated

    def restorers(self) -> dict[str, Restorer]:
        return self.module.restorers()

    def image_keys(self, batch: Batch) -> ImageKeys:
        return self.module.image_keys(batch)

    def __getattr__(self, name: str) -> Any:
        """What only the module's kind of processor has, such as a robot's `needs`."""
        if name == "module" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self.given), (self.module, self._mixture)
