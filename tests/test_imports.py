"""Imports point one way, from the command line down to storage."""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

BASICS = {"errors", "logins", "util", "kernels", "ragged", "collates", "draws", "geometry", "workers"}
READING = {"storage", "codecs", "layouts"}
ENGINE = {*BASICS, *READING, "dataset", "datasets", "sampling", "delivery", "media", "previews", "datamodule"}
ENGINE |= {"serving", "samples"}
ENGINE |= {"tokenizers"}
MAY_IMPORT = {
    "logins": set(),
    "errors": {"logins"},
    "util": {"errors", "logins"},
    "kernels": set(),
    "lightning_internals": set(),
    "metrics": set(),
    "workers": {"errors", "util", "kernels"},
    "ragged": {"kernels"},
    "draws": {"kernels"},
    "geometry": {"errors", "util", "kernels", "draws"},
    "collates": {"errors", "util", "ragged"},
    "media": {"errors"},
    "tokenizers": {"errors", "util"},
    "previews": {*BASICS, "media"},
    "storage": BASICS,
    "codecs": {"errors", "util", "kernels"},
    "layouts": {*BASICS, "storage", "codecs"},
    "dataset": {*BASICS, "storage", "datasets.device_builder"},
    "datasets.device_builder": BASICS,
    "samples": BASICS,
    "datasets": {*BASICS, *READING, "dataset", "samples"},
    "sampling": {*BASICS, "lightning_internals"},
    "delivery": {
        *BASICS,
        "storage",
        "dataset",
        "datasets",
        "datasets.device_builder",
        "sampling",
        "lightning_internals",
    },
    "serving": {*BASICS, *READING, "dataset", "datasets", "samples", "delivery"},
    "serving.loading": {*ENGINE, "datamodules", "mixtures"},
    "resuming": {*BASICS, "media", "sampling", "delivery", "lightning_internals"},
    "datamodule": {*ENGINE, "lightning_internals", "resuming"} - {"datamodule"},
    "inspection": {*BASICS, *READING, "datamodule", "media"},
    "a source": {*ENGINE, "datasets.device_builder", "inspection"},
    "mixtures": {*ENGINE, "datasets.device_builder", "lightning_internals"},
    "datamodules": {"a source", "mixtures"},
    "predictions": {*ENGINE, "lightning_internals"},
    "callbacks": {*ENGINE, "lightning_internals", "resuming", "predictions"} - READING,
    "testing": {*ENGINE, "serving.loading", "datamodules"},
    "__init__": {*ENGINE, "serving.loading"},
    "examples": {"__init__", "errors", "util", "media", "metrics", "callbacks", "datamodules", "a source"},
    "cli": {
        *ENGINE,
        "lightning_internals",
        "resuming",
        "inspection",
        "a source",
        "datamodules",
        "callbacks",
        "examples",
        "predictions",
        "serving.loading",
    },
    "__main__": {"cli"},
}


def part_of(name):
    """The part that a dotted name lies in, and which source if that is one."""
    _, folder, below, *_ = (*name.split("."), "", "")
    if (folder, below) == ("datamodules", "combined"):
        return "mixtures", None
    if folder == "datamodules" and any((ROOT / folder).glob(f"{below}*")) and below[:1].islower():
        return "a source", below
    if (folder, below) == ("serving", "mixin"):  # one of the DataModule's bases
        return "datamodule", None
    return next((part for part in (f"{folder}.{below}", folder) if part in MAY_IMPORT), "__init__"), None


def allowed(importer, imported):
    importer, imported = part_of(importer), part_of(imported)
    return importer == imported or imported[0] in MAY_IMPORT[importer[0]]


@cache
def modules():
    found = []
    for folder in ("feedline", "callbacks", "datamodules", "examples"):
        for file in (ROOT / folder).rglob("*.py"):
            name = ".".join(("feedline", *file.relative_to(ROOT).with_suffix("").parts[folder == "feedline" :]))
            found.append((name, ast.parse(file.read_text(encoding="utf-8"))))
    return found


def imports():
    """Those under TYPE_CHECKING too, as they show what a module reaches into."""
    for module, tree in modules():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, prefix + alias.name) for alias in node.names)


def test_imports_point_one_way():
    found = [(module, name) for module, name in imports() if name.startswith("feedline.")]
    assert ("feedline.datamodules.images.datamodule", "feedline.datamodule.DataModule") in found
    rebuilding_by_name = ("feedline.datamodules.combined.states", "feedline.datamodules")  # whose names load lazily
    assert [pair for pair in found if not allowed(*pair)] == [rebuilding_by_name]


def test_the_table_has_no_circle_and_knows_every_part():
    assert set(TopologicalSorter(MAY_IMPORT).static_order()) == set(MAY_IMPORT)
    parts = {path.stem for path in (ROOT / "feedline").iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
    assert parts - set(MAY_IMPORT) == {"configs"}


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        ("storage.cache.packs", "cli.trainer"),
        ("storage.containers.folder", "codecs.text"),
        ("codecs.audio", "storage.entries"),
        ("sampling.order", "datasets.split"),
        ("delivery.loaders", "datamodule.DataModule"),
        ("delivery.loaders", "DataModule"),
        ("callbacks.replay", "datamodules.voxels"),
        ("datamodules.images.x", "datamodules.voxels.y"),
    ],
)
def test_the_rule_refuses_what_it_should(importer, imported):
    assert not allowed(f"feedline.{importer}", f"feedline.{imported}")


def test_no_source_imports_a_container():
    found = [(module, name) for module, name in imports() if name.startswith("feedline.storage.containers")]
    assert any(module.startswith("feedline.layouts") for module, _ in found)
    assert [pair for pair in found if pair[0].startswith("feedline.datamodules")] == []


def test_codecs_know_no_path():
    used = {name.partition(".")[0] for module, name in imports() if module.startswith("feedline.codecs")}
    assert "io" in used and not used & {"os", "pathlib", "glob", "shutil", "mmap"}


FILE_CALLS = {"read_bytes", "read_text", "iterdir", "glob", "rglob", "listdir", "scandir", "walk", "stat", "memmap"}
FILE_CALLS |= {"open_memmap", "fromfile", "isfile", "isdir", "is_dir", "lexists", "resolve"}


def test_sources_and_layouts_read_only_through_storage():
    readers = [each for each in modules() if each[0].split(".")[1] in ("datamodules", "layouts", "codecs")]
    calls = [
        (module, ast.unparse(node.func))
        for module, tree in readers
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and "writer" not in module
    ]
    assert ("feedline.layouts.names", "file.decode") in calls
    assert [call for call in calls if call[1] == "open" or call[1].rpartition(".")[2] in FILE_CALLS] == []


def test_calls_to_cuda_are_behind_one_interface():
    calls = [
        (module, ast.unparse(node.func))
        for module, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    ]
    users = {module for module, call in calls if re.search(r"torch\.cuda\.|record_stream|is_pinned", call)}
    assert users == {"feedline.delivery.device", "feedline.util.arguments"}  # the second only counts the GPUs
