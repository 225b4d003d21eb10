"""The DataModule for robot demonstrations."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.trajectories.choice import (
    EpisodeChoice,
    Episodes,
    checked_episodes,
    choose_episodes,
    remaining_episodes,
)
from feedline.datamodules.trajectories.dataset import BatchOptions, TrajectoryDataset
from feedline.datamodules.trajectories.formats.finding import FoundSets
from feedline.datamodules.trajectories.frames import Frames, ReadOptions
from feedline.datamodules.trajectories.keys import ServedKey, check_columns, choose_keys
from feedline.datamodules.trajectories.likeness import shared_meaning
from feedline.datamodules.trajectories.normalization import Normalization, Statistics, compute_statistics
from feedline.datamodules.trajectories.pictures import Pictures
from feedline.datamodules.trajectories.preview import preview_windows
from feedline.datamodules.trajectories.windows import EDGES, checked_window
from feedline.datasets.sources import PathListSource, PathListSources, for_split
from feedline.errors import ConfigError, DataError, listed
from feedline.geometry import Geometry
from feedline.media import Media
from feedline.util.arguments import as_size, distinct_names, one_of

Numbers = list[int] | range


class TrajectoryDataModule(DataModule):
    """Windows over LeRobot, robomimic, LIBERO, ALOHA, Diffusion Policy and UMI demonstrations, read in place.

    Every frame is a sample. A batch holds `index`, each key under its stored name, `<key>_mask` for each key of
    `window` (True on real steps), `episode`, `frame`, and `task`, which is a list of instructions. Numbers are float32,
    int64 or bool, and pictures are upright RGB [..., 3, H, W]. Holding out is by episode. `pack`, which is "auto"
    by default, keeps decoded pictures.

    Args:
        train: A set's folder or file, a folder of sets, a pattern, a URL, or a list of these.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        keys: What to read, beside the keys that `window`, `normalize` and `columns` name. By default all numbers
            and pictures.
        window: {key: steps from the sample's frame}, such as {"action": range(16)}. These keys gain a time axis.
        edges: Past the ends of an episode, "repeat" its edge, give "zero", or "drop" the sample.
        episodes: Episode numbers or the name of a robomimic mask, or {split: either}. It wins over a set's own splits.
        normalize: {key: "mean_std", "min_max" or "quantiles"}, by statistics of the training episodes.
        resize: Resize every picture to this: the side of a square, or (height, width).
        keep_aspect: Scale pictures to just cover `resize` instead, and crop the rest.
        crop: Drawn once for all frames of a window in training, and centred otherwise.
        dtype: Of pictures: "float32" on 0 to 1, or "uint8".
        mix_unlike: Serve sets as they are stored, although they order the same joints differently, or a window
            spans their different frame rates.
        missing_chunks: "fill" says that a Zarr set leaves out the chunks that hold only its fill value. Otherwise a
            missing chunk of actions is an "error", and one of other numbers a warning.
    """

    batch_settings = (
        *DataModule.batch_settings,
        "keys",
        "window",
        "edges",
        "normalize",
        "resize",
        "keep_aspect",
        "crop",
        "dtype",
        "columns",
    )
    fixed_settings = ("normalize",)
    adjustable_settings = ("window", "edges", "resize", "keep_aspect", "crop", "dtype")
    reading_arguments = ("splits", "columns", "pack")
    default_pack = "auto"

    def __init__(
        self,
        *,
        train: PathListSource = None,
        val: PathListSources = None,
        test: PathListSources = None,
        predict: PathListSources = None,
        keys: Sequence[str] | None = None,
        window: dict[str, Numbers] | None = None,
        edges: Literal["repeat", "zero", "drop"] = "repeat",
        episodes: dict[str, Numbers | str] | Numbers | str | None = None,
        normalize: dict[str, Literal["mean_std", "min_max", "quantiles"]] | None = None,
        resize: int | tuple[int, int] | None = None,
        keep_aspect: bool = False,
        crop: int | tuple[int, int] | None = None,
        dtype: Literal["float32", "uint8"] = "float32",
        mix_unlike: bool = False,
        missing_chunks: Literal["error", "fill"] = "error",
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self._keys, self._episodes = distinct_names("keys", keys), self._episodes_by_split(episodes)
        check_columns(self.columns)
        resizing = Geometry(resize=as_size("resize", resize), keep_aspect=keep_aspect)
        if crop is None and keep_aspect:
            crop = resize
        pictures = Pictures(
            resizing=resizing,
            cropping=Geometry(crop=as_size("crop", crop)),
            dtype=one_of("dtype", dtype, ("float32", "uint8")),
        )
        self._normalization = Normalization(normalize)
        self._options = BatchOptions(
            window=checked_window(window),
            edges=one_of("edges", edges, EDGES),
            pictures=pictures,
            normalization=self._normalization,
            columns=[name for name, stored_name in self.columns.items() if stored_name is not None],
            mix_unlike=bool(mix_unlike),
        )
        self._fills_chunks = one_of("missing_chunks", missing_chunks, ("error", "fill")) == "fill"

    def statistics(self, keys: Sequence[str] | None = None) -> dict[str, Statistics]:
        """{key: {"mean", "std", "min", "max", "q01", "q99"}} of the training episodes, or those of a loaded checkpoint.

        Args:
            keys: By default those of `normalize`, or without it, every low-dimensional key.
        """
        names = distinct_names("keys", keys) or list(self._normalization.modes)
        if not names or not self._normalization.statistics.keys() >= set(names):
            train = self.whole_training_split()
            dataset: Any = train.dataset
            names = names or [name for name, key in dataset.frames.keys.items() if key.is_indexed]
            if unknown := [name for name in names if name not in dataset.frames.keys]:
                raise ConfigError(f"The key {unknown[0]!r} is not read. These are: {listed(dataset.frames.keys)}.")
            if missing := [name for name in names if name not in self._normalization.statistics]:
                episodes = np.unique(dataset.groups()[train.all_stored_positions()])
                self._normalization.update(compute_statistics(dataset.frames, episodes, missing))
        return {name: dict(self._normalization.statistics[name]) for name in names}

    def normalize(self, key: str, values: Any) -> Any:
        """Scale a tensor or an array as batches are scaled, as a deployed policy must its observations."""
        shift, scale = self._scaling(key, values)
        if shift.shape == (3, 1, 1) and values.dtype in (np.uint8, torch.uint8):  # a picture's statistics are on 0 to 1
            values = values / np.float32(255)
        return (values - shift) / scale

    def denormalize(self, key: str, values: Any) -> Any:
        """Bring a batch's or a policy's values, on any device, back to the stored units."""
        shift, scale = self._scaling(key, values)
        return values * scale + shift

    def find_samples(self, split: str) -> Episodes:
        choice = self.split_choice(split)
        sharing = self._sharing_the_training_source()
        numbered = [each for each in sharing if for_split(each, self._episodes) is not None]
        if split == "train":  # masks apply only if evaluation takes one of them
            choice = choice._replace(alone=set(sharing) <= {"train", *numbered})
        found = FoundSets(self.sources[split], choice)
        is_unchosen = split not in numbered and choice.name is None and not choice.whole
        if split in sharing and is_unchosen and "train" in numbered:
            return remaining_episodes(found, map(self.found, numbered))
        return choose_episodes(found, for_split(split, self._episodes), is_trained_on=split in sharing)

    def open_split(self, split: str) -> TrajectoryDataset:
        episodes: Episodes = self.found(split)
        named = [*self._options.window, *self._normalization.modes]
        keys = choose_keys(episodes, self._keys, named, self.columns, self._options.pictures)
        self._check_keys(keys, named)
        options = ReadOptions(self.packing, self.on_error == "skip", self.workers, self._fills_chunks)
        frames = Frames(episodes, keys, options)
        if len(frames.damaged) == len(episodes):
            others = f" None of the {len(episodes):,} episodes is sound." if len(episodes) > 1 else ""
            raise DataError(frames.damaged[0] + others)
        if frames.damaged and self.on_error == "raise":
            raise DataError(
                f"{frames.damaged[min(frames.damaged)]} Set on_error='skip' to leave out the {len(frames.damaged):,} "
                f"damaged episode(s) of the {len(episodes):,} in '{split}'."
            )
        return TrajectoryDataset(frames, self._options)

    def finish_dataset(self, dataset: TrajectoryDataset, role: str) -> None:
        shared_meaning([(each.episodes.origin, each.meaning) for each in self.opened_datasets()])
        self._complete_statistics()

    def learned(self) -> dict[str, Any]:
        return {"normalization": self._normalization.state_dict()}

    def take_learned(self, state: State) -> bool:
        if "normalization" in state:
            self._normalization.load_state_dict(state["normalization"])  # which the open splits share
        elif self._normalization.modes.keys() & self._normalization.statistics.keys():
            self.split_for_statistics("normalize")
        return False

    def _agrees(self, name: str, saved: State, now: State) -> bool:
        """A deployed policy may read fewer keys than it was trained with."""
        if name != "normalize":
            return saved[name] == now[name]
        modes, trained = self._normalization.modes, saved[name] or {}
        read = trained if self._keys is None else [*self._keys, *self._options.window]
        return all(modes.get(key) == trained.get(key) for key in (*modes, *read))

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        dataset = self.opened_datasets()[0]
        return preview_windows(batch, dataset.frames.keys, self._options, dataset.episodes.sets[0].fps)

    def _scaling(self, key: str, values: Any) -> tuple[Any, Any]:
        self._complete_statistics()
        return self._normalization.scaling_for(key, values)

    def _complete_statistics(self) -> None:
        """Without training data they must come from a checkpoint, which may be loaded after `setup`."""
        if self._normalization.missing() and self.sources.splits("train"):
            self.split_for_statistics("normalize")
            self.statistics()

    def _sharing_the_training_source(self) -> list[str]:
        """The training split, if there is one, and the validation and test sets that are given its source."""
        if not self.sources.splits("train"):
            return []
        return ["train", *filter(self.sources.is_training_source, self.sources.evaluated())]

    def _check_keys(self, keys: Mapping[str, ServedKey], numeric: list[str]) -> None:
        pictures = self._options.pictures
        for name, (_, key) in keys.items():
            if key.is_text and name in numeric:
                raise ConfigError(f"{name!r} holds text, so window and normalize cannot name it.")
            if name.endswith("_mask") and name.removesuffix("_mask") in self._options.window:
                raise ConfigError(f"The stored key {name!r} has the name of a window's mask. Leave it out of keys.")
            if key.is_picture:
                pictures.check_crop(name, key)
            if key.is_picture and name in self._normalization.modes and pictures.dtype == "uint8":
                raise ConfigError(f"normalize names the pictures {name!r}, which dtype='uint8' cannot hold then.")

    def _episodes_by_split(self, given: Any) -> dict[str, EpisodeChoice]:
        if not isinstance(given, Mapping):
            return dict.fromkeys(("train", "val", "test", "predict"), checked_episodes(given))
        for split in self.sources.checked_by_split("episodes", given):
            if split in self.selection.held_out or not ("/" in split or self.sources.splits(split)):
                raise ConfigError(
                    f"episodes names {split!r}, which has no source of its own. Give {split}=... too, which may be "
                    "the same path as train, and hold out no share for it."
                )
        return {split: checked_episodes(wanted) for split, wanted in given.items()}
