"""The DataModule for robot demonstrations."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.trajectories.checks import refuse_damaged_episodes, refuse_unfit_keys
from feedline.datamodules.trajectories.choice import (
    Episodes,
    choose_episodes,
    episodes_by_split,
    remaining_episodes,
)
from feedline.datamodules.trajectories.clamping import refuse_clamping
from feedline.datamodules.trajectories.dataset import TrajectoryDataset
from feedline.datamodules.trajectories.depth import checked_depth_maps
from feedline.datamodules.trajectories.formats.finding import FoundSets
from feedline.datamodules.trajectories.frames import Frames, ReadOptions
from feedline.datamodules.trajectories.joints import Arrangement
from feedline.datamodules.trajectories.keys import (
    KeyChoice,
    ServedKey,
    check_columns,
    checked_rename,
    choose_keys,
    stored_layouts,
    warn_of_other_meanings,
)
from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.likeness import meaning_of, shared_meaning
from feedline.datamodules.trajectories.missing_chunks import refuse_missing_chunks
from feedline.datamodules.trajectories.normalization import Normalization
from feedline.datamodules.trajectories.preview import preview_windows
from feedline.datamodules.trajectories.processor import RobotProcessor
from feedline.datamodules.trajectories.recipe import BatchOptions, pictures_of
from feedline.datamodules.trajectories.scaling import Statistics
from feedline.datamodules.trajectories.statistics import compute_statistics
from feedline.datamodules.trajectories.units import to_batch_units, to_stored_units
from feedline.datamodules.trajectories.windows import EDGES, Rates, checked_window
from feedline.datasets.sources import ROLES, PathListSource, PathListSources, for_split
from feedline.datasets.transforms import Transforms
from feedline.errors import ConfigError, listed
from feedline.media import Media
from feedline.samples.stage import checked_transforms
from feedline.util.arguments import distinct_names, one_of, positive_number

Numbers = list[int] | range

_ARRANGING = ("joints", "relative", "absolute", "pad_to")


class TrajectoryDataModule(DataModule):
    """Windows over LeRobot, GR00T, RLDS, robomimic, ALOHA, Diffusion Policy and UMI demonstrations, read in place.

    Every frame is a sample. A batch holds `index`, each key under its stored name, `<key>_mask` for each key of
    `window` (True on real steps), `episode`, `frame`, and `task`, which is a list of instructions. Numbers are float32,
    int64 or bool, and pictures are upright RGB [..., 3, H, W]. Holding out is by episode. `pack`, which is "auto"
    by default, keeps decoded pictures.

    Args:
        train: A set's folder or file, a folder of sets, a pattern, a URL, or a list of these.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        keys: What to read, beside the keys that other arguments name. By default all numbers, pictures and texts.
        rename: {stored name: name in a batch}. All other arguments take the new name.
        window: {key: steps from the sample's frame}, such as {"action": range(16)}. These keys gain a time axis.
        fps: The steps a second that `window` counts in, in place of each set's own frames. A step takes the nearest
            frame, and every frame is still a sample.
        stored_fps: The frame rate of the sets, where they store none or a wrong one.
        edges: Past the ends of an episode, "repeat" its edge, give "zero", or "drop" the sample.
        episodes: Episode numbers or the name of a robomimic mask, or {split: either}. It wins over a set's own splits.
        joints: {key: names or places}: which of its numbers to serve, in this order. For a set that stores no names, a
            list of as many names gives it them.
        relative: {key: another}, such as {"action": "observation.state"}. The other's value at the sample's frame is
            subtracted from every step before statistics are taken, and served as `<key>_origin`, float32 [B, D].
        absolute: {key: names, patterns or places} of the numbers that `relative` leaves alone, such as a gripper's.
            Places count among the numbers that `joints` chooses.
        normalize: {key or pattern: "mean_std", "min_max" or "quantiles"}, by statistics of the training episodes. A
            value may also be "imagenet", statistics such as {"mean": [...], "std": [...]}, or None for no scaling.
        pad_to: {key: size}. Zeros follow the normalised numbers, and `<key>_dims`, bool [B, size], marks the real ones.
        resize: Resize every picture to this: the side of a square, or (height, width).
        keep_aspect: Scale pictures to just cover `resize` instead, and crop the rest.
        crop: Drawn once for all frames of a window in training, and centred otherwise.
        depth_maps: The keys or patterns of [H, W] numbers that follow `resize`, `crop` and their camera's `augment`, by
            nearest values. By default those with "depth" in their names, or that LeRobot marks as depth.
        augment: For each camera of a training sample, after cropping and before normalising, with one draw for its
            whole window: a function of a Pillow image, a torchvision or albumentations transform, a `WholeSample`, or a
            list of these.
        eval_augment: The same as `augment`, outside training.
        dtype: The type of pictures: "float32" on 0 to 1, or "uint8".
        mix_unlike: Serve sets as they are stored, although they order the same joints differently, or a window
            spans their different frame rates.
        missing_chunks: "fill" says that a Zarr set leaves out the chunks that hold only its fill value. Otherwise a
            missing chunk is an "error", but in a reward or a flag, where it is usual.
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
        "rename",
        "fps",
        "stored_fps",
        *_ARRANGING,
    )
    fixed_settings = ("normalize", *_ARRANGING)
    adjustable_settings = ("window", "edges", "resize", "keep_aspect", "crop", "dtype", "rename", "fps", "stored_fps")
    earlier_defaults = MappingProxyType({"depth_maps": [], "serves_texts": False, "scales_next": False})
    processor_class = RobotProcessor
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
        rename: dict[str, str] | None = None,
        window: dict[str, Numbers] | None = None,
        fps: float | None = None,
        stored_fps: float | None = None,
        edges: Literal["repeat", "zero", "drop"] = "repeat",
        episodes: dict[str, Numbers | str] | Numbers | str | None = None,
        joints: dict[str, list[int | str]] | None = None,
        relative: dict[str, str] | None = None,
        absolute: dict[str, list[int | str]] | None = None,
        normalize: dict[str, dict[str, Any] | str | None] | Literal["imagenet"] | None = None,
        pad_to: dict[str, int] | None = None,
        resize: int | tuple[int, int] | None = None,
        keep_aspect: bool = False,
        crop: int | tuple[int, int] | None = None,
        depth_maps: list[str] | None = None,
        augment: Transforms = None,
        eval_augment: Transforms = None,
        dtype: Literal["float32", "uint8"] = "float32",
        mix_unlike: bool = False,
        missing_chunks: Literal["error", "fill"] = "error",
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self._keys = distinct_names("keys", keys)
        self._episodes = episodes_by_split(episodes, self.sources, self.selection.held_out)
        check_columns(self.columns)
        self._rename = checked_rename(rename, self.columns)
        self._arrangement = Arrangement(joints=joints, relative=relative, absolute=absolute, pad_to=pad_to)
        self._normalization = Normalization(normalize)
        if isinstance(normalize, Mapping) and "normalize" not in self.hparams:  # statistics of several axes
            self.hparams["normalize"] = self._normalization.asked
        self._options = BatchOptions(
            window=checked_window(window),
            edges=one_of("edges", edges, EDGES),
            pictures=pictures_of(resize, keep_aspect, crop, dtype),
            normalization=self._normalization,
            augment=checked_transforms("augment", augment),
            eval_augment=checked_transforms("eval_augment", eval_augment),
            evaluation_seed=self.split_seed,
            rates=Rates(
                served=None if fps is None else positive_number("fps", fps),
                stored=None if stored_fps is None else positive_number("stored_fps", stored_fps),
            ),
            columns=[name for name, stored_name in self.columns.items() if stored_name is not None],
            mix_unlike=bool(mix_unlike),
        )
        self._fills_chunks = one_of("missing_chunks", missing_chunks, ("error", "fill")) == "fill"
        self._newer_settings: dict[str, Any] = {
            "depth_maps": checked_depth_maps(depth_maps),
            "serves_texts": True,
            "scales_next": True,
        }
        """The settings that `earlier_defaults` names."""

    def statistics(self, keys: Sequence[str] | None = None) -> dict[str, Statistics]:
        """{key: {"mean", "std", "min", "max", "q01", "q99"}} of the training episodes, or those of a loaded checkpoint.

        They are of the numbers that `joints` chooses, after `relative`, unless `normalize` was given them.

        Args:
            keys: By default those of `normalize`, or without it, every low-dimensional key.
        """
        self._layouts()  # which tell what patterns match
        names = distinct_names("keys", keys) or list(self._normalization.modes)
        if not names or not self._normalization.statistics.keys() >= set(names):
            train = self.whole_training_split()
            dataset: Any = train.dataset
            names = names or [name for name, key in dataset.frames.keys.items() if key.is_indexed]
            unknown = [name for name in names if name not in dataset.frames.keys]
            if unknown:
                raise ConfigError(
                    f"The key {unknown[0]!r} is not read from train, so it has no statistics. Leave it out. These are "
                    f"read: {listed(dataset.frames.keys)}."
                )
            missing = [name for name in names if name not in self._normalization.statistics]
            if missing:
                episodes = np.unique(dataset.groups()[train.all_stored_positions()])
                self._normalization.update(compute_statistics(dataset, episodes, missing))
        return {name: dict(self._normalization.statistics[name]) for name in names}

    def normalize(self, key: str, values: Any, batch: Any = None) -> Any:
        """A tensor or an array of stored values as a batch would hold them: chosen, relative, scaled and padded.

        Args:
            batch: For a relative key, the one whose current state the values are to count from.
        """
        layout = self._layouts().get(key)
        self._complete_statistics()
        return to_batch_units(key, values, layout, self._normalization, batch)

    def denormalize(self, key: str, values: Any, batch: Any = None) -> Any:
        """Bring a batch's or a policy's values, on any device, back to the stored units and order, without padding.

        Where `joints` gives several sets one order, the stored order is that of the first training set.

        Args:
            batch: For a relative key, the one that the values belong to.
        """
        layout = self._layouts().get(key)
        self._complete_statistics()
        return to_stored_units(key, values, layout, self._normalization, batch)

    def find_samples(self, split: str) -> Episodes:
        choice = self.split_choice(split)
        sharing = self._sharing_the_training_source()
        numbered = [each for each in sharing if for_split(each, self._episodes) is not None]
        if split == "train":  # masks apply only if evaluation takes one of them
            choice = choice._replace(alone=set(sharing) <= {"train", *numbered})
        found = FoundSets(self.sources[split], choice, fills_chunks=self._fills_chunks)
        is_unchosen = split not in numbered and choice.name is None and not choice.whole
        if split in sharing and is_unchosen and "train" in numbered:
            return remaining_episodes(found, map(self.found, numbered))
        return choose_episodes(found, for_split(split, self._episodes), is_trained_on=split in sharing)

    def open_split(self, split: str) -> TrajectoryDataset:
        episodes: Episodes = self.found(split)
        serves_texts = self._newer_settings["serves_texts"]
        choice = KeyChoice(self._keys, self._needed_keys(), self.columns, self._rename, serves_texts)
        keys = choose_keys(episodes, choice, self._options.pictures)
        of_sets = self._layouts_of_sets(episodes, keys)
        options = ReadOptions(self.packing, self.on_error == "skip", self.workers)
        frames = Frames(episodes, keys, options)
        if not self._fills_chunks:
            refuse_missing_chunks(frames)
        refuse_damaged_episodes(frames.damaged, episodes, split, skip=self.on_error == "skip")
        return TrajectoryDataset(frames, of_sets, self._options)

    def finish_dataset(self, dataset: TrajectoryDataset, role: str) -> None:
        self._complete_statistics()
        self._refuse_other_meanings()
        if role == "train":
            self._try_out(dataset, training=True)
        if role != "train" or self.selection.held_out or self.overfit:
            self._try_out(dataset, training=False)

    def _try_out(self, dataset: TrajectoryDataset, *, training: bool) -> None:
        dataset.try_out(training=training)
        seeded = self.training_transform if training else self.evaluation_transform
        if seeded is not None:
            refuse_clamping(seeded.transform, dataset)

    def describe_processing(self, dataset: TrajectoryDataset | None) -> dict[str, Any]:
        options, normalization = self._options, self._normalization
        layouts = self._known_layouts()
        for name in normalization.modes:
            normalization.scaling(name)  # which refuses to go without statistics
        saved = self.saved_processing
        if dataset is not None and ("train" in self.open_splits.opened or not saved):
            fps = options.rates.of(dataset.episodes[0][0])
            task = dataset.frames.only_task
        else:
            fps = options.rates.served or saved.get("fps")
            task = saved.get("task")
        resizing, cropping = options.pictures.resizing, options.pictures.cropping
        return {
            "fps": fps,
            "task": task,
            "keys": {name: asdict(layout) for name, layout in layouts.items()},
            "named": self._named_keys(),
            "reads_all": self._keys is None,
            "columns": {name: stored_name for name, stored_name in self.columns.items() if stored_name is not None},
            "window": {name: list(steps) for name, steps in options.window.items()},
            "edges": options.edges,
            "resize": resizing.resize and list(resizing.resize),
            "keep_aspect": resizing.keep_aspect,
            "crop": cropping.crop and list(cropping.crop),
            "dtype": options.pictures.dtype,
            "normalize": dict(normalization.modes),
            "statistics": normalization.state_dict()["keys"],
        }

    def processing_arguments(self) -> dict[str, Any]:
        return super().processing_arguments() | {"eval_augment": self._options.eval_augment or None}

    def take_meaning(self, state: State) -> bool:
        """A checkpoint that lacks these settings was trained without them, so its statistics do not fit them."""
        if state.get("settings"):
            state = {**state, "settings": dict.fromkeys(_ARRANGING) | state["settings"]}
        has_closed_splits = super().take_meaning(state)
        self._refuse_other_meanings()
        return has_closed_splits

    def learned(self) -> dict[str, Any]:
        return {"normalization": self._normalization.state_dict()}

    def take_learned(self, state: State) -> bool:
        self._assign_modes(self._saved_layouts())
        if "normalization" in state:
            self._normalization.load_state_dict(state["normalization"])  # which the open splits share
        elif self._normalization.computed():
            self.split_for_statistics("normalize")
        return False

    def _agrees(self, name: str, saved: State, now: State) -> bool:
        if name == "normalize":  # a deployed policy may read fewer keys than it was trained with
            return self._normalization.agrees_with(saved[name], None if self._keys is None else self._named_keys())
        if name == "joints":
            return self._arrangement.agrees_with(saved[name], self._saved_layouts())
        return saved[name] == now[name]

    def _refuse_other_meanings(self) -> None:
        """The open splits must fit each other, and what a loaded checkpoint was trained on."""
        datasets: list[Any] = [split.dataset for split in self.open_splits.opened.values()]
        rate = self._options.rates.served or self.saved_processing.get("fps")
        trained = ("the checkpoint's training data", meaning_of(rate, self._saved_layouts(), self._options))
        opened = [(each.episodes.origin, each.meaning) for each in datasets]
        shared_meaning([trained, *opened])
        for each in datasets:
            indexed = {name: each.layouts[name] for name, key in each.frames.keys.items() if key.is_indexed}
            self._normalization.refuse_other_shapes(indexed, each.episodes.origin)

    def _changed_defaults(self) -> dict[str, Any]:
        return self._newer_settings

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_windows(batch, self.opened_datasets()[0])

    def _needed_keys(self) -> list[str]:
        """The keys that arguments other than `keys` and `columns` name."""
        return [*self._options.window, *self._normalization.named, *self._arrangement.keys()]

    def _named_keys(self) -> list[str]:
        return list(dict.fromkeys([*(self._keys or ()), *self._needed_keys(), *self._options.columns]))

    def _layouts_of_sets(self, episodes: Episodes, keys: Mapping[str, ServedKey]) -> list[dict[str, Layout]]:
        sets, pictures = episodes.chosen_sets(), self._options.pictures
        of_sets = []
        for each in sets:
            stored = stored_layouts(each, keys, self._newer_settings["depth_maps"], pictures)
            refuse_unfit_keys(stored, self._options, self._arrangement)
            of_sets.append(self._arrangement.arranged(stored, each.origin))
        warn_of_other_meanings(sets, of_sets, self._options.rates)
        if self._checkpoint is None:  # a deployed policy may read fewer keys
            self._normalization.refuse_idle_patterns(of_sets[0], pictures.dtype)
            self._normalization.refuse_patterns_of_stored_names(of_sets[0], pictures.dtype)
        self._assign_modes(of_sets[0])
        return of_sets

    def _assign_modes(self, layouts: Mapping[str, Layout]) -> None:
        scales_next = self._newer_settings["scales_next"]
        self._normalization.assign(layouts, self._options.pictures.dtype, scales_next=scales_next)

    def _layouts(self) -> dict[str, Layout]:
        """The keys' layouts, for which it opens a split unless a checkpoint stands in for the data."""
        splits = [split for role in ROLES for split in self.sources.splits(role)]
        if splits and self._checkpoint is None and not self.open_splits.opened:
            self.dataset(splits[0])
        return self._known_layouts()

    def _known_layouts(self) -> dict[str, Layout]:
        """Training's, from its data or a checkpoint, or else another open split's."""
        opened: dict[str, Any] = self.open_splits.opened
        if "train" in opened:
            return opened["train"].dataset.layouts
        return self._saved_layouts() or next((split.dataset.layouts for split in opened.values()), {})

    def _saved_layouts(self) -> dict[str, Layout]:
        saved = self.saved_processing.get("keys", {})
        read = saved if self._keys is None else self._named_keys()
        return {name: Layout(**layout) for name, layout in saved.items() if name in read}

    def _complete_statistics(self) -> None:
        """Computes the missing statistics.

        Without training data they must come from a checkpoint, which may be loaded after `setup`.
        """
        if self._normalization.missing() and self.sources.splits("train"):
            self.split_for_statistics("normalize")
            self.statistics()

    def _sharing_the_training_source(self) -> list[str]:
        """The training split, if there is one, and the validation and test sets that are given its source."""
        if not self.sources.splits("train"):
            return []
        return ["train", *filter(self.sources.is_training_source, self.sources.evaluated())]
