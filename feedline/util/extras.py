"""Optional dependencies, imported when first used."""

from functools import cache
from importlib import import_module
from types import ModuleType

from feedline.errors import MissingExtraError


@cache
def import_extra(module: str, *, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which comes with Feedline's '{extra}' extra. "
            f"Install Feedline again with it, as in: pip install '.[{extra}]'"
        ) from error
