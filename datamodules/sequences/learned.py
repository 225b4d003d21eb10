"""What training's data has decided, and a checkpoint keeps: statistics and the sample rate."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.datamodule.states import State
from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.recipe import SpeechRecipe
from feedline.datamodules.sequences.statistics import Statistics, feature_statistics, frontend_statistics
from feedline.datasets.split import Split
from feedline.errors import ConfigError


@dataclass
class Learned:
    """The statistics and the sample rate of training."""

    statistics: dict[int, Statistics] = field(default_factory=dict)
    """The statistics, by feature number. With a front end, 0 has those of its features."""
    trained_rate: int | None = None
    resampled_to: int | None = None
    """The `sample_rate` that the checkpoint was trained with."""

    def measure(self, feature: int, train: Split, workers: int) -> None:
        dataset: Any = train.dataset
        utterances = np.unique(dataset.segments[train.all_stored_positions(), 0])
        frontend = dataset.recipe.frontend
        if frontend and feature == 0:
            self.statistics[feature] = frontend_statistics(dataset.corpus, frontend, utterances, workers)
        else:
            self.statistics[feature] = feature_statistics(dataset.corpus, feature, utterances)

    def state(self, opened: Corpus | None) -> dict[str, Any]:
        statistics = {number: [part.tolist() for part in each] for number, each in self.statistics.items()}
        return {"statistics": statistics, "sample_rate": opened.audio_rate() if opened else self.trained_rate}

    def take(self, state: State, recipe: SpeechRecipe) -> bool:
        """True if statistics are in use that the checkpoint lacks."""
        self.resampled_to = state.get("settings", {}).get("sample_rate")
        self.trained_rate = state.get("sample_rate") or self.resampled_to
        if recipe.sample_rate and self.trained_rate not in (None, recipe.sample_rate):
            raise ConfigError(
                f"The checkpoint was trained on sound at {self.trained_rate} Hz. Leave sample_rate out to get that."
            )
        saved = {number: Statistics(*map(np.array, each)) for number, each in state.get("statistics", {}).items()}
        normalizes = recipe.normalizes_globally or any(each.normalize for each in recipe.features)
        are_lacking = normalizes and bool(self.statistics.keys() - saved.keys())
        self.statistics |= saved
        return are_lacking


def agrees(name: str, saved: State, now: State) -> bool:
    """Whether the weights suit a setting.

    Of features, only which are normalised matters, and predicting needs no outputs.
    """
    if name == "sample_rate":  # which `Learned.take` settles
        return True
    if name == "mono":
        return bool(saved[name]) == bool(now[name])
    if name == "frontend":
        return saved[name] == now[name]
    if name == "outputs" and not now[name]:
        return True
    return _normalized(saved[name]) == _normalized(now[name])


def _normalized(features: list[dict[str, Any]]) -> list[int]:
    return [number for number, feature in enumerate(features) if feature["normalize"]]
