"""Same/different pairs of scenes, computed from their number and never listed."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from feedline.datamodules.scenes.objects import COLOUR, Configurations
from feedline.datamodules.scenes.rendering import Renderer
from feedline.dataset import Batch, BatchDataset, Field, Partition, fingerprint_of
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.storage.columns import Column

# Training passes count from 0, and -1 belongs to evaluation draws.
_MIXING_PASS, _SELECTION_PASS = -2, -3


class Pairs:
    """All ordered pairs of equal ids, and a seeded choice of the others, in a seeded order.

    The order is mixed so that any stretch of it, such as `limit_val_batches` takes, holds both classes.

    Args:
        rate: The share of different-id pairs to keep. None keeps as many as there are of the others.
    """

    def __init__(self, ids: np.ndarray, rate: float | None, seed: int) -> None:
        self._seed, self._scenes = seed, np.argsort(ids, kind="stable")
        self.ids, self._starts, self._sizes = np.unique(ids[self._scenes], return_index=True, return_counts=True)
        self._same_bounds = np.pad((self._sizes**2).cumsum(), (1, 0))
        self._different_bounds = np.pad((self._sizes * (len(ids) - self._sizes)).cumsum(), (1, 0))
        self.same, self._all_different = int(self._same_bounds[-1]), int(self._different_bounds[-1])
        self.different = min(self.same if rate is None else round(rate * self._all_different), self._all_different)

    def __len__(self) -> int:
        return self.same + self.different

    def look_up(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """int64 [2, B]: the first and second scenes. And bool [B]: whether their ids are equal."""
        numbers = Draws(self._seed, _MIXING_PASS, indices).shuffled(len(self))
        same = numbers < self.same
        places = np.empty((2, len(indices)), np.int64)
        places[:, same] = self._same_pairs(numbers[same])
        chosen = Draws(self._seed, _SELECTION_PASS, numbers[~same] - self.same).shuffled(self._all_different)
        places[:, ~same] = self._different_pairs(chosen)
        return self._scenes[places], same

    def _same_pairs(self, numbers: np.ndarray) -> Any:
        group = self._same_bounds.searchsorted(numbers, "right") - 1
        return self._starts[group] + np.divmod(numbers - self._same_bounds[group], self._sizes[group])

    def _different_pairs(self, numbers: np.ndarray) -> Any:
        group = self._different_bounds.searchsorted(numbers, "right") - 1
        start, size = self._starts[group], self._sizes[group]
        first, other = np.divmod(numbers - self._different_bounds[group], len(self._scenes) - size)
        return start + first, other + size * (other >= start)  # the others lie on both sides of the group


def unit_scenes(configurations: Configurations, origin: str) -> Column:
    """float32, with colours on 0-1."""
    objects, counts = configurations.objects.astype(np.float32), configurations.counts
    if not len(objects):
        raise DataError(f"{origin} holds ids but no objects. Give a configuration list.")
    if not counts.all():
        warnings.warn(f"{origin} has {np.sum(counts == 0):,} scene(s) with no object. Is it cut?", stacklevel=2)
    if 0 < objects[:, COLOUR].max() < 1.5:
        raise DataError(
            f"{origin} has colours on 0-1, but a configuration list stores 0-255, so all its objects would be black. "
            "Multiply the columns 4 to 6 by 255."
        )
    objects[:, COLOUR] /= 255
    return Column.of_counts(objects, counts)


@dataclass(kw_only=True, eq=False)
class PairDataset(BatchDataset):
    """Builds batches of pairs of scenes."""

    scenes: Column
    ids: np.ndarray
    members: np.ndarray
    """The scenes that pairs are made of."""
    origin: str
    rate: float | None
    seed: int
    one_hot: bool
    renderer: Renderer | None

    def __post_init__(self) -> None:
        self.pairs = Pairs(self.ids[self.members], self.rate, self.seed)
        if len(self.pairs.ids) < 2 and self.rate != 0:
            raise (DataError if len(self.members) == len(self.ids) else ConfigError)(
                f"{self.origin} holds one id, so it has no different pairs. Give it more ids, or set epsilon=0."
            )

    def __len__(self) -> int:
        return len(self.pairs)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        places, same = self.pairs.look_up(indices)
        first, second = self.members[places]
        label = np.stack([~same, same], 1).astype(np.float32) if self.one_hot else same.astype(np.int64)
        batch: Batch = {
            "index": torch.from_numpy(first * len(self.ids) + second),
            "targets": self.scenes.take(first),
            "refs": self.scenes.take(second),
            "label": torch.from_numpy(label),
        }
        if self.renderer:
            batch |= {"target_image": self.renderer(batch["targets"]), "ref_image": self.renderer(batch["refs"])}
        return batch

    def is_one_kernel(self, training: bool) -> bool:
        return self.renderer is None or self.renderer.is_one_kernel

    def known_damage(self) -> dict[int, str]:
        return {}

    def conventions(self) -> dict[str, Any]:
        return {"view": self.renderer and self.renderer.view}

    def sample_fields(self) -> dict[str, Field]:
        return {"label": lambda indices: self.pairs.look_up(indices)[1].astype(np.int64)}

    def divided(self, partition: Partition) -> dict[str, BatchDataset]:
        """The dataset of each split. They are divided by id, so that no scene is on both sides."""
        return {
            split: replace(
                self,
                members=np.flatnonzero(np.isin(self.ids, self.pairs.ids[chosen])),
                origin=f"The '{split}' share of the {len(self.pairs.ids):,} ids of {self.origin}",
            )
            for split, chosen in partition(len(self.pairs.ids), "ids").items()
        }

    def fingerprint(self) -> str:
        return f"{fingerprint_of(*self.scenes, self.ids)}, pairs of split_seed {self.seed}"
