from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, IterableDataset

from feedline.callbacks.cadence import Cadence
from feedline.callbacks.interlude import interlude, needs_all_ranks
from feedline.callbacks.reporting import publish_media
from feedline.callbacks.sets import datamodule_of, load_test_sets, named_loaders
from feedline.datamodule import DataModule
from feedline.delivery.loaders import Loader
from feedline.errors import ConfigError, FeedlineError
from feedline.lightning_internals import to_model
from feedline.media import Media, Table
from feedline.previews.fallback import preview_anything
from feedline.util import generators
from feedline.util.arguments import whole_number
from feedline.util.indices import evenly_spaced

Key = tuple[str, ...]


class VisualizeEvery(Cadence):
    """Shows the same few samples of the training set and of each validation set, in W&B or as files.

    Args:
        steps: The period, in optimizer steps.
        start: The earliest step.
        kind: "batch" shows the DataModule's previews, and the step's augmented training batch. Any other
            kind calls the model's `visualize(kind, batch)`, which returns one of `feedline.media`, a list
            of one type, or a dict of those. Use one instance for each kind.
        samples: How many evenly spaced samples of each set.
        test: Show the test sets too.
    """

    def __init__(
        self, steps: int, start: int = 0, *, kind: str = "batch", samples: int = 8, test: bool = False
    ) -> None:
        super().__init__(steps, start)
        self.kind, self.test = kind, test
        self.samples = whole_number("VisualizeEvery's samples", samples, minimum=1)
        self._batches: dict[Key, Callable[[], Any]] = {}

    @property
    def state_key(self) -> str:
        return f"VisualizeEvery(kind={self.kind!r})"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.refuse_twins(trainer, VisualizeEvery)
        if stage == "fit" and self.kind != "batch" and not callable(getattr(pl_module, "visualize", None)):
            raise ConfigError(f"{self.state_key} needs {type(pl_module).__name__} to define visualize(kind, batch).")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        with generators.borrowed():
            self._batches = self._find_batches(trainer)
        try:  # only drawing tells whether the model knows this kind
            drawn = self._draw(trainer, next(iter(self._batches.values())))
        except FeedlineError:
            raise
        except Exception as error:
            raise ConfigError(f"{self.state_key} failed in a trial before training: {error!r}") from error
        if not drawn:
            raise ConfigError(f"{type(pl_module).__name__}.visualize draws nothing for the kind {self.kind!r}.")

    def fire(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        if not trainer.is_global_zero and not (self.kind != "batch" and needs_all_ranks(trainer)):
            return
        batches = self._batches | ({("augmented",): lambda: batch} if self.kind == "batch" else {})
        media = {
            (self.kind, *split, *name): items
            for split, build in batches.items()
            for name, items in self._draw(trainer, build).items()
        }
        if trainer.is_global_zero:
            publish_media(trainer, media, self.step)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._batches = {}

    def _find_batches(self, trainer: Trainer) -> dict[Key, Callable[[], Any]]:
        sets = {"train": named_loaders(trainer, "train", trainer.train_dataloader)}
        data = datamodule_of(trainer)
        overfit = data.overfit if isinstance(data, DataModule) else None
        distinct = len(overfit) if overfit else None
        if not overfit:
            sets["val"] = named_loaders(trainer, "val", trainer.val_dataloaders)
            sets["test"] = load_test_sets(trainer, "VisualizeEvery(test=True)") if self.test else {}
        return {
            (role,) if name == role else (role, name): _fixed_batch(loader, self.samples, distinct)
            for role, loaders in sets.items()
            for name, loader in loaders.items()
        }

    def _draw(self, trainer: Trainer, build: Callable[[], Any]) -> dict[Key, list[Media]]:
        data, model = datamodule_of(trainer), trainer.lightning_module
        with interlude(trainer, RunningStage.VALIDATING):
            batch = build()
            as_tuple = data.as_tuple if isinstance(data, DataModule) else None
            if self.kind == "batch":
                if as_tuple and isinstance(batch, list | tuple):  # the step's own batch, as the model got it
                    batch = dict(zip(as_tuple, batch, strict=False))
                return _by_name(getattr(data, "preview", preview_anything)(batch))
            batch = to_model(trainer, data.deliver(batch) if isinstance(data, DataModule) else batch)
            with trainer.precision_plugin.val_step_context():
                return _by_name(model.visualize(self.kind, batch))  # type: ignore[operator]


def _fixed_batch(loader: Any, count: int, distinct: int | None) -> Callable[[], Any]:
    """Builds anew each time, as a model may change its batch in place."""
    if isinstance(loader, Loader):
        return partial(_engine_batch, loader, count, distinct)
    if isinstance(loader, DataLoader) and loader.batch_sampler and not isinstance(loader.dataset, IterableDataset):
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        subset = sampler if isinstance(sampler, Sequence) else getattr(sampler, "indices", None)
        members = range(len(loader.dataset)) if subset is None else sorted(map(int, subset))  # type: ignore[arg-type]
        indices = [members[place] for place in evenly_spaced(len(members), count)]
        return lambda: loader.collate_fn([loader.dataset[index] for index in indices])
    raise ConfigError(
        f"VisualizeEvery picks samples by index, which a {type(loader).__name__} over streamed or ready-made "
        "batches does not allow. Use a Feedline DataModule, or DataLoaders that batch map-style datasets."
    )


def _engine_batch(loader: Loader, count: int, distinct: int | None) -> Any:
    return loader.unaugmented(evenly_spaced(distinct or len(loader.dataset), count))


def _by_name(drawn: Any) -> dict[Key, list[Media]]:
    named = {(str(name),): items for name, items in drawn.items()} if isinstance(drawn, Mapping) else {(): drawn}
    media: dict[Key, list[Media]] = {}
    for name, value in named.items():
        if isinstance(value, list | tuple):
            items = list(value)
        else:
            items = [] if value is None else [value]
        types = {type(item) for item in items}
        if len(types) > 1 or not all(issubclass(kind, Media) for kind in types) or (len(items) > 1 and Table in types):
            raise ConfigError(
                "A visualisation must be a feedline.media Image, Video, Audio, PointCloud or Table, a list of one "
                f"type other than Table, or a dict of those, but holds {sorted(kind.__name__ for kind in types)}."
            )
        if items:
            media[name] = items
    return media
