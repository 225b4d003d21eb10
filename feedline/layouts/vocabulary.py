"""What labels stand for, and `classes.json`, where `feedline convert` notes it."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from feedline.codecs.text import decode_json
from feedline.errors import listed
from feedline.layouts.names import composed
from feedline.storage.containers.folder import entry_at
from feedline.util.versions import check_version

CLASSES_FILE = "classes.json"
_VERSION = 1


class Vocabulary:
    """The name of each label from 0 on. Two are equal if their names differ only in how accents are stored."""

    def __init__(self, names: Iterable[Any]) -> None:
        self.names = [str(name) for name in names]
        self._numbers = {spell(name): n for spell in (composed, str) for n, name in enumerate(self.names)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and list(map(composed, self.names)) == list(map(composed, other.names))

    def __repr__(self) -> str:
        return f"[{listed(map(repr, self.names))}]"

    def number_of(self, name: str) -> int | None:
        return self._numbers.get(name, self._numbers.get(composed(name)))

    def name_of(self, label: Any) -> Any:
        """A label that has no name stands for itself."""
        return self.names[label] if isinstance(label, int) and 0 <= label < len(self.names) else label


def write_classes_file(folder: Path, names: Sequence[str]) -> None:
    (folder / CLASSES_FILE).write_text(json.dumps({"version": _VERSION, "classes": list(names)}, indent=1) + "\n")


def read_classes_file(database: Path) -> Vocabulary | None:
    """The classes that Feedline wrote beside a database, or None. Another program's file of that name is left alone."""
    file = entry_at(database / CLASSES_FILE)
    match file.decode(decode_json) if file.is_file else None:
        case {"version": version, "classes": list(names)}:
            check_version(str(file), {"version": version}, _VERSION)
            return Vocabulary(names) if names else None
    return None
