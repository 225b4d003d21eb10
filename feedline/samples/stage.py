"""What users give as `augment`, run on each sample with random numbers of its own."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.errors import ConfigError, FeedlineError, listed
from feedline.samples.seeding import Seed, is_worker_thread, seeding_everything, seeding_this_thread
from feedline.samples.whole import WholeSample
from feedline.util import generators
from feedline.util.effort import Spending
from feedline.util.own_generators import OwnGenerators

Sample = dict[str, Any]


class WrongResult(Exception):
    """A transform has returned what no batch can hold. The message goes on from "returned", and gives the fix."""


class SampleStep(NamedTuple):
    """One transform, as a function of a sample."""

    change: Callable[[Sample], Sample]
    transform: Any
    sees_targets: bool


class Form(ABC):
    """How one kind of sample is handed to transforms, and what they may make of it."""

    @abstractmethod
    def steps_of(self, argument: str, transform: Any) -> list[SampleStep]:
        """The steps of any transform but a `WholeSample`.

        It is asked for each batch, as training may change a transform.
        """

    def started(self, sample: Sample) -> Sample:
        """The sample as the first step takes it."""
        return sample

    @abstractmethod
    def as_whole(self, sample: Sample) -> Sample:
        """The dict that a `WholeSample` gets."""

    @abstractmethod
    def from_whole(self, sample: Sample) -> Sample:
        """What a `WholeSample` has returned, as the next step takes it."""

    @abstractmethod
    def finished(self, sample: Sample, original: Sample) -> Sample:
        """What the last step has returned, in the types of the original. Raises `WrongResult`."""

    @abstractmethod
    def refuse_misuse(self, stage: "Stage", sample: Sample) -> None:
        """Raise `ConfigError` if trials show that a step would leave a target behind, or ruin the values."""


class Stage:
    """A function, a library's transform, a `WholeSample` or a list of them.

    Args:
        argument: Its name, for messages.
    """

    def __init__(self, argument: str, given: Any, form: Form) -> None:
        self.argument, self.form = argument, form
        self.transforms = checked_transforms(argument, given)
        self.thread_safe = False
        """Whether `try_out` has shown that the stage draws from torch's global generator alone."""

    @property
    def takes_whole_samples(self) -> bool:
        """Whether samples need their other keys too, such as the label."""
        return any(isinstance(each, WholeSample) for each in self.transforms)

    def apply(self, samples: Sequence[Sample], seeds: np.ndarray, describe: Callable[[int], str]) -> list[Sample]:
        """The changed samples. The given ones may be written to.

        Args:
            describe: What messages call the sample at a place in `samples`.
        """
        on_thread = self.thread_safe and is_worker_thread()
        with Spending("transforms"):
            return self._apply(samples, seeds.tolist(), describe, self._seeding(on_thread))

    def try_out(self, sample: Sample, name: str, trials: int) -> None:
        """Raise now what would stop or spoil an epoch, and find out whether threads may share it."""

        def results(on_thread: bool) -> list[Any]:
            copies = [_copied(sample) for _ in range(trials)]
            changed = self._apply(copies, range(trials), lambda _: name, self._seeding(on_thread))
            return [_digest(each) for each in changed]

        first = results(on_thread=False)
        self.thread_safe = not OwnGenerators(self.transforms)
        with generators.borrowed():
            before = generators.snapshot()
            second = results(on_thread=self.thread_safe)
            if generators.used_since(before):
                self.thread_safe = False
                second = results(on_thread=False)
        if first != second:
            warnings.warn(
                f"{self.argument} gave two results for one sample and seed, so it has a state, or makes a generator "
                "with no seed. This run will not repeat or resume exactly. Make the generator once, outside the call.",
                stacklevel=1,
            )
        self.form.refuse_misuse(self, sample)

    def steps(self) -> list[SampleStep]:
        steps = []
        for transform in self.transforms:
            if isinstance(transform, WholeSample):
                steps.append(SampleStep(partial(_on_whole_sample, transform, self.form), transform, sees_targets=True))
            else:
                steps += self.form.steps_of(self.argument, transform)
        return steps

    def _seeding(self, on_thread: bool) -> AbstractContextManager[Seed]:
        return seeding_this_thread() if on_thread else seeding_everything(self.transforms)

    def _apply(
        self,
        samples: Sequence[Sample],
        seeds: Sequence[int],
        describe: Callable[[int], str],
        seeding: AbstractContextManager[Seed],
    ) -> list[Sample]:
        steps = self.steps()
        changed: list[Sample] = []
        with seeding as seed, self._naming(lambda: describe(len(changed))):
            for original, number in zip(samples, seeds, strict=True):
                seed(number)
                sample = self.form.started(original)
                for step in steps:
                    sample = step.change(sample)
                changed.append(self.form.finished(sample, original))
        return changed

    @contextmanager
    def _naming(self, describe: Callable[[], str]) -> Iterator[None]:
        try:
            yield
        except WrongResult as error:
            raise ConfigError(f"For {describe()}, {self.argument} returned {error}.") from None
        except FeedlineError:
            raise
        except Exception as error:
            error.add_note(f"{self.argument} raised this for {describe()}.")
            if isinstance(error, AttributeError) and isinstance(error.obj, torch.Tensor):
                error.add_note("A function gets a tensor where Pillow cannot hold the image, as with over 8 bits.")
            raise


def checked_transforms(argument: str, given: Any) -> list[Any]:
    """Empty for None."""
    if given is None:
        return []
    transforms = list(given) if isinstance(given, list | tuple) else [given]
    for each in transforms:
        if not callable(each) or isinstance(each, type):
            raise ConfigError(
                f"{argument} takes a transform such as v2.RandAugment(), a function or a list of them, not {each!r}."
            )
    return transforms


def _on_whole_sample(function: WholeSample, form: Form, sample: Sample) -> Sample:
    changed = function(form.as_whole(sample))
    if not isinstance(changed, Mapping):
        raise WrongResult(f"a {type(changed).__name__}. The function in a WholeSample must return the sample's dict")
    lost = [key for key in sample if key not in changed]
    if lost:
        raise WrongResult(f"a sample without {listed(map(repr, lost))}. Write: return sample | {{'image': changed}}")
    return form.from_whole(dict(changed))


def _copied(sample: Sample) -> Sample:
    """A transform may write to what it is given."""
    copies = {key: value.copy() for key, value in sample.items() if isinstance(value, np.ndarray)}
    return sample | copies | {key: value.clone() for key, value in sample.items() if isinstance(value, torch.Tensor)}


def _digest(sample: Sample) -> list[int]:
    """Equal for samples whose arrays are equal."""
    return [hash(value.tobytes()) for value in sample.values() if isinstance(value, np.ndarray)]
