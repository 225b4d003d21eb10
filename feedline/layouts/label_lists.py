"""Telling a cell that lists several classes from one name that holds a comma or a space."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum

from feedline.errors import DataError

_LIST = re.compile(r"""\[[-\d\s.]*\]|\[[^,]*,.*\]|[\[({]\s*["'].*[\])}]""", re.DOTALL)
_QUOTED = re.compile(r"""(["'])(.*?)\1""")
_NUMERALS = re.compile(r"\d+([,;\s]+\d+)*")
_PROBED_CELLS = 2000


class _Evidence(IntEnum):
    """How much the parts of a column's cells behave like classes of their own."""

    NONE = 0
    WEAK = 1  # some part is in two cells, as in "Paris, France" and "Lyon, France"
    FAIR = 2  # most cells extend or shorten another, as "very sad" does "sad"
    STRONG = 3  # and the parts stand alone, change places, or make many more cells than there are parts
    CERTAIN = 4  # the parts are known classes


# For each separator and title: the evidence at which cells may be lists, and that at which they are.
# Names seldom hold a semicolon or a comma with no space after it, and often a space.
_TIGHT, _COMMA, _SPACE = r";|(?<!\d),(?! )|,(?![\d ])", ",", r"\s"
_NEEDED = {
    _TIGHT: {
        "tags": (_Evidence.NONE, _Evidence.NONE),
        "labels": (_Evidence.NONE, _Evidence.NONE),
        "label": (_Evidence.WEAK, _Evidence.FAIR),
    },
    _COMMA: {
        "tags": (_Evidence.NONE, _Evidence.WEAK),
        "labels": (_Evidence.FAIR, _Evidence.FAIR),
        "label": (_Evidence.FAIR, _Evidence.STRONG),
    },
    _SPACE: {
        "tags": (_Evidence.WEAK, _Evidence.FAIR),
        "labels": (_Evidence.FAIR, _Evidence.STRONG),
        "label": (_Evidence.STRONG, _Evidence.CERTAIN),
    },
}

Lists = dict[str, list[str]]


def kind_of_title(title: str) -> str:
    """Whether a title promises several classes: "tags" does, "labels" may, and "label" stands for any other."""
    if title.lower().endswith(("tags", "genres", "mids")):
        return "tags"
    return "labels" if title.lower().endswith("labels") else "label"


def marked_lists(texts: list[str], known: set[str]) -> Lists:
    """The names in each text, if any is marked as a list: "cat|dog", or "['cat', 'dog']" as pandas and JSON write."""
    if not any("|" in text or _LIST.fullmatch(text) for text in texts if text not in known):
        return {}
    lists = _split(texts, r"\|", known)
    for text in set(texts) - known:
        if _LIST.fullmatch(text) or (text.startswith("[") and text.endswith("]")):
            lists[text] = _items_of(text)
    return lists


def separated_lists(texts: list[str], title: str, known: set[str], origin: object) -> Lists:
    """The names in each text, if semicolons, commas or spaces separate names in this column."""
    if all(map(_NUMERALS.fullmatch, texts)):
        lists = _split(texts, r"[,;\s]", known)
        return lists if any(len(own) > 1 for own in lists.values()) else {}
    kind = kind_of_title(title)
    for separator in _NEEDED:
        lists = _split_if_lists(texts, separator, kind, known, origin)
        if not lists:
            continue
        if separator != _TIGHT:
            return lists
        # "Chicken, rooster,Speech" has two names, but a column that was typed by hand may mix "a,b" and "a, b".
        names = list(dict.fromkeys(name for own in lists.values() for name in own))
        inner = _split_if_lists(names, _COMMA, "label", known, origin)
        if not inner:
            return lists
        return {text: [part for name in own for part in inner[name]] for text, own in lists.items()}
    return {}


def _items_of(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        return list(map(str, json.loads(text)))
    quoted = _QUOTED.findall(text)
    if quoted:
        return [name for _, name in quoted]
    return text[1:-1].split("," if "," in text else None)


def _split(texts: Iterable[str], separator: str, known: set[str]) -> Lists:
    """The parts of each text. A known class stays whole, even if it holds the separator."""
    whole = sorted(filter(re.compile(separator).search, known), key=len, reverse=True)
    part = re.compile(rf"\s*((?:{'|'.join(map(re.escape, whole))})\s*|.*?)(?:{separator}|\Z)", re.DOTALL)
    return {text: [name.strip() for name in part.findall(text) if name] for text in texts}


def _split_if_lists(texts: list[str], separator: str, kind: str, known: set[str], origin: object) -> Lists:
    holds_it = re.compile(separator).search
    probed = [text for text in texts if holds_it(text) and text not in known][:_PROBED_CELLS]
    compounds = {text: parts for text, parts in _split(probed, separator, known).items() if len(parts) > 1}
    if not compounds:
        return {}
    evidence = _evidence_in(list(compounds.values()), {*texts, *known}, known, are_words=separator == _SPACE)
    may_be_lists, are_lists = _NEEDED[separator][kind]
    if evidence >= are_lists:
        return _split(texts, separator, known)
    if evidence >= may_be_lists:
        raise DataError(
            f"The label {next(iter(compounds))!r} in {origin} could be one class or several. List the classes in "
            "classes=[...]."
        )
    return {}


def _evidence_in(compounds: list[list[str]], alone: set[str], known: set[str], *, are_words: bool) -> _Evidence:
    half = len(compounds) / 2
    if sum(map(known.issuperset, compounds)) > half:
        return _Evidence.CERTAIN
    holders = defaultdict(set)
    for number, parts in enumerate(compounds):
        for part in parts:
            holders[part].add(number)
    # A word may come first in one name and later in another, but what follows a name's comma seldom does.
    later = set() if are_words else {part for parts in compounds for part in parts[1:]}
    related = set()
    for parts in compounds:
        wider = set.intersection(*(holders[part] for part in parts))
        if len(wider) > 1 or not alone.isdisjoint(parts):
            related |= wider
        if parts[0] in later:
            related |= holders[parts[0]]

    is_reordered = len(set(map(frozenset, compounds))) < len(set(map(tuple, compounds)))
    stand_alone = sum(map(alone.issuperset, compounds)) > half
    if len(related) > half and (is_reordered or stand_alone or len(holders) < half):
        return _Evidence.STRONG
    if len(related) > half or is_reordered:
        return _Evidence.FAIR
    return _Evidence.WEAK if related or any(len(own) > 1 for own in holders.values()) else _Evidence.NONE
