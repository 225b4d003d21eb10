"""One given episode, or a robot's observations so far, through the episodes' own dataset."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from feedline.datamodules.episodes.dataset import EpisodeDataset, EpisodeOptions
from feedline.datamodules.episodes.episode import POSE_WIDTH, Episode, as_bytes_if_lossless
from feedline.datamodules.episodes.instructions import Instructions
from feedline.datamodules.episodes.readers import Location, decode_episode_file, whole_pixels
from feedline.datamodules.episodes.selection import TASKVAR, FoundEpisode
from feedline.datamodules.episodes.stores import rows_of
from feedline.dataset import Batch
from feedline.errors import DataError
from feedline.serving.processor import Processor, Restorer
from feedline.serving.samples import as_array, check_shape, is_path, read_given, require_keys
from feedline.storage.cache.packs import pack_in_memory
from feedline.storage.failures import reading
from feedline.util.arguments import whole_number

_TARGETS = ("action", "trajectory", "trajectory_length")


class EpisodeProcessor(Processor):
    """Takes a dict of T steps: "rgb" and "points" [T, N, 3, H, W], "gripper" [T, 8] and "gripper_pixels" [T, N, 2].

    One step needs no first axis. Cameras are in training's order. An `Episode` or a file's path may stand for those,
    alone or under "episode". "instr" is one embedded phrasing [tokens, width], or a list of which evaluation's is
    drawn. "task" and "variation" are passed on.
    """

    def build(self, sample: Any, index: int) -> Batch:
        settings = self.settings
        parts = dict(sample) if isinstance(sample, Mapping) else {"episode": sample}
        if "episode" in parts:
            episode, origin = self._stored(parts)
        else:
            episode, origin = self._observed(parts), "the given observation"
        rows = rows_of(episode, settings["cameras"] if episode.cameras else None, origin)
        steps = len(episode.gripper)
        check_shape(f"the images of {origin}", rows["points"].shape, ("T", *self._frame_shape))
        if settings["has_fixed_length"] and steps > settings["length"]:
            raise DataError(f"There are {steps} steps in {origin}. Expected at most {settings['length']}.")
        options = EpisodeOptions(
            max_episode_length=max(steps, settings["length"]),
            too_long="error",
            rescale=(1, 1),
            unit_rgb=settings["unit_rgb"],
            gripper_map=settings["gripper_map"],
            ragged=settings["ragged"],
            trajectories=settings["longest_trajectory"] is not None,
            evaluation_seed=settings["split_seed"],
        )
        variation = whole_number("variation", parts.get("variation", 0), minimum=0)
        found = FoundEpisode(str(parts.get("task", "")), variation, cast(Location, origin))
        dataset = EpisodeDataset([found], pack_in_memory([rows]), self._instructions(parts), options)
        dataset.first_position = index
        dataset.longest_trajectory = max(dataset.longest_trajectory, settings["longest_trajectory"] or 0)
        unknown = [key for key in ("task", "variation") if key not in parts]
        if not parts.keys() & {"episode", "action"}:
            unknown += _TARGETS
        return {key: values for key, values in dataset.build(np.array([0]), None).items() if key not in unknown}

    def steps(self) -> list[dict[str, Any]]:
        settings = self.settings
        colours = "(byte / 127.5 - 1) * 0.5 + 0.5" if settings["unit_rgb"] else "byte / 127.5 - 1"
        steps = [
            {"step": "cameras", "order": settings["cameras"], "shape": settings["frame_shape"]},
            {"step": "colours", "formula": colours},
        ]
        if settings["gripper_map"]:
            steps.append({"step": "gripper_map", "rule": "a fourth channel of 0, with 1 at the gripper's pixel"})
        if not settings["ragged"]:
            steps.append({"step": "pad", "steps": settings["length"], "value": 0, "mask": "padding_mask"})
        if settings["instruction_shape"]:
            steps.append({"step": "instruction", "padded_with_zeros_to": settings["instruction_shape"]})
        return steps

    def restorers(self) -> dict[str, Restorer]:
        """Actions are served as they are stored."""
        return {"action": lambda values, _: values}

    @property
    def _frame_shape(self) -> tuple[Any, ...]:
        cameras = self.settings["cameras"]
        return self.settings["frame_shape"] or (len(cameras) if cameras else "N", 3, "H", "W")

    def _stored(self, parts: dict[str, Any]) -> tuple[Episode, str]:
        """Adds to `parts` the task and the variation that a file's folder names."""
        episode = parts["episode"]
        if isinstance(episode, Episode):
            frame_ids = np.arange(len(episode.gripper)) if episode.frame_ids is None else episode.frame_ids
            names = ("points", "gripper", "action")
            arrays: dict[str, Any] = {name: np.asarray(getattr(episode, name), np.float32) for name in names}
            return replace(episode, rgb=_colours(episode.rgb), frame_ids=frame_ids, **arrays), "the given episode"
        if not is_path(episode):
            raise DataError(f"An episode is a dict, an Episode or a file's path, and not a {type(episode).__name__}.")
        given = read_given(episode, "")
        folder = TASKVAR.fullmatch(posixpath.basename(posixpath.dirname(given.origin.replace("\\", "/"))))
        if folder:
            parts.setdefault("task", folder[1])
            parts.setdefault("variation", int(folder[2]))
        with reading(given.origin):
            return decode_episode_file(given.content), given.origin

    def _observed(self, parts: dict[str, Any]) -> Episode:
        needed = ["rgb", "points", "gripper"] + (["gripper_pixels"] if self.settings["gripper_map"] else [])
        require_keys(parts, needed)
        arrays = {key: as_array(parts[key], f"The sample's {key!r}") for key in (*needed, "action") if key in parts}
        is_one_step = arrays["gripper"].ndim == 1
        leading = () if is_one_step else arrays["gripper"].shape[:1]
        check_shape("'rgb'", arrays["rgb"].shape, (*leading, *self._frame_shape))
        frame = arrays["rgb"].shape[-4:]
        shapes = {"points": frame, "gripper": (POSE_WIDTH,), "action": (POSE_WIDTH,), "gripper_pixels": (frame[0], 2)}
        for key in shapes.keys() & arrays.keys():
            check_shape(repr(key), arrays[key].shape, (*leading, *shapes[key]))
        if is_one_step:
            arrays = {key: values[None] for key, values in arrays.items()}
        pixels = arrays.get("gripper_pixels")
        names = self.settings["cameras"] or [str(number) for number in range(frame[0])]
        with reading("the given observation"):
            return Episode(
                rgb=_colours(arrays["rgb"]),
                points=arrays["points"].astype(np.float32),
                gripper=arrays["gripper"].astype(np.float32),
                action=arrays.get("action", arrays["gripper"]).astype(np.float32),
                cameras=() if pixels is None else names,
                gripper_pixels=None if pixels is None else whole_pixels(pixels.ravel().tolist()).reshape(pixels.shape),
                frame_ids=np.arange(len(arrays["gripper"])),
            )

    def _instructions(self, parts: dict[str, Any]) -> Instructions | None:
        if not self.settings["instruction_shape"]:
            return None
        require_keys(parts, ["instr"])
        tokens, width = self.settings["instruction_shape"]
        listed = parts["instr"] if isinstance(parts["instr"], list | tuple) else as_array(parts["instr"], "instr")
        is_one = not len(listed) or np.ndim(listed[0]) < 2
        phrasings = [as_array(each, "instr") for each in ([listed] if is_one else listed)]
        for phrasing in phrasings:
            check_shape("'instr'", phrasing.shape, ("tokens", width))
            if len(phrasing) > tokens or (len(phrasing) < tokens and not self.settings["has_instruction_mask"]):
                expected = f"at most {tokens}" if self.settings["has_instruction_mask"] else tokens
                raise DataError(f"'instr' has {len(phrasing)} tokens. Expected {expected}, as in training.")
        padded = Instructions.of(phrasings, tokens, np.array([[0, len(phrasings)]]))
        return padded if self.settings["has_instruction_mask"] else padded._replace(masks=None)


def _colours(rgb: Any) -> np.ndarray:
    rgb = np.asarray(rgb)
    with reading("the given colours"):
        return rgb if rgb.dtype == np.uint8 or not rgb.size else as_bytes_if_lossless(rgb.astype(np.float32))
