"""Each name's class: from an ASVspoof protocol, a table, or the name itself."""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from feedline.errors import ConfigError, DataError
from feedline.layouts.label_files import PROTOCOL_CLASSES, read_label_file
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage.containers.folder import entry_at
from feedline.storage.entries import Entry
from feedline.storage.network.urls import locate

_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d*)?(e[-+]?0?\d)?", re.IGNORECASE)
_BONA_FIDE = re.compile(r"bona[-_ ]?fide", re.IGNORECASE)


class Labels:
    """Numbers the classes once for all splits. Whole numbers stand for themselves, and texts are sorted.

    Args:
        known: Every name that the DataModule can see.
        canonical: Puts a listed name in their form.
    """

    def __init__(
        self,
        given: Any,
        known: Collection[str],
        canonical: Callable[[str], str],
        column: int | str | None,
        classes: Any,
    ) -> None:
        listed = given if isinstance(given, list | tuple) and given else [given]
        if not all(isinstance(each, str | os.PathLike) for each in listed):
            raise ConfigError(f"labels must be a file, a list of files or a regular expression, but is {given!r}.")
        self.origin = " and ".join(map(str, listed))
        files = [entry_at(locate(each)) for each in listed]
        if not isinstance(given, str) or files[0].exists or not re.search(r"[(^$]|\\[dw]", given):
            self._texts = _read_files(files, known, canonical, column)
        else:
            self._texts = _match_names(given, known)
        spellings = {text: unicodedata.normalize("NFKC", text) for text in set(self._texts.values())}
        spellings = _with_one_bona_fide(spellings, classes, self.origin)
        self._texts = {name: spellings[text] for name, text in self._texts.items()}
        names = classes_of(set(spellings.values()), self.origin) if classes is None else classes
        self.vocabulary = None if names is None else Vocabulary(names)
        """None where the labels are whole numbers."""

    def number_of(self, name: str) -> int:
        text = self._texts.get(name)
        if text is None:
            raise DataError(f"{name!r} has no label in {self.origin}. Give it one, or take it off the list.")
        if self.vocabulary is None:
            return int(float(text.replace(",", ".")))
        if (number := self.vocabulary.number_of(text)) is None:
            raise DataError(f"{name!r} has the label {text!r} in {self.origin}, which is not among {self.vocabulary}.")
        return number


def as_number(text: str) -> float | None:
    """With a decimal point or a decimal comma."""
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def classes_of(texts: set[str], origin: str) -> list[str] | None:
    """None for whole numbers. One odd cell would renumber every class, so that is refused."""
    if texts <= set(PROTOCOL_CLASSES):
        return list(PROTOCOL_CLASSES)
    numbers = {text for text in texts if _NUMBER.fullmatch(text)}
    fix = "Correct it, or list the classes in classes=[...]."
    if odd := sorted(
        text for text in texts if numbers and not (text in numbers and float(text.replace(",", ".")).is_integer())
    ):
        raise DataError(f"{origin} has numbers as labels, but {odd[0]!r} is no whole number. {fix}")
    if numbers:
        return None
    if twins := [text for text, count in Counter(text.casefold().rstrip(".") for text in texts).items() if count > 1]:
        raise DataError(f"{origin} spells the class {twins[0]!r} in different letter cases or with a dot. {fix}")
    return sorted(texts)


def _match_names(pattern: str, names: Collection[str]) -> dict[str, str]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"labels={pattern!r} is neither a file nor a regular expression ({error}).") from error
    if expression.groups != 1:
        raise ConfigError(f"labels={pattern!r} must be a file, or a regular expression with exactly one group.")
    if matched := {name: match[1] for name in names if (match := expression.search(name)) and match[1]}:
        return matched
    raise ConfigError(f"labels={pattern!r} is no file, and as a regular expression it matches none of the names.")


def _with_one_bona_fide(spellings: dict[str, str], classes: Any, origin: str) -> dict[str, str]:
    """In-the-Wild writes "bona-fide", which is sorted before "spoof", whereas ASVspoof's "bonafide" is 1."""
    own = {text for text in spellings.values() if _BONA_FIDE.fullmatch(text)}
    listed = [name for name in map(str, classes or ()) if _BONA_FIDE.fullmatch(name)]
    if len(listed) == 1 or (classes is None and len(own) > 1):
        return {text: (listed or ["bonafide"])[0] if spelled in own else spelled for text, spelled in spellings.items()}
    if classes is None and own - {"bonafide"} and {text.lower() for text in set(spellings.values()) - own} <= {"spoof"}:
        warnings.warn(
            f"In {origin}, {min(own)!r} gets the number 0, whereas ASVspoof's 'bonafide' is 1. Set "
            "classes=['spoof', 'bonafide'] to number them alike.",
            stacklevel=1,
        )
    return spellings


def _read_files(
    files: list[Entry], known: Collection[str], canonical: Callable[[str], str], column: int | str | None
) -> dict[str, str]:
    texts: dict[str, str] = {}
    for file in files:
        for name, text in read_label_file(file, lambda name: canonical(name) in known, column):
            first = texts.setdefault(canonical(name), text) if text else text
            if first != text and not all(map(_BONA_FIDE.fullmatch, (first, text))):
                raise DataError(f"{file} labels {name!r} both {texts[canonical(name)]!r} and {text!r}. Keep one.")
    return texts
