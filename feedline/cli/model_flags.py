"""What the command line says of the model, which wins over what a checkpoint stores."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from feedline.errors import listed
from feedline.lightning_internals.cli import stored_model

_FLAG = re.compile(r"--(model(?:\.[\w.]+)?)\+?(?:=(.*))?", re.DOTALL)
_GROUPS = ("init_args", "dict_kwargs")


@dataclass(frozen=True)
class ModelFlags:
    """The `--model` flags of one command line."""

    model: Namespace
    """The model as the configs and the flags describe it, without the checkpoint."""
    arguments: set[str]
    """The names of the arguments that flags give."""
    names_class: bool

    @classmethod
    def of(cls, command_line: list[str], model: Namespace) -> "ModelFlags":
        names: set[str] = set()
        for word, following in pairwise([*command_line, ""]):
            flag = _FLAG.fullmatch(word)
            if flag:
                name, own_value = flag.groups()
                value = following if own_value is None else own_value
                names.update(_names_in(name.split(".")[1:], value))
        return cls(model, names - {"class_path"}, "class_path" in names)

    def arguments_for_other_class(self, checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
        """The stored arguments that the flagged class takes. None unless it differs from the checkpoint's."""
        stored_class, stored = stored_model(checkpoint)
        if stored_class in (None, self.model.class_path):
            return None
        taken = {name: value for name, value in stored.items() if f"init_args.{name}" in self.model}
        left_out = [name for name in stored if name not in taken and name not in self.arguments]
        if left_out:
            warnings.warn(
                f"The checkpoint's {stored_class} had {listed(left_out)}, which {self.model.class_path} does not take.",
                stacklevel=1,
            )
        return {name: value for name, value in taken.items() if name not in self.arguments}

    def put_into(self, model: Namespace) -> None:
        for key in (f"{group}.{name}" for group in _GROUPS for name in self.arguments):
            if key in self.model:
                model[key] = self.model[key]


def _names_in(parts: list[str], value: str) -> Iterator[str]:
    """What one flag sets. `parts` are those of its name after `--model`."""
    own = [part for part in parts if part not in _GROUPS]
    if own:
        yield own[0]
        return
    given = yaml.safe_load(Path(value).read_bytes() if os.path.isfile(value) else value)
    if not isinstance(given, dict):
        yield "class_path"
        return
    for name, inner in given.items():
        if name in _GROUPS:
            yield from inner or ()
        else:
            yield name
