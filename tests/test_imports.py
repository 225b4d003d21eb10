"""Imports point one way: examples and the command line, then callbacks and sources, then the engine."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
OUTER = ("callbacks", "cli", "datamodules", "examples", "testing")


def part_of(module):
    _, folder, *rest = (*module.split("."), "")
    return "engine" if folder not in OUTER else f"datamodules.{rest[0]}" if folder == "datamodules" else folder


def allowed(importer, imported):
    if imported in (importer, "engine"):
        return True
    if importer == "datamodules.__init__":
        return imported.startswith("datamodules")
    return importer in ("cli", "examples") and imported not in ("cli", "testing")


def imports():
    for folder in ("feedline", "callbacks", "datamodules", "examples"):
        for file in (ROOT / folder).rglob("*.py"):
            module = ".".join(("feedline", *file.relative_to(ROOT).with_suffix("").parts[folder == "feedline" :]))
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom | ast.Import):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    names = (prefix + alias.name for alias in node.names)
                    yield from ((module, name) for name in names if name.startswith("feedline."))


def test_imports_point_one_way():
    found = [(module, name) for module, name in imports() if module != "feedline.__main__"]
    assert ("feedline.datamodules.images.datamodule", "feedline.datamodule.DataModule") in found
    assert [(module, name) for module, name in found if not allowed(part_of(module), part_of(name))] == []


def test_the_rule_refuses_what_it_should():
    wrong = [
        ("packs", "cli.trainer"),
        ("callbacks.replay", "datamodules.voxels"),
        ("datamodules.a.x", "datamodules.b.y"),
    ]
    assert not any(allowed(*(part_of(f"feedline.{module}") for module in pair)) for pair in wrong)
