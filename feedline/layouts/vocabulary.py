"""`classes.json`: what the labels of a converted database stand for."""

import json
from collections.abc import Sequence
from pathlib import Path

from feedline.errors import DataError
from feedline.util.versions import check_version

CLASSES_FILE = "classes.json"
_VERSION = 1


def write_class_names(folder: Path, names: Sequence[str]) -> None:
    (folder / CLASSES_FILE).write_text(json.dumps({"version": _VERSION, "classes": list(names)}, indent=1) + "\n")


def read_class_names(database: Path) -> list[str]:
    """Empty where Feedline wrote no such file. Another program's file of that name is left alone."""
    file = database / CLASSES_FILE
    try:
        listing = json.loads(file.read_bytes()) if file.is_file() else None
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"Cannot read {file}: {error}. Repair or remove it.") from error
    match listing:
        case {"version": version, "classes": list(names)}:
            check_version(str(file), {"version": version}, _VERSION)
            return [str(name) for name in names]
    return []
