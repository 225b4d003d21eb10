"""Programs that follow the user pages of release 0.2 (commit 1318474) keep working."""

import ast
import json
from pathlib import Path

import pytest

from feedline import callbacks, datamodules
from feedline.cli.demo import write_digits
from support.manual import REQUIRED, arguments_of, resolve

MANUAL = json.loads((Path(__file__).parent / "v2/manual.json").read_text())
REMOVED = {"class_names"}
"""The arguments for which the changelog gives an upgrade step."""


def broken_by(before, now):
    """The arguments that make a call that worked fail, or mean something else."""
    broken = set()
    positions = now["positional"].split()
    for place, name in enumerate(before["positional"].split()):
        if positions[place : place + 1] != [name]:
            broken.add(name)
    for name, default in before["defaults"].items():
        current = now["defaults"].get(name, "gone")
        keeps_default = default == REQUIRED or current in (default, "None")  # None leaves the choice to the source
        if current == "gone" or not keeps_default:
            broken.add(name)
    for name, default in now["defaults"].items():
        if default == REQUIRED and name not in before["defaults"]:
            broken.add(name)
    return sorted(broken - REMOVED)


def test_documented_names_keep_their_arguments():
    broken = {path: broken_by(before, arguments_of(resolve(path))) for path, before in MANUAL["names"].items()}
    assert {path: names for path, names in broken.items() if names} == {}


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: None, []),
        (lambda a, d=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, b=1, *, c: None, ["c"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
    ],
)
def test_the_comparison_tells_additions_from_breaks(now, broken):
    assert broken_by(arguments_of(lambda a, b=1, *, c=2: None), arguments_of(now)) == broken


def test_the_arguments_of_its_fragments_are_accepted():
    kinds = {name: getattr(package, name) for package in (datamodules, callbacks) for name in package.__all__}
    nodes = [node for block in MANUAL["fragments"] for node in ast.walk(ast.parse(block))]
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in kinds]
    used = {(ast.unparse(call.func), keyword.arg) for call in calls for keyword in call.keywords}
    assert ("ImageDataModule", "read_record") in used
    assert [(name, argument) for name, argument in used if argument not in arguments_of(kinds[name])["defaults"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", MANUAL["programs"])
def test_its_code_runs_unchanged(page):
    write_digits()
    names = {"__name__": "__main__"}
    for block in MANUAL["programs"][page]:
        exec(compile(block, page, "exec"), names)
