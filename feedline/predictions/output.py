"""The file of predictions: it appears only once it is complete, and never in place of a user's data."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

from feedline.errors import ConfigError, DataError, listed
from feedline.predictions.formats import FORMATS, Format
from feedline.predictions.formats.base import Row
from feedline.storage.writing import scratch_prefix, write_errors
from feedline.util.arguments import is_url

_ROWS_AT_ONCE = 256


def checked_path(given: str | os.PathLike) -> Path:
    if is_url(given):
        raise ConfigError(f"Predictions are written to a local file, and {given} is a URL. Copy the file afterwards.")
    path = Path(given).expanduser().absolute()
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"The ending of {path} must name a format: {listed(FORMATS)} (which is COCO's results).")
    return path


def refuse_existing(path: Path, data: Any, *, overwrite: bool) -> None:
    """Refuse to replace any file but an empty one or earlier predictions that the DataModule does not read."""
    if not os.path.lexists(path):
        return
    if not overwrite:
        raise DataError(f"{path} already exists. Choose another path, or give --overwrite (overwrite=True in Python).")
    with write_errors(path):
        is_ours = path.is_file() and (not path.stat().st_size or FORMATS[path.suffix.lower()].has_written(path))
    if not is_ours or any(_refers_to(text, path) for text in _texts_in(data)):
        raise DataError(f"{path} is data, and only earlier predictions are ever overwritten. Choose another path.")


class Output:
    """A file of predictions. It is written in a hidden folder beside `path`, and `finish` moves it into place."""

    def __init__(self, path: Path, data: Any, *, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self.count = 0
        self._titles: list[str] = []
        self._is_kept = False
        refuse_existing(path, data, overwrite=overwrite)
        with write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.scratch = Path(tempfile.mkdtemp(prefix=scratch_prefix(path), dir=path.parent))
            try:
                self._file: Format = FORMATS[path.suffix.lower()](self.scratch / "part", data)
            except BaseException:
                shutil.rmtree(self.scratch, ignore_errors=True)
                raise

    def write(self, rows: Iterable[Row]) -> None:
        fitted = map(self._fitted, rows)
        with write_errors(self.path):
            while some := list(islice(fitted, _ROWS_AT_ONCE)):
                self._file.write(some)
                self.count += len(some)

    def finish(self) -> None:
        draft = self._file.path
        with write_errors(self.path):
            self._file.finish()
            self._file.close()
            with draft.open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could leave the name on half of the rows
            if os.path.lexists(self.path) and not self._overwrite:
                self._is_kept = True
                kept = draft.rename(self.scratch / self.path.name)
                raise DataError(f"{self.path} has appeared since predicting began, so the predictions are in {kept}.")
            os.replace(draft, self.path)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()
        if not self._is_kept:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _fitted(self, row: Row) -> Row:
        """The row with the columns of the first row."""
        self._titles = self._titles or list(row)
        if list(row) == self._titles:
            return row
        if not row.keys() <= set(self._titles):
            raise ConfigError(
                f"The first predictions had the columns {listed(self._titles)}, and later ones have {listed(row)}. "
                "Make predict_step return the same keys for every batch."
            )
        return {title: row.get(title) for title in self._titles}


def _texts_in(value: Any) -> Iterator[str]:
    """The texts among a DataModule's arguments, and its modules', at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)
    elif hasattr(value, "hparams"):
        yield from _texts_in([value.hparams, getattr(value, "modules", None)])


def _refers_to(text: str, path: Path) -> bool:
    """Whether an argument is the file, by any of its names, or a pattern that takes it in."""
    named = os.path.abspath(os.path.expanduser(text))
    if os.path.isfile(named):
        return os.path.samefile(named, path)
    return fnmatchcase(os.path.abspath(path), named)
