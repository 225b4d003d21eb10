"""The order of `mode="merge"`."""

from dataclasses import dataclass

import numpy as np

from feedline.draws import Draws, seed_for_rank
from feedline.sampling.order import Step, TrainingOrder
from feedline.util.indices import as_array


@dataclass(frozen=True, kw_only=True)
class MergedOrder(TrainingOrder):
    """Counts in the smallest corpus. The others run on through their own passes, so all their samples come up."""

    sizes: tuple[int, ...]

    def samples(self, step: Step) -> tuple[np.ndarray, Draws]:
        slots = as_array(step.slots)
        indices, start = [], 0
        for number, size in enumerate(self.sizes):
            passes, places = np.divmod(step.pass_number * self.size + slots, size)
            for pass_number in np.unique(passes).tolist():
                draws = Draws(seed_for_rank(self.seed, number), pass_number, places[passes == pass_number])
                indices.append(start + self.pick(draws, size))
            start += size
        all_slots = np.concatenate([slots + number * self.size for number in range(len(self.sizes))])
        return np.concatenate(indices), Draws(self.seed, step.pass_number, all_slots)
