"""How far the training stream has come: all that a checkpoint needs to continue it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedline.errors import ConfigError
from feedline.util.arguments import describe_changes
from feedline.util.versions import check_version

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
        if self.position and (changes := describe_changes(self.stream or {}, stream)):
            raise ConfigError(
                f"Training cannot continue where it stopped: {changes}. Use the earlier data and settings, "
                "or start a new run from the weights alone, with the model's load_from_checkpoint."
            )
        self.stream = stream

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "position": self.position, "stream": dict(self.stream or {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("The checkpoint's data state", state, STATE_VERSION)
        self.position = self.epoch_start = state["position"]
        self.stream = dict(state["stream"]) or None
