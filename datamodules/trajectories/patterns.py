"""Names with `*` and `?`, which stand for several keys or joints, and other names that mean the same."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

_NEXT = re.compile(r"(?<![^/.])next[_./]")


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def matches(name: str, pattern: str) -> bool:
    """A bracket is an ordinary character, as in `force[0]`."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def places_of_joint(joint: str, names: Sequence[str], fits: Callable[[str, str], bool] = operator.eq) -> list[int]:
    """The places of the names that are spelled just so or, if there are none, that fit it in any letter case."""
    if joint in names:
        return [place for place, name in enumerate(names) if name == joint]
    return [place for place, name in enumerate(names) if fits(name.casefold(), joint.casefold())]


def without_case(names: Sequence[str]) -> list[str]:
    """Joints' names as they are compared. Case counts only where it alone tells two of them apart."""
    folded = [name.casefold() for name in names]
    spellings = Counter(name.casefold() for name in set(names))
    return [plain if spellings[plain] == 1 else name for name, plain in zip(names, folded, strict=True)]


def without_next(name: str) -> str:
    """The key that holds this one's values a step earlier, as `obs/x` does for `next_obs/x`. Others are unchanged."""
    return _NEXT.sub("", name)


def closest_first(patterns: Iterable[str]) -> list[str]:
    """The patterns with those that spell out more first, so that "*.top" wins over "*"."""
    return sorted(patterns, key=lambda pattern: -len(pattern.replace("*", "")))
