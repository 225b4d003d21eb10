"""The buffer's rules: refill, draw, age, retire and drop. It knows nothing of Lightning."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.callbacks.replay.entries import NEVER, Entries
from feedline.callbacks.replay.fields import Kinds, kinds_of
from feedline.callbacks.replay.outcome import Outcome, read_outcome
from feedline.callbacks.replay.priorities import Priorities
from feedline.callbacks.replay.rows import on_device
from feedline.callbacks.replay.stored import restore, stored_form
from feedline.dataset import Batch
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.ragged import Ragged


@dataclass(frozen=True, kw_only=True)
class Rules:
    capacity: int
    key: str
    mean_size: float | None = None
    max_size: int | None = None
    max_phase: int | None = None
    settle_steps: int | None = None
    alpha: float | None = None
    """Set where draws follow priorities."""
    reservoir: bool = False

    def check_names(self, kinds: Kinds) -> None:
        if kinds.get(self.key) not in ("Ragged", "tensor"):
            raise ConfigError(f"ReplayBuffer's key={self.key!r} must name a tensor or Ragged among {kinds}.")
        own = {"phase", "complete", "done"} | (set() if self.alpha is None else {"priority", "weight"})
        if reserved := own & set(kinds):
            raise ConfigError(f"ReplayBuffer uses the names {sorted(reserved)} itself. Rename them in the batch.")


class Entry(NamedTuple):
    fields: dict[str, Any]
    """Of a `Ragged` its set of rows, of a tensor a slice of length 1, and of a list an item."""
    size: int
    phase: int


class Pool:
    """Drawing changes nothing, and the step's outcome is applied by `push`.

    So a hook that looks at a batch, or a checkpoint in the middle of a step, loses no entry. Both cost
    time in proportion to the batch, whatever the capacity. A draw picks places, and each place names a slot.
    """

    def __init__(self, rules: Rules, device: torch.device, pad_value: float = 0) -> None:
        self.rules, self.device, self.pad_value = rules, device, pad_value
        self.steps = self.dropped = 0
        self._empty()

    def _empty(self) -> None:
        rules = self.rules
        self.store = Entries(rules.capacity, self.device, self.pad_value)
        self._held: list[int] = []
        self._waiting: deque[tuple[int, int]] = deque()
        """The slot and size of each that is left of the last fresh batch."""
        self._seen = 0
        self._priorities = None if rules.alpha is None else Priorities(rules.capacity, rules.alpha)
        self._drawn: tuple[np.ndarray, np.ndarray, Batch] = _array([]), _array([]), {}

    def __len__(self) -> int:
        return len(self._held)

    @property
    def entries(self) -> list[Entry]:
        """A copy of each, one by one."""

        def entry(slot: np.ndarray) -> Entry:
            batch = self.store.read(slot)
            fields = {name: each[0] if isinstance(each, Ragged | list) else each for name, each in batch.items()}
            return Entry(fields, len(fields[self.rules.key]), int(self.store.phases[slot[0]]))

        return list(map(entry, _array(self._held)[:, None]))

    def totals(self) -> tuple[int, int]:
        """Of the entries' sizes, and of their phases."""
        slots = _array(self._held)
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
            while len(self._held) < self.rules.capacity:
                if not self._waiting:
                    self.take_in(next(fresh))
                slot, size = self._waiting.popleft()
                if self._admits(slot, size):
                    self._held.append(slot)
                    misses = 0
                elif (misses := misses + 1) >= patience:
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
            if (place := len(self._held)) < self.rules.capacity:
                self._held.append(slot)
            elif (place := int(uniform * self._seen)) < self.rules.capacity:
                leaving.append(self._held[place])
                self._held[place] = slot
            else:
                leaving.append(slot)
                continue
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
        slots = _array([self._held[place] for place in places.tolist()])
        if self.rules.mean_size is not None:
            count = max(np.count_nonzero(self._sizes(slots).cumsum() <= self.rules.mean_size * batch_size), 1)
            places, slots = places[:count], slots[:count]
        self._drawn = places, slots, (fields := self.store.read(slots))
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
        counting = np.ones(len(slots), bool)
        if self._priorities and outcome.priorities is not None:
            self._priorities.check(outcome.priorities)
            counting = _last_of_each(places)
            self._priorities.set(places[counting], outcome.priorities[counting])

        phases, completed_at = self._aged(slots, outcome.flags)
        retiring = self._retiring(phases, completed_at) | outcome.flags.get("done", False)
        dropping = ~retiring & ((sizes == 0) | (sizes > (rules.max_size or np.inf)))
        staying = np.flatnonzero(counting & ~(retiring | dropping))
        store.write(kept := slots[staying], outcome.fields, staying, outcome.counts)
        store.phases[kept], store.completed_at[kept] = phases[staying], completed_at[staying]
        if len(staying) < len(slots):
            self.dropped += int(np.count_nonzero(counting & dropping))
            self._remove(places[counting & (retiring | dropping)])
        self.steps += 1
        self._drawn = places[:0], slots[:0], {}

    def forget_waiting(self) -> None:
        self.store.remove(_array([slot for slot, _ in self._waiting]))
        self._waiting.clear()

    def state_dict(self, *, contents: bool) -> dict[str, Any]:
        held, waiting = (self._held, [slot for slot, _ in self._waiting]) if contents else ([], [])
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
            self._held = slots[:held].tolist()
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
        if admits := 0 < size <= (self.rules.max_size or size):
            self._seen += 1
        else:
            self.dropped += 1
            self.store.remove(_array([slot]))
        return admits

    def _aged(self, slots: np.ndarray, flags: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        phases, completed_at = self.store.phases[slots] + 1, self.store.completed_at[slots]
        if "complete" in flags:
            completed_at = np.where(flags["complete"] & (completed_at == NEVER), phases, completed_at)
        if "restart" in flags:
            phases[flags["restart"]], completed_at[flags["restart"]] = 0, NEVER
        return phases, completed_at

    def _retiring(self, phases: np.ndarray, completed_at: np.ndarray) -> np.ndarray:
        rules = self.rules
        retiring = phases > (np.inf if rules.max_phase is None else rules.max_phase)
        if rules.settle_steps is not None:
            retiring |= (completed_at != NEVER) & (phases - completed_at >= rules.settle_steps)
        return retiring

    def _remove(self, places: np.ndarray) -> None:
        """The last entry takes over each place. Later draws, and so stored runs, depend on that order."""
        self.store.remove(_array([self._held[place] for place in places.tolist()]))
        for place in sorted(places.tolist(), reverse=True):
            self._held[place] = self._held[-1]
            self._held.pop()
            if self._priorities:
                self._priorities.move(len(self._held), place)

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


def _last_of_each(places: np.ndarray) -> np.ndarray:
    """An entry that was drawn more than once takes the outcome of its last copy."""
    is_last = np.zeros(len(places), bool)
    is_last[list({place: row for row, place in enumerate(places.tolist())}.values())] = True
    return is_last
