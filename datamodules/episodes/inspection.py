"""`feedline inspect` for episodes."""

from collections import Counter
from typing import Any

from feedline.datamodules.episodes.datamodule import CAMERAS, EpisodeDataModule
from feedline.datamodules.episodes.instructions import read_instructions
from feedline.datamodules.episodes.selection import FoundEpisode, split_roots, taskvar_folders
from feedline.errors import DataError, listed
from feedline.inspection import Report, Source, preview_of, spread
from feedline.storage import entry_at
from feedline.storage.failures import result_or_damage

DESCRIPTION = "RLBench episodes (a root of <task>+<variation> folders, one of them, or a folder of roots by split)"


def recognises(source: Source) -> bool:
    return source.entry.is_folder and bool(taskvar_folders(source.entry) or split_roots(source.entry))


def inspect(source: Source) -> Report:
    """`--sample` counts for each task variation. This packs what it reads."""
    whole: dict[str, Any] = {"train": source.path, "splits": {"train": None}}
    whole["max_episodes_per_taskvar"] = source.most_records
    found = EpisodeDataModule(**whole).found("train").episodes
    stored = _stored_cameras(found)
    options: dict[str, Any] = {"batch_size": 16}
    if stored:
        options["cameras"] = list(CAMERAS if set(CAMERAS) <= set(stored) else stored)
    else:
        options |= {"cameras": None, "gripper_map": False}
    model: dict[str, Any] = {}
    instructions = "no instructions.pkl is here or one folder up"
    places = (folder / "instructions.pkl" for folder in (source.entry.path, source.entry.path.parent))
    store = next((place for place in places if entry_at(place).is_file), None)
    if store:
        read = result_or_damage(read_instructions, store, [each.taskvar for each in found])
        if isinstance(read, DataError):
            instructions = f"left out. {read}"
        else:
            model["instruction_width"] = read.embeddings.shape[2]
            instructions = options["instructions"] = str(store)

    data = source.opened(EpisodeDataModule, **options, **whole)
    dataset: Any = data.dataset("train").dataset
    positions = dataset.store.columns["action"].rows[:, :3]
    spans = zip("xyz", positions.min(0), positions.max(0), strict=True)
    counts = Counter(each.taskvar for each in found)
    facts = {
        "episodes": f"{len(found):,}: {listed(f'{count:,} of {name}' for name, count in counts.items())}",
        "steps": spread(dataset.lengths[dataset.lengths > 0]),
        "cameras": ", ".join(stored) or f"{dataset.frame_shape[0]}, not named",
        "images": "{}x{} pixels, with colours that {} be kept as bytes".format(
            *dataset.frame_shape[2:], "can" if dataset.has_byte_colours else "cannot"
        ),
        "goal positions": "; ".join(f"{axis} {least:.2f} to {most:.2f}" for axis, least, most in spans),
        "instructions": instructions,
    }
    if split_roots(source.entry):
        facts["splits"] = listed(split_roots(source.entry))
    return Report(
        facts=facts,
        datamodule=EpisodeDataModule,
        arguments=source.splits(EpisodeDataModule, **options),
        preview=preview_of(data, 4),
        model="policy.PointingPolicy",
        model_arguments=model,
    )


def _stored_cameras(found: list[FoundEpisode]) -> tuple[str, ...]:
    """The cameras of the first sound episode."""
    episodes = (result_or_damage(each.location.read) for each in found)
    return next((tuple(episode.cameras) for episode in episodes if not isinstance(episode, DataError)), ())
