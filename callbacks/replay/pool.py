"""What is in the buffer: refill, draw, age, retire and drop. It knows nothing of Lightning."""

from bisect import bisect
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.callbacks.replay.ageing import age
from feedline.callbacks.replay.entries import ZEROS, DrawPadding, Entries
from feedline.callbacks.replay.fields import kinds_of
from feedline.callbacks.replay.outcome import Outcome, read_outcome
from feedline.callbacks.replay.priorities import Priorities
from feedline.callbacks.replay.rows import on_device
from feedline.callbacks.replay.rules import Rules
from feedline.callbacks.replay.stored import restore, stored_form
from feedline.dataset import Batch
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.ragged import Ragged


class BufferEntry(NamedTuple):
    """One sample in the buffer."""

    fields: dict[str, Any]
    """The value of each field: a `Ragged`'s set of rows, a tensor's slice of length 1, or a list's item."""
    size: int
    phase: int


class EntryPool:
    """Drawing changes nothing, and the step's outcome is applied by `push`.

    So a hook that looks at a batch, or a checkpoint in the middle of a step, loses no entry. Both cost
    time in proportion to the batch, whatever the capacity. A draw picks places, and each place names a slot.
    """

    def __init__(self, rules: Rules, device: torch.device, padding: DrawPadding = ZEROS) -> None:
        self.rules, self.device, self.padding = rules, device, padding
        self.steps = self.dropped = 0
        self._empty()

    def _empty(self) -> None:
        rules = self.rules
        self.store = Entries(rules.capacity, self.device, self.padding)
        self._slots, self._count = np.empty(rules.capacity, np.int64), 0
        self._waiting: deque[tuple[int, int]] = deque()
        """The slot and size of each that is left of the last fresh batch."""
        self._seen = 0
        self._priorities = None if rules.alpha is None else Priorities(rules.capacity, rules.alpha)
        self._drawn: tuple[np.ndarray, np.ndarray, Batch] = _array([]), _array([]), {}

    def __len__(self) -> int:
        return self._count

    @property
    def entries(self) -> list[BufferEntry]:
        """A copy of each, one by one."""

        def entry(slot: np.ndarray) -> BufferEntry:
            batch = self.store.read(slot)
            fields = {name: each[0] if isinstance(each, Ragged | list) else each for name, each in batch.items()}
            return BufferEntry(fields, len(fields[self.rules.key]), int(self.store.phases[slot[0]]))

        return list(map(entry, self._slots[: len(self), None]))

    def totals(self) -> tuple[int, int]:
        """The sum of the entries' sizes, and that of their phases."""
        slots = self._slots[: len(self)]
        return (int(self._sizes(slots).sum()), int(self.store.phases[slots].sum())) if len(slots) else (0, 0)

    def take_in(self, batch: Batch) -> None:
        """Put its samples in line."""
        if not self.store.kinds:
            self.rules.check_names(kinds_of(batch))
        slots = self.store.add(batch)
        self._waiting.extend(zip(slots.tolist(), self._sizes(slots).tolist(), strict=True))

    def top_up(self, fresh: Iterator[Batch], patience: int) -> None:
        """Fill to capacity, and give up once `patience` samples in a row were dropped."""
        misses, first = 0, len(self)
        try:
            while self._count < self.rules.capacity:
                if not self._waiting:
                    self.take_in(next(fresh))
                slot, size = self._waiting.popleft()
                if self._admits(slot, size):
                    self._slots[self._count] = slot
                    self._count += 1
                    misses = 0
                    continue
                misses += 1
                if misses >= patience:
                    raise ConfigError(
                        f"ReplayBuffer dropped {misses:,} fresh samples in a row, as their {self.rules.key!r} was "
                        f"empty or above max_size={self.rules.max_size}. The last had {size:,} rows. Raise max_size."
                    )
        finally:
            if self._priorities and first < len(self):
                self._priorities.renew(np.arange(first, len(self)))

    def offer(self, batch: Batch, seed: int) -> None:
        """Reservoir sampling: the n-th sample that arrives replaces a random entry with the chance capacity / n."""
        self.take_in(batch)
        draws = Draws(seed, self.steps, np.arange(len(self._waiting))).child("reservoir")
        leaving, places = [], []
        for uniform in draws.uniform(1)[:, 0].tolist():
            slot, size = self._waiting.popleft()
            if not self._admits(slot, size):
                continue
            is_full = self._count == self.rules.capacity
            place = int(uniform * self._seen) if is_full else self._count
            if place >= self.rules.capacity:
                leaving.append(slot)
                continue
            if is_full:
                leaving.append(self._slots[place])
            else:
                self._count += 1
            self._slots[place] = slot
            places.append(place)
        self.store.remove(_array(leaving))
        if self._priorities:
            self._priorities.renew(_array(places))

    def draw(self, batch_size: int, seed: int, beta: float = 1) -> Batch:
        """Up to the first entry that would break the budget."""
        if self._priorities:
            uniform = Draws(seed, self.steps, np.arange(batch_size)).uniform(1)[:, 0]
            places = self._priorities.draw(uniform, len(self))
        else:
            places = Draws(seed, self.steps, np.arange(min(batch_size, len(self)))).shuffled(len(self))
        slots = self._slots[places]
        if self.rules.mean_size is not None:
            count = max(bisect(list(accumulate(self._sizes(slots).tolist())), self.rules.mean_size * batch_size), 1)
            places, slots = places[:count], slots[:count]
        fields = self.store.read(slots)
        self._drawn = places, slots, fields
        batch = fields | {"phase": on_device(self.store.phases[slots], self.device)}
        if self._priorities:
            batch["weight"] = on_device(self._priorities.weights(places, beta), self.device)
        return batch

    def push(self, outputs: Any) -> None:
        """Apply what `training_step` returned for the last draw."""
        (places, slots, fields), rules, store = self._drawn, self.rules, self.store
        outcome = read_outcome(outputs, fields, len(slots), prioritized=self._priorities is not None)
        sizes = outcome.counts[rules.key] if rules.key in outcome.counts else self._sizes(slots)
        self._check_companions(outcome, slots, sizes)
        if self._priorities and outcome.priorities is not None:
            self._priorities.check(outcome.priorities)
            self._priorities.set(places, outcome.priorities)
        staying, leaving, dropped = age(store.phases, store.completed_at, slots, sizes, outcome.flags, rules.limits)
        store.write(slots[staying], outcome.fields, staying, outcome.counts)
        if len(leaving):
            self._remove(places[leaving])
        self.dropped += dropped
        self.steps += 1
        self._drawn = places[:0], slots[:0], {}

    def forget_waiting(self) -> None:
        self.store.remove(_array([slot for slot, _ in self._waiting]))
        self._waiting.clear()

    def state_dict(self, *, contents: bool) -> dict[str, Any]:
        held, waiting = (
            (self._slots[: len(self)].tolist(), [slot for slot, _ in self._waiting]) if contents else ([], [])
        )
        state: dict[str, Any] = {"steps": self.steps, "dropped": self.dropped, "waiting": len(waiting)}
        state |= stored_form(self.store, _array(held + waiting))
        if self.rules.reservoir and contents:
            state["seen"] = self._seen
        if self._priorities:
            values = torch.tensor(self._priorities.values[: len(held)])
            state |= {"priorities": values, "largest_priority": self._priorities.largest}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.dropped = state["steps"], state["dropped"]
        self._empty()
        if state["kinds"]:
            self.rules.check_names(state["kinds"])
            slots = restore(self.store, state)
            held = min(len(slots) - state["waiting"], self.rules.capacity)  # under a lower capacity, the rest wait
            self._slots[:held], self._count = slots[:held], held
            self._waiting.extend(zip(slots[held:].tolist(), self._sizes(slots[held:]).tolist(), strict=True))
        self._seen = max(state.get("seen", 0), len(self))
        if self._priorities:
            self._priorities.largest = state.get("largest_priority", 1.0)
            self._priorities.renew(np.arange(len(self)))
            if "priorities" in state:
                self._priorities.set(np.arange(len(self)), state["priorities"][: len(self)].numpy())

    def _sizes(self, slots: np.ndarray) -> np.ndarray:
        return self.store.sizes(self.rules.key, slots)

    def _admits(self, slot: int, size: int) -> bool:
        """Drops a fresh sample where it says no."""
        admits = 0 < size <= (self.rules.max_size or size)
        if admits:
            self._seen += 1
        else:
            self.dropped += 1
            self.store.remove(_array([slot]))
        return admits

    def _remove(self, places: np.ndarray) -> None:
        """The last entry takes over each place. Later draws, and so stored runs, depend on that order."""
        self.store.remove(self._slots[places])
        for place in sorted(places.tolist(), reverse=True):
            self._count -= 1
            self._slots[place] = self._slots[self._count]
            if self._priorities:
                self._priorities.move(self._count, place)

    def _check_companions(self, outcome: Outcome, slots: np.ndarray, sizes: np.ndarray) -> None:
        key, kinds = self.rules.key, self.store.kinds
        for name in kinds:
            if kinds[name] == kinds[key] == "Ragged" and name.startswith(f"{key}_"):
                is_new = name in outcome.counts
                if not np.array_equal(outcome.counts[name] if is_new else self.store.sizes(name, slots), sizes):
                    raise ConfigError(
                        f"The new {key!r} has other row counts than the {'new' if is_new else 'kept'} {name!r}. "
                        "Replace both alike."
                    )


def _array(numbers: list[int]) -> np.ndarray:
    return np.array(numbers, np.int64)
