"""Every public name of commit 4ce4a2e is where it was, and takes the calls that it took."""

import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

from support.released import parameters_of

NAMES = json.loads((Path(__file__).parent / "v1/names.json").read_text())


def broken_by(before, now):
    """The parameters that make some call that worked fail, or mean something else."""
    positional = [each for each in before if each[1].startswith("POSITIONAL")]
    moved = [each for place, each in enumerate(positional) if now[place : place + 1] != [each]]
    changed = [each for each in before if each not in now]
    required = [each for each in now if each not in before and len(each) == 2 and not each[1].startswith("VAR")]
    return sorted({each[0] for each in moved + changed + required})


@pytest.mark.parametrize("home", NAMES)
def test_a_name_keeps_its_modules_and_arguments(home):
    thing, entry = resolve_name(home), NAMES[home]
    assert thing.__qualname__ == home.rpartition(".")[2]  # Lightning keys a checkpoint's state by it
    assert all(resolve_name(path) is thing for path in entry["paths"])
    if entry["parameters"] is not None:
        assert broken_by(entry["parameters"], parameters_of(thing)) == []
    for name, parameters in entry["members"].items():
        assert hasattr(thing, name), name
        if parameters is not None:
            assert broken_by(parameters, parameters_of(getattr(thing, name))) == [], name


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: None, []),
        (lambda a, d=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
    ],
)
def test_the_comparison_tells_additions_from_breaks(now, broken):
    assert broken_by(parameters_of(lambda a, b=1, *, c=2: None), parameters_of(now)) == broken
