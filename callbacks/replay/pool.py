"""The buffer's rules: refill, draw, age, retire and drop. It knows nothing of Lightning."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline.callbacks.replay.fields import Kinds, kinds_of, on_device, put_together, take_apart
from feedline.callbacks.replay.outcome import read_outcome
from feedline.callbacks.replay.stored import restored_pieces, stored_form
from feedline.dataset import Batch
from feedline.draws import Draws
from feedline.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Rules:
    capacity: int
    key: str
    mean_size: float | None = None
    max_size: int | None = None
    max_phase: int | None = None
    settle_steps: int | None = None


@dataclass(slots=True)
class Entry:
    fields: dict[str, Any]
    size: int
    """The rows of its key field."""
    phase: int = 0
    completed_at: int | None = None
    """Its phase after the step that first marked it complete."""


class Pool:
    """Drawing changes nothing, and the step's outcome is applied by `push`.

    So a hook that looks at a batch, or a checkpoint in the middle of a step, loses no entry. Both cost
    time in proportion to the batch, whatever the capacity.
    """

    def __init__(self, rules: Rules, device: torch.device, pad_value: float = 0) -> None:
        self.rules, self.device, self.pad_value = rules, device, pad_value
        self.entries: list[Entry] = []
        self.waiting: deque[Entry] = deque()
        """Next in line: what is left of the last fresh batch."""
        self.kinds: Kinds = {}
        self.steps = self.dropped = 0
        self._drawn: tuple[list[int], Batch] = [], {}

    def top_up(self, fresh: Iterator[Batch], patience: int) -> None:
        """Fill to capacity, and give up once `patience` samples in a row were dropped."""
        misses = 0
        while len(self.entries) < self.rules.capacity:
            if not self.waiting:
                self.waiting.extend(self._take_in(next(fresh)))
            entry = self.waiting.popleft()
            if self._keeps(entry):
                self.entries.append(entry)
                misses = 0
            elif (misses := misses + 1) >= patience:
                raise ConfigError(
                    f"ReplayBuffer dropped {misses:,} fresh samples in a row, as their {self.rules.key!r} was empty or "
                    f"above max_size={self.rules.max_size}. The last had {entry.size:,} rows. Raise max_size."
                )

    def draw(self, batch_size: int, seed: int) -> Batch:
        """Uniformly without replacement, up to the first entry that would break the budget."""
        slots = np.arange(min(batch_size, len(self.entries)))
        budget = np.inf if self.rules.mean_size is None else self.rules.mean_size * batch_size
        places: list[int] = []
        for place in Draws(seed, self.steps, slots).shuffled(len(self.entries)).tolist():
            budget -= self.entries[place].size
            if budget < 0 and places:
                break
            places.append(place)
        entries = [self.entries[place] for place in places]
        batch = {
            name: put_together([entry.fields[name] for entry in entries], name, kind, self.pad_value)
            for name, kind in self.kinds.items()
        }
        batch["phase"] = on_device([entry.phase for entry in entries], self.device)
        self._drawn = places, dict(batch)
        return batch

    def push(self, outputs: Any) -> None:
        """Apply what `training_step` returned for the last draw."""
        places, batch = self._drawn
        outcome = read_outcome(outputs, batch, self.device)
        successors, sizes = [], outcome.counts.get(self.rules.key)
        for row, place in enumerate(places):
            entry = self.entries[place]
            fields = entry.fields | {name: pieces[row] for name, pieces in outcome.pieces.items()}
            completed = entry.phase + 1 if entry.completed_at is None and outcome.complete[row] else entry.completed_at
            successors.append(Entry(fields, sizes[row] if sizes else entry.size, entry.phase + 1, completed))
        self._check_companions(successors, outcome.pieces)

        leaving = []
        for place, entry, done in zip(places, successors, outcome.done, strict=True):
            self.entries[place] = entry
            if done or self._retires(entry) or not self._keeps(entry):
                leaving.append(place)
        for place in sorted(leaving, reverse=True):
            self.entries[place] = self.entries[-1]
            self.entries.pop()
        self.steps += 1
        self._drawn = [], {}

    def state_dict(self, *, contents: bool) -> dict[str, Any]:
        entries = [*self.entries, *self.waiting] if contents else []
        return {
            "steps": self.steps,
            "dropped": self.dropped,
            "kinds": self.kinds if entries else {},
            "waiting": len(self.waiting) if contents else 0,
            "phases": [entry.phase for entry in entries],
            "completed_at": [entry.completed_at for entry in entries],
            "fields": {
                name: stored_form([entry.fields[name] for entry in entries], kind)
                for name, kind in self.kinds.items()
                if entries
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.dropped, self.kinds = state["steps"], state["dropped"], dict(state["kinds"])
        if self.kinds:
            self._check_key()
        pieces = {name: restored_pieces(state["fields"][name], kind, self.device) for name, kind in self.kinds.items()}
        entries = [
            self._entry({name: field[row] for name, field in pieces.items()}, *ages)
            for row, ages in enumerate(zip(state["phases"], state["completed_at"], strict=True))
        ]
        held = min(len(entries) - state["waiting"], self.rules.capacity)  # under a lower capacity, the rest wait
        self.entries, self.waiting = entries[:held], deque(entries[held:])

    def _take_in(self, batch: Batch) -> list[Entry]:
        kinds = kinds_of(batch)
        if self.kinds and kinds != self.kinds:
            raise ConfigError(
                f"A fresh batch has the fields {kinds}, but the ReplayBuffer's entries have {self.kinds}."
            )
        self.kinds = kinds
        self._check_key()
        pieces = [take_apart(value, self.device) for value in batch.values()]
        return [self._entry(dict(zip(batch, fields, strict=True))) for fields in zip(*pieces, strict=True)]

    def _entry(self, fields: dict[str, Any], *ages: Any) -> Entry:
        return Entry(fields, len(fields[self.rules.key]), *ages)

    def _check_key(self) -> None:
        if self.kinds.get(self.rules.key) not in ("Ragged", "tensor"):
            raise ConfigError(f"ReplayBuffer's key={self.rules.key!r} must name a tensor or Ragged among {self.kinds}.")
        if reserved := {"phase", "complete", "done"} & set(self.kinds):
            raise ConfigError(f"ReplayBuffer uses the names {sorted(reserved)} itself. Rename them in the batch.")

    def _check_companions(self, successors: list[Entry], replaced: Collection[str]) -> None:
        key = self.rules.key
        for name in self.kinds:
            follows_key = self.kinds[name] == self.kinds[key] == "Ragged" and name.startswith(f"{key}_")
            if follows_key and any(len(entry.fields[name]) != entry.size for entry in successors):
                which = "new" if name in replaced else "kept"
                raise ConfigError(
                    f"The new {key!r} has other row counts than the {which} {name!r}. Replace both alike."
                )

    def _keeps(self, entry: Entry) -> bool:
        """Counts a drop where it says no."""
        keeps = 0 < entry.size <= (self.rules.max_size or np.inf)
        self.dropped += not keeps
        return keeps

    def _retires(self, entry: Entry) -> bool:
        rules = self.rules
        if rules.max_phase is not None and entry.phase > rules.max_phase:
            return True
        if rules.settle_steps is None or entry.completed_at is None:
            return False
        return entry.phase >= entry.completed_at + rules.settle_steps
