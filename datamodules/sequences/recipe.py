"""The arguments that say what becomes of an utterance, checked against one another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.sound.log_mel import WHISPER_RATE, LogMel
from feedline.datamodules.sequences.variation import Variation
from feedline.errors import ConfigError
from feedline.util.arguments import whole_number
from feedline.util.hparams import plain_arguments

LEAST_SAMPLE_RATE, MOST_SAMPLE_RATE = 100, 768_000

Kind = TypeVar("Kind")


class LengthLimits(NamedTuple):
    """The length of a segment, and the least and most that are served."""

    segment: int | None = None
    least: int | None = None
    most: int | None = None


class Padding(NamedTuple):
    """The values that pad the features and the tokens."""

    values: float
    tokens: int

    @classmethod
    def of(cls, pad_value: float, token_pad: int | None, *, has_tokens: bool, has_waveform: bool) -> "Padding":
        if token_pad is not None:
            return cls(pad_value, whole_number("token_pad", token_pad))
        if not has_tokens:
            return cls(pad_value, 0)
        if not pad_value.is_integer():
            raise ConfigError("Without token_pad, pad_value pads tokens too, so it must be a whole number.")
        is_no_sound = has_waveform and abs(pad_value) > 1  # such as the -100 that a loss ignores
        return cls(0.0 if is_no_sound else pad_value, int(pad_value))


@dataclass(frozen=True, kw_only=True)
class SpeechRecipe:
    """What becomes of an utterance on its way to a batch."""

    inputs: list[Feature]
    outputs: list[Feature]
    frontend: LogMel | None
    sample_rate: int | None
    mono: bool
    lengths: LengthLimits
    variation: Variation
    padding: Padding
    augment: list[Any]
    eval_augment: list[Any]
    has_tokens: bool
    has_budget: bool

    def __post_init__(self) -> None:
        fine, coarse = sorted(side[0].resolution if side else 1 for side in (self.inputs, self.outputs))
        if coarse % fine:
            raise ConfigError(f"Of the resolutions of inputs and outputs, {[fine, coarse]}, one must divide the other.")
        if self.sample_rate is not None and not LEAST_SAMPLE_RATE <= self.sample_rate <= MOST_SAMPLE_RATE:
            raise ConfigError(
                f"sample_rate is in Hz, from {LEAST_SAMPLE_RATE} to the limit of {MOST_SAMPLE_RATE:,}, but is "
                f"{self.sample_rate}."
            )
        if self.mono and any(each.is_audio and each.dim > 1 for each in self.features):
            raise ConfigError("mono=True gives one channel, so every audio Feature needs dim=1.")
        if self.variation.speeds and not all(each.is_audio and each.resolution == 1 for each in self.features):
            raise ConfigError("speeds changes the length of audio, which other features could not follow. Set one.")
        if self.variation.repeats and not self.variation.crop:
            raise ConfigError("short='repeat' fills the window that crop takes. Set crop too.")
        if self.has_tokens and (self.lengths.segment or self.variation.crop):
            raise ConfigError(
                "A transcript is that of a whole utterance, so tokenizer cannot go with crop or segment_length."
            )
        if self.frontend:
            self._check_frontend(self.frontend)

    @property
    def features(self) -> list[Feature]:
        return [*self.inputs, *self.outputs]

    @property
    def is_whisper(self) -> bool:
        return self.frontend is not None and self.frontend.is_whisper

    @property
    def rate(self) -> int | None:
        """The rate to which sound is resampled, if the arguments decide it."""
        return WHISPER_RATE if self.is_whisper else self.sample_rate

    @property
    def normalizes_globally(self) -> bool:
        """Whether the front end takes the training split's statistics."""
        return self.frontend is not None and self.frontend.normalize == "global"

    def describe(self) -> dict[str, Any]:
        features = {
            side: [{name: value for name, value in vars(each).items() if name != "folder"} for each in listed]
            for side, listed in (("inputs", self.inputs), ("outputs", self.outputs))
        }
        others = {
            "max_length": self.lengths.most,
            "mono": self.mono or None,
            "crop": self.variation.crop,
            "short": "repeat" if self.variation.repeats else "pad",
            "speeds": self.variation.speeds,
            "frontend": self.frontend,
        }
        return features | plain_arguments(others)

    def _check_frontend(self, frontend: LogMel) -> None:
        if len(self.inputs) > 1 or any(not each.is_audio or each.dim > 1 for each in self.inputs):
            raise ConfigError("frontend takes one channel of sound, so inputs may hold only one audio Feature.")
        if any(each.normalize for each in self.inputs):
            raise ConfigError("With a frontend, set normalize in LogMel, and not in the input's Feature.")
        if self.sample_rate:
            frontend.check_rate(self.sample_rate)


def checked_features(name: str, given: Any) -> list[Feature]:
    listed = [given] if isinstance(given, Feature | Mapping) else given or []
    features = [_made(Feature, each, name) for each in listed]
    if not all(isinstance(feature, Feature) for feature in features):
        raise ConfigError(f"{name} must be a list of Feature(folder, ext, ...), but is {given!r}.")
    if len({feature.resolution for feature in features}) > 1:
        raise ConfigError(f"All {name} share one time axis, so they need one resolution, one-frame features too.")
    return features


def checked_frontend(given: Any) -> LogMel | None:
    frontend = _made(LogMel, given, "frontend")
    if not isinstance(frontend, LogMel | None):
        raise ConfigError(f"frontend takes LogMel(...), not {given!r}.")
    return frontend


def _made(kind: type[Kind], given: Any, argument: str) -> Kind:
    """An object from its arguments, as a checkpoint or a config holds them."""
    try:
        return kind(**given) if isinstance(given, Mapping) else given
    except TypeError as error:
        raise ConfigError(f"{argument} holds a mapping that is no {kind.__name__}: {error}.") from error
