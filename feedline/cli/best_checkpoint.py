"""Which of a run's checkpoints to evaluate."""

import math
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer

from feedline.cli.named_runs import CONFIG_KEY, read_checkpoint, run_name_in
from feedline.cli.run_lock import is_locked
from feedline.errors import DataError
from feedline.lightning_internals.checkpoints import Monitored, monitored_scores
from feedline.sampling.agreement import check_ranks_agree
from feedline.sampling.ranks import has_peers

_TRIES = 3


@dataclass(frozen=True)
class Choice:
    """The chosen checkpoint, and why it was chosen."""

    path: Path
    step: int
    reason: str
    config_name: str | None
    """The config that the run had when it saved this."""
    copy: Path | None = None
    """What to load instead, while training may remove the file."""

    def describe(self) -> str:
        training = " The run is still training." if self.copy else ""
        return f"Checkpoint: {self.path}\nIt is of step {self.step}, and {self.reason}.{training}"


class SameCheckpoint(Callback):
    """Checks that all ranks chose one checkpoint, as a run that is training may save a better one in between."""

    def __init__(self, choice: Choice) -> None:
        self.step = choice.step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if has_peers(trainer):
            check_ranks_agree(trainer, {"the step of the run's best checkpoint": self.step})


class _Candidate(NamedTuple):
    """What is kept of a checkpoint, to choose among them."""

    step: int
    written: int
    path: Path
    run_name: str | None
    config_name: str | None
    monitors: list[Monitored]

    def choice(self, reason: str) -> Choice:
        return Choice(self.path, self.step, reason, self.config_name)


def choose_checkpoint(
    folder: Path, *, other_folders: list[Path], wanted: str | None, trusted: bool, scratch: Path
) -> Choice:
    """The checkpoint with the best monitored score, else the latest.

    Args:
        other_folders: Where the run's callbacks save, which other runs may do too.
        wanted: "best", "last" or a file.
        scratch: A folder for a copy, if the run is training.
    """
    if wanted not in (None, "best", "last"):
        file = Path(wanted).expanduser()
        if not file.is_file():
            raise DataError(f"There is no checkpoint file at {file}. --ckpt_path takes one, or best, or last.")
        return _read(file, trusted).choice("the one that --ckpt_path names")
    for _ in range(_TRIES):
        try:
            choice = _choose(folder, other_folders, wanted, trusted)
            if not is_locked(folder):
                return choice
            copy = Path(shutil.copyfile(choice.path, scratch / choice.path.name))
        except FileNotFoundError:  # training has just put another in its place
            continue
        if _read(copy, trusted).step == choice.step:
            return replace(choice, copy=copy)
    raise DataError(f"The run in {folder} replaces its checkpoints faster than they can be read. Wait until it ends.")


def _choose(folder: Path, other_folders: list[Path], wanted: str | None, trusted: bool) -> Choice:
    own = list(_readable(folder, trusted))
    names = {each.run_name for each in own if each.run_name} or {folder.resolve().name}
    others = [each for other in other_folders for each in _readable(other, trusted) if each.run_name in names]
    found = sorted([*own, *others], key=lambda each: (each.step, each.written))
    if not found:
        advice = "It is training, so try again later." if is_locked(folder) else "Train it with feedline fit."
        raise DataError(f"The run in {folder} has no checkpoint that can be read. {advice}")
    latest = found[-1]
    monitor = next((each.monitors[0] for each in reversed(found) if each.monitors), None)
    if wanted == "last":
        return latest.choice("the latest")
    if monitor is None:
        return latest.choice("the latest, as the run monitors no score")
    ranked = _ranked(monitor, found)
    if not ranked:
        return latest.choice(f"the latest, as none has a score for {monitor.name} yet")
    for saved_as, score in ranked:
        best = _where_it_is_now(Path(saved_as), own, others) or _in_its_old_place(Path(saved_as), names, trusted)
        if best is not None:
            among = "" if score == ranked[0][1] else " of those that are left"
            return best.choice(f"has the best {monitor.name}{among}: {score:.5g}")
    return latest.choice(f"the latest, as the one with the best {monitor.name} is gone")


def _readable(folder: Path, trusted: bool) -> Iterator[_Candidate]:
    for path in sorted(folder.rglob("*.ckpt")):
        try:
            yield _read(path, trusted)
        except DataError as error:
            if not path.exists() and not path.is_symlink():
                raise FileNotFoundError(path) from error
            advice = "" if trusted else " If your own code put such objects there, add --weights_only=false."
            warnings.warn(f"--resume passes over a file. {error}{advice}", stacklevel=1)


def _read(path: Path, trusted: bool) -> _Candidate:
    content: Any = read_checkpoint(path, trusted, with_values=True)
    return _Candidate(
        step=content.get("global_step", 0),
        written=path.stat().st_mtime_ns,
        path=path,
        run_name=run_name_in(content, path),
        config_name=content.get(CONFIG_KEY),
        monitors=monitored_scores(content),
    )


def _ranked(monitor: Monitored, found: list[_Candidate]) -> list[tuple[str, float]]:
    """Paths with their scores, the best first. All checkpoints are asked, as a run that is moved forgets its scores."""
    scores: dict[str, float] = {}
    for checkpoint in found:
        for each in checkpoint.monitors:
            if (each.name, each.mode) == (monitor.name, monitor.mode):
                scores |= each.scores
    finite = [(path, score) for path, score in scores.items() if math.isfinite(score)]
    return sorted(finite, key=lambda pair: pair[1], reverse=monitor.mode == "max")


def _where_it_is_now(saved_as: Path, own: list[_Candidate], others: list[_Candidate]) -> _Candidate | None:
    """The checkpoint whose path ends alike, as only that end stays when a run's folder is moved or copied."""
    alike = [each for each in (*own, *others) if each.path.name == saved_as.name]
    in_like_folder = [each for each in alike if each.path.parent.name == saved_as.parent.name]
    if not in_like_folder and saved_as.is_file():
        return None
    return next(iter(in_like_folder or alike), None)


def _in_its_old_place(saved_as: Path, names: set[str], trusted: bool) -> _Candidate | None:
    """A checkpoint outside the run's folder, unless another run has saved over it."""
    try:
        found = _read(saved_as, trusted)
    except DataError:
        return None
    return found if found.run_name in (None, *names) else None
