"""The DataModule for robot episodes."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from feedline.collates import join_samples
from feedline.datamodule import DataModule
from feedline.datamodules.episodes.containers import MOST_ITEMS
from feedline.datamodules.episodes.dataset import STEP_KEYS, EpisodeDataset, EpisodeOptions
from feedline.datamodules.episodes.instructions import by_taskvar, read_instructions
from feedline.datamodules.episodes.preview import caption_of, preview_episodes
from feedline.datamodules.episodes.processor import EpisodeProcessor
from feedline.datamodules.episodes.selection import FoundEpisodes
from feedline.datamodules.episodes.stores import RowReader, open_store
from feedline.errors import ConfigError, DataError
from feedline.media import Media
from feedline.storage.failures import reading
from feedline.util.arguments import (
    as_path,
    distinct_names,
    one_of,
    optional_whole_number,
    resident_mode,
    scale_range,
    whole_number,
)
from feedline.util.hparams import describe_changes

Root = str | os.PathLike
Roots = list[Root] | Root | None
NamedRoots = dict[str, list[Root] | Root] | Roots

CAMERAS = ("wrist", "left_shoulder", "right_shoulder")
_MOST_SCALE = 16
_LEARNED = ("cameras", "frame_shape", "length", "longest_trajectory", "instruction_shape", "has_instruction_mask")


class EpisodeDataModule(DataModule):
    """RLBench keystep episodes, as Hiveformer and its descendants store them.

    With L steps and N cameras, a batch holds `index`, `rgbs` [B, L, N, 4, H, W] (RGB on -1 to 1, then the gripper
    map), `pcds` [B, L, N, 3, H, W], `action` and `gripper` [B, L, 8], `frame_id` [B, L] (-1 in the padding),
    `padding_mask` [B, L] (True on real steps), `instr` [B, tokens, width], `task` (a list) and `variation` [B].
    `pack` is True by default.

    Args:
        train: A root that holds <task>+<variation> folders, a folder of such roots by split, or a list of these.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        taskvars: Such as ["pick_up_cup+0"] or [("pick_up_cup", 0)]. By default every folder.
        instructions: Embedded phrasings as {task: {variation: [phrasings, tokens, width]}}, or a pickle or an LMDB.
        instruction_texts: Their words for previews, as {task: {variation: [text of each phrasing]}}.
        cameras: The cameras to serve, in order. None gives all, in their stored order.
        max_episode_length: L. By default the longest episode of the source.
        max_episodes_per_taskvar: Keep this many of the lowest numbers, in each root.
        rescale: The least and most zoom of a training episode, or None for no augmentation.
        too_long: Cut an episode of more than L steps into consecutive samples, or refuse it.
        unit_rgb: Colours are on 0 to 1.
        gripper_map: `rgbs` has the fourth channel.
        ragged: Join the steps as `Ragged`, with no padding and no `padding_mask`.
        trajectories: Add `trajectory` [B, L, longest, 8] and `trajectory_length` [B, L].
        cache_bytes: With `pack=False`, how much of the latest episodes a rank keeps. Its workers share them.
        resident: Keep the data in device memory and build batches there. "auto" does so on a GPU where it fits.
    """

    batch_settings = (
        *DataModule.batch_settings,
        *("instructions", "cameras", "max_episode_length", "unit_rgb", "gripper_map", "ragged"),
    )
    fixed_settings = ("cameras", "unit_rgb")
    adjustable_settings = ("max_episode_length", "gripper_map", "ragged")
    processor_class = EpisodeProcessor
    mask_key = "padding_mask"
    reading_arguments = ("splits", "pack")
    default_pack = True

    def __init__(
        self,
        *,
        train: Roots = None,
        val: NamedRoots = None,
        test: NamedRoots = None,
        predict: NamedRoots = None,
        taskvars: Sequence[tuple[str, int] | str] | None = None,
        instructions: dict[str, dict[int, Any]] | str | os.PathLike | None = None,
        instruction_texts: dict[str, dict[int, list[str]]] | None = None,
        cameras: Sequence[str] | None = CAMERAS,
        max_episode_length: int | None = None,
        max_episodes_per_taskvar: int | None = None,
        rescale: tuple[float, float] | None = (0.75, 1.25),
        too_long: Literal["chunk", "error"] = "chunk",
        unit_rgb: bool = False,
        gripper_map: bool = True,
        ragged: bool = False,
        trajectories: bool = False,
        cache_bytes: int = 2**30,
        resident: bool | Literal["auto"] = "auto",
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.taskvars = distinct_names("taskvars", _as_names(taskvars))
        self.instructions = instructions if isinstance(instructions, Mapping | None) else as_path(instructions)
        with reading("instruction_texts"):
            self._instruction_texts = by_taskvar(instruction_texts or {})
        self.max_episodes = optional_whole_number("max_episodes_per_taskvar", max_episodes_per_taskvar, minimum=1)
        if (optional_whole_number("max_episode_length", max_episode_length, minimum=1) or 0) > MOST_ITEMS:
            raise ConfigError(f"max_episode_length={max_episode_length} is above the limit of {MOST_ITEMS:,} steps.")
        self.options = EpisodeOptions(
            max_episode_length=max_episode_length,
            too_long=one_of("too_long", too_long, ("chunk", "error")),
            rescale=scale_range("rescale", rescale, _MOST_SCALE),
            unit_rgb=bool(unit_rgb),
            gripper_map=bool(gripper_map),
            ragged=bool(ragged),
            trajectories=bool(trajectories),
            evaluation_seed=self.split_seed,
        )
        self.resident = resident_mode(resident)
        self.reader = RowReader(distinct_names("cameras", cameras), whole_number("cache_bytes", cache_bytes, minimum=0))

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return partial(join_samples, ragged=STEP_KEYS if self.options.ragged else ())

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        datasets = [split.dataset for split in self.open_splits.opened.values()]
        caption = partial(caption_of, datasets, self._instruction_texts)
        return preview_episodes(batch, caption, unit_rgb=self.options.unit_rgb)

    def find_samples(self, split: str) -> FoundEpisodes:
        return FoundEpisodes(self.sources[split], self.split_choice(split), self.taskvars, self.max_episodes)

    def open_split(self, split: str) -> EpisodeDataset:
        found = self.found(split).episodes
        # Before the episodes, so that a missing instruction does not wait for the packing.
        taskvars = [each.taskvar for each in found]
        instructions = read_instructions(self.instructions, taskvars) if self.instructions is not None else None
        roots = ", ".join(str(root) for root in self.found(split).roots)
        chosen = [roots, sorted(self.taskvars or ()), self.max_episodes, self.reader.cameras]
        store = open_store([each.location for each in found], self.reader, self.packing, self.workers, chosen)
        return EpisodeDataset(found, store, instructions, self.options)

    def describe_processing(self, dataset: EpisodeDataset | None) -> dict[str, Any]:
        options = self.options
        learned = self._learned_without_data() if dataset is None else _learned_of(dataset)
        return learned | {
            "length": options.max_episode_length or learned["length"],
            "has_fixed_length": options.max_episode_length is not None,
            "unit_rgb": options.unit_rgb,
            "gripper_map": options.gripper_map,
            "ragged": options.ragged,
        }

    def _learned_without_data(self) -> dict[str, Any]:
        if self.saved_processing:
            return {name: self.saved_processing[name] for name in _LEARNED}
        unsaved = (self._checkpoint or {}).get("unsaved", ())
        if self.instructions is not None or "instructions" in unsaved:
            raise ConfigError(
                "The checkpoint does not hold the shape of its instructions. Make the DataModule again with its data, "
                "and call its processor()."
            )
        longest = 0 if self.options.trajectories else None
        return dict.fromkeys(_LEARNED) | {"cameras": self.reader.cameras, "length": 1, "longest_trajectory": longest}

    def finish_dataset(self, dataset: EpisodeDataset, role: str) -> None:
        first = self.opened_datasets()[0]
        changes = describe_changes(first.views, dataset.views)
        if changes:
            raise DataError(
                f"{dataset.found[0].location} does not fit {first.found[0].location}: {changes}. Give splits of one "
                "image size, and set cameras."
            )


def _learned_of(dataset: EpisodeDataset) -> dict[str, Any]:
    instructions = dataset.instructions
    return {
        "cameras": dataset.cameras,
        "frame_shape": list(dataset.frame_shape),
        "length": dataset.length,
        "longest_trajectory": dataset.longest_trajectory if dataset.options.trajectories else None,
        "instruction_shape": list(instructions.embeddings.shape[1:]) if instructions else None,
        "has_instruction_mask": instructions is not None and instructions.masks is not None,
    }


def _as_names(taskvars: Any) -> Any:
    if not isinstance(taskvars, list | tuple):
        return taskvars
    return ["{}+{}".format(*each) if isinstance(each, list | tuple) and len(each) == 2 else each for each in taskvars]
