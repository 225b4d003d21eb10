"""The arguments that `feedline validate`, `test` and `predict` have beside LightningCLI's."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from feedline.errors import ConfigError

_SWITCHES = ("--overwrite", "--help", "-h", "--print_config", "--print_shtab")
"""The flags that take no value. Every other one takes exactly one."""


@dataclass(kw_only=True)
class Evaluation:
    """A command line of `validate`, `test` or `predict`."""

    command: str
    run: str | None = None
    paths: list[str] = field(default_factory=list)
    source: str | None = None
    """The module of a mixture."""
    output: str | None = None
    overwrite: bool = False
    flags: list[tuple[str, str | None]] = field(default_factory=list)
    """The other flags, each with its value."""

    @classmethod
    def of(cls, command: str, arguments: list[str]) -> "Evaluation":
        """Reads the arguments. LightningCLI would take a path for YAML, and needs the run's config before the flags."""
        asked = cls(command=command)
        own = {"--resume": "run", "--source": "source", "--output": "output"}
        for flag, value in _flags_in(arguments):
            if not flag:
                asked.paths.append(str(value))
            elif flag == "--overwrite":
                asked.overwrite = _is_on(value)
            elif flag not in own:
                asked.flags.append((flag, value))
            elif value:
                setattr(asked, own[flag], value)
            else:
                raise ConfigError(f"{flag} needs a value.")
        if asked.output and command != "predict":
            raise ConfigError(f"--output is for predict. {command} prints its scores.")
        if asked.overwrite and not asked.output:
            raise ConfigError("--overwrite needs --output, which names the file to replace.")
        if "" in asked.paths:
            raise ConfigError("PATH is empty. Give a file, a folder, a pattern or a URL.")
        return asked

    @property
    def role(self) -> str:
        return "val" if self.command == "validate" else self.command

    def words(self) -> list[str]:
        """The arguments that are LightningCLI's."""
        return [flag if value is None else f"{flag}={value}" for flag, value in self.flags]

    def values(self, *names: str) -> list[str]:
        return [value for flag, value in self.flags if flag in names and value is not None]

    def last_value(self, name: str) -> str | None:
        """The value of a flag, where a later one overrides an earlier one."""
        values = self.values(name)
        return values[-1] if values else None


def _flags_in(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag with its value. A path has the flag ""."""
    waiting = arguments[::-1]
    while waiting:
        word = waiting.pop()
        flag, sign, value = word.partition("=")
        if word == "--":
            yield from (("", path) for path in reversed(waiting))
            return
        if not word.startswith("-"):
            yield "", word
        elif sign:
            yield flag, value
        elif flag in _SWITCHES or not waiting or waiting[-1].startswith("--"):
            yield flag, None
        else:
            yield flag, waiting.pop()


def _is_on(value: str | None) -> bool:
    if value is not None and value.lower() not in ("true", "false"):
        raise ConfigError(f"--overwrite takes no value, or true or false, but has {value!r}.")
    return value is None or value.lower() == "true"
