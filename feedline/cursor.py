"""How far the training stream has come: all that a checkpoint needs to continue it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedline.errors import ConfigError

STATE_VERSION = 1


@dataclass
class Cursor:
    position: int = 0
    """The job's samples handed out so far. Batches built ahead do not count."""

    epoch_start: int = 0
    """Where the next plain `for` loop starts."""

    stream: dict[str, Any] | None = None
    """The seed, data and order that the position counts in. None until a batch is asked for."""

    def enter(self, stream: dict[str, Any]) -> None:
        """Refuse to continue in another stream, where the position would mean other samples."""
        if self.position and self.stream is not None and self.stream != stream:
            changes = "; ".join(
                f"{name} was {self.stream.get(name)!r} and is now {value!r}"
                for name, value in stream.items()
                if self.stream.get(name) != value
            )
            raise ConfigError(
                f"Training cannot continue where it stopped: {changes}. Use the earlier data and settings, "
                "or start a new run from the weights alone, with the model's load_from_checkpoint."
            )
        self.stream = stream

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "position": self.position, "stream": dict(self.stream or {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise ConfigError(
                f"The checkpoint's data state has version {state.get('version')!r}, and this Feedline reads "
                f"version {STATE_VERSION}. Upgrade Feedline."
            )
        self.position = self.epoch_start = state["position"]
        self.stream = dict(state["stream"]) or None
