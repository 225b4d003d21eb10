"""What a release's user pages show: their code, and the names and arguments that they document."""

import ast
import inspect
import re
from pkgutil import resolve_name

REQUIRED = "required"
NAMED_IN_PROSE = ["feedline.examples.fine_tuning.recipe_of"]


def signatures_of(thing):
    """A function's signature, or a class's and those of the bases to which it passes its other keywords."""
    if not inspect.isclass(thing):
        return [inspect.signature(thing)] if callable(thing) else []
    signatures = []
    for kind in thing.__mro__:
        if inspect.isfunction(vars(kind).get("__init__")):
            signatures.append(inspect.signature(kind.__init__))
            if all(each.kind != each.VAR_KEYWORD for each in signatures[-1].parameters.values()):
                break
    return signatures


def arguments_of(thing):
    """The arguments that may be given by position, in order, and each argument's default as text."""
    positional, defaults = [], {}
    for depth, signature in enumerate(signatures_of(thing)):
        for name, parameter in signature.parameters.items():
            if name == "self" or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if depth == 0 and parameter.kind != parameter.KEYWORD_ONLY:
                positional.append(name)
            defaults.setdefault(name, REQUIRED if parameter.default is parameter.empty else repr(parameter.default))
    return {"positional": " ".join(positional), "defaults": defaults}


def names_in_reference(text):
    for path, members in re.findall(r"::: (\S+)(?:\s+options:\s+members: \[(.*)\])?", text):
        yield path
        yield from (f"{path}.{member}" for member in re.findall(r"\w+", members))


def names_imported_by(block):
    for node in ast.walk(ast.parse(block)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("feedline"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def read_manual(root):
    """Reads the checkout at `root`, which must be the one that is imported."""
    pages = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    pages.remove(root / "docs/development.md")
    texts = {page.relative_to(root).as_posix().removeprefix("docs/"): page.read_text("utf-8") for page in pages}
    programs = {name: re.findall(r"(?s)```python\n(.*?)```", text) for name, text in texts.items()}
    fragments = [block for text in texts.values() for block in re.findall(r"(?s)```py\n(.*?)```", text)]

    paths = set(NAMED_IN_PROSE)
    for page in root.glob("docs/reference/*.md"):
        paths.update(names_in_reference(page.read_text(encoding="utf-8")))
    for block in sum(programs.values(), fragments):
        paths.update(names_imported_by(block))
    return {
        "programs": {name: blocks for name, blocks in programs.items() if blocks},
        "fragments": fragments,
        "names": {path: arguments_of(resolve(path)) for path in sorted(paths)},
    }


def resolve(path):
    """The object of a dotted name. An attribute that a DataModule's constructor sets is read from an instance."""
    owner, _, name = path.rpartition(".")
    if owner == "feedline.DataModule" and not hasattr(resolve_name(owner), name):
        return getattr(resolve_name(owner)(train="data"), name)
    return resolve_name(path)
