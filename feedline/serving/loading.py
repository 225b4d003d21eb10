"""A processor from a checkpoint alone."""

import inspect
import io
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import feedline.datamodules as datamodules
from feedline.datamodule import DataModule
from feedline.datamodule.states import State, data_states
from feedline.datamodules.combined.processor import MixtureProcessor
from feedline.errors import ConfigError, DataError, listed
from feedline.serving.mixin import check_settings, full_name, lost_argument, make_processor
from feedline.serving.processor import Processor, Settings
from feedline.storage import entry_at
from feedline.storage.network.urls import Url, locate
from feedline.util.hparams import upgraded_arguments
from feedline.util.subclasses import subclasses_of

_ZIP_START = b"PK"


def load_processor(
    checkpoint: str | os.PathLike | Mapping[str, Any],
    source: str | int | None = None,
    *,
    classes: Sequence[str] | None = None,
    **given: Any,
) -> Processor:
    """The processor of the DataModule that a checkpoint was trained with. It needs no data, and runs no stored code.

    Args:
        checkpoint: A path, a URL, or what `torch.load` has made of one.
        source: Which module of a mixture: its name or its number.
        classes: The names of the labels, for a checkpoint that has none.
        given: What evaluation had and a checkpoint cannot hold, such as `eval_transform`. None does without one.
    """
    if classes is not None:
        classes = _checked_classes(classes)
    content = checkpoint if isinstance(checkpoint, Mapping) else _read(checkpoint)
    writer, state = _only_state(content)
    if "modules" in state:
        state = _module_of(state["modules"], source)
    elif writer == "CombinedDataModule":
        raise ConfigError(
            "The checkpoint is of a mixture from before processors, and holds too little of its modules. Make the "
            "module again with its arguments and its data, and call its processor()."
        )
    elif source is not None:
        raise ConfigError(f"source={source!r} names a module of a mixture, but the checkpoint is of one {writer}.")
    if "in_mixture" not in state:
        return _processor_of(content, writer, state, classes, given)
    given = dict(given)
    around = _mixtures_transform(state, given)
    return MixtureProcessor(_processor_of(content, writer, state, classes, given), state["in_mixture"], around)


def _checked_classes(classes: Any) -> list[str]:
    """The classes as a list. A text would give its letters, and a set or a dict no sure order."""
    is_ordered = isinstance(classes, Sequence) and not isinstance(classes, str)
    if not is_ordered or not all(isinstance(name, str) for name in classes):
        raise ConfigError(f"classes must be a list of names in the order of their numbers, but is {classes!r}.")
    return list(classes)


def _mixtures_transform(module: State, given: dict[str, Any]) -> Any:
    """Take the mixture's transform out of `given`. It is `mixture_transform` if the module has an `eval_transform`."""
    name = "mixture_transform" if "eval_transform" in module.get("unsaved", ()) else "eval_transform"
    if not module["in_mixture"]["has_transform"]:
        return None
    if name not in given:
        raise lost_argument(name)
    return given.pop(name)


def _processor_of(
    content: Mapping[str, Any], writer: str, state: State, classes: Sequence[str] | None, given: dict[str, Any]
) -> Processor:
    settings = state.get("processor") or _earlier_settings(content, writer, state, given)
    check_settings(settings)
    if classes is not None and settings.get("classes") not in (None, list(classes)):
        raise ConfigError(f"The checkpoint has its own classes, {listed(settings['classes'])}. Leave classes unset.")
    if classes is not None:
        settings = {**settings, "classes": list(classes)}
    return make_processor(_processor_class(settings["class"]), settings, given)


def _read(path: Any) -> Mapping[str, Any]:
    place = locate(path)
    file = entry_at(place)
    if not file.is_file:
        raise DataError(f"There is no checkpoint file at {file}.")
    try:
        if isinstance(place, Url):
            with file.open() as stream:
                content = torch.load(io.BytesIO(stream.read()), map_location="cpu", weights_only=True)
        else:  # mapped, so that the weights are never read
            is_zip = file.start(len(_ZIP_START)) == _ZIP_START
            content = torch.load(place, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise DataError(
            f"{file} is no checkpoint that loads weights-only. If you trust it, pass torch.load(path, "
            "weights_only=False) in its place."
        ) from error
    except Exception as error:  # torch raises errors of many kinds for a damaged file
        if isinstance(error, DataError | MemoryError):
            raise
        raise DataError(f"{file} is no checkpoint, or is damaged ({error}).") from error
    if not isinstance(content, Mapping):
        raise DataError(f"{file} holds a {type(content).__name__}, and no Lightning checkpoint.")
    return content


def _only_state(checkpoint: Mapping[str, Any]) -> tuple[str, State]:
    """The DataModule's state, and the name of the class that has written it."""
    states = data_states(dict(checkpoint))
    states.pop(DataModule.CHECKPOINT_HYPER_PARAMS_KEY, None)
    states.pop("hyper_parameters", None)  # a model may have an argument called settings
    if len(states) != 1:
        raise ConfigError(
            "The checkpoint holds no state of a Feedline DataModule, as when the Trainer was given a loader in its "
            "place. Make the DataModule again with its arguments and its data, and call its processor()."
        )
    writer, state = next(iter(states.items()))
    return writer, _own_copy(state)


def _own_copy(value: Any) -> Any:
    """A copy of a state, as mapped tensors would change with their file."""
    if isinstance(value, Mapping):
        return {key: _own_copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_own_copy(item) for item in value]
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


def _module_of(modules: Sequence[State], source: str | int | None) -> State:
    names = [module.get("name", str(number)) for number, module in enumerate(modules)]
    if source is None and len(modules) == 1:
        return modules[0]
    if source in names:
        return modules[names.index(source)]
    if isinstance(source, int) and 0 <= source < len(modules):
        return modules[source]
    raise ConfigError(
        f"The checkpoint is of a mixture, and source is {source!r}. Set it to one of {listed(map(repr, names))}, or to "
        f"a number from 0 to {len(modules) - 1}."
    )


def _processor_class(name: str) -> type[Processor]:
    """The class of this name, if it is Feedline's or the program has defined it. Nothing is imported by its name."""
    found = [each for each in subclasses_of(Processor) if full_name(each) == name]
    if not found:  # a script's classes move when it becomes a module
        own = [each for each in subclasses_of(Processor) if not each.__module__.startswith("feedline.")]
        found = [each for each in own if each.__qualname__ == name.rpartition(":")[2]]
    if not found:
        raise ConfigError(f"The checkpoint's processor is {name}, which is not Feedline's. Import that class first.")
    return found[-1]


def _earlier_settings(checkpoint: Mapping[str, Any], writer: str, state: State, given: dict[str, Any]) -> Settings:
    """The settings for a checkpoint from before processors, from a module that is built anew and opens no data."""
    arguments = state.get("arguments", checkpoint.get(DataModule.CHECKPOINT_HYPER_PARAMS_KEY))
    name = state["kind"] if "arguments" in state else writer
    kind: Any = getattr(datamodules, name) if name in datamodules.__all__ else None
    if not (inspect.isclass(kind) and issubclass(kind, DataModule)) or arguments is None:
        raise ConfigError(
            f"The checkpoint holds no processor, and only {name} knows what its arguments mean. Use "
            f"{name}.load_from_checkpoint(path).processor()."
        )
    if kind.processor_class is None:
        raise ConfigError(f"The checkpoint is of a {name}, which has no preprocessing of its own, so no processor.")
    own = {name: value for name, value in given.items() if name in kind.processor_class.user_arguments}
    for lost in state.get("unsaved", ()):
        if lost in kind.processor_class.user_arguments and lost not in given:
            raise lost_argument(lost)
    stored = {name: value for name, value in upgraded_arguments(arguments).items() if not name.startswith("_")}
    data = kind(**stored | own)
    data.take_meaning(state)
    settings = data.processing_of(None)
    return {**settings, "user_arguments": [name for name in settings["user_arguments"] if name in own]}
