"""The modules of a mixture: their names, what they may be given, and the sets that they make up."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.datamodule import DataModule
from feedline.datasets.sources import ROLES
from feedline.errors import ConfigError, listed

SetOfModules = list[tuple[int, str]]
"""A mixture's source: module numbers, each with one of that module's splits."""


class Member(NamedTuple):
    """A module of a mixture, with its number and any name."""

    number: int
    name: str | None
    """The module's name, or None where the modules are a list."""
    module: DataModule

    @property
    def title(self) -> str:
        """What `mix`, metrics and previews call it."""
        return str(self.number) if self.name is None else self.name

    @property
    def is_trained(self) -> bool:
        return bool(self.module.split_names("train"))

    def splits(self, role: str) -> list[str]:
        return self.module.sources.splits(role)

    def __str__(self) -> str:
        return f"module {self.number}" if self.name is None else f"module {self.name!r}"


def members_of(modules: Any) -> list[Member]:
    if isinstance(modules, Mapping):
        members = [Member(number, str(name), module) for number, (name, module) in enumerate(modules.items())]
    elif isinstance(modules, list | tuple):
        members = [Member(number, None, module) for number, module in enumerate(modules)]
    else:
        members = []
    if not members or not all(isinstance(member.module, DataModule) for member in members):
        raise ConfigError("modules must be {name: module} or a list, of Feedline DataModules.")
    titles = [member.title for member in members]
    if "" in titles or len(set(titles)) < len(titles):
        raise ConfigError(f"Each module needs a name of its own, but they are {titles}.")
    return members


def member_for(source: str | int | None, members: list[Member]) -> Member:
    """The member of this name or number."""
    if source is None and len(members) == 1:
        return members[0]
    for member in members:
        if source in (member.title, member.number):
            return member
    titles = listed(repr(member.title) for member in members)
    raise ConfigError(f"source must name one of the modules {titles}, but is {source!r}.")


def refuse_ignored_arguments(member: Member, *, has_own_order: bool) -> None:
    """`has_own_order` says whether each module runs through its own epochs."""
    module = member.module
    ignored = [name for name in ("device", "resident") if getattr(module, name) not in (None, False, "auto")]
    if module.bucketing.is_on:
        ignored.append(module.bucketing.argument)
    if module.selection.samples_per_class:
        ignored.append("samples_per_class")
    if module.selection.weighted_by and not has_own_order:
        ignored.append(module.selection.weighted_by)
    ignored += [name for name in ("mix", "temperature") if module.hparams.get(name) is not None]
    if module.hparams.get("mode") == "merge":
        ignored.append("mode")
    if ignored:
        raise ConfigError(
            f"CombinedDataModule makes the batches, so the {ignored[0]} of {member} would be ignored. Give it to the "
            "CombinedDataModule."
        )


def sets_of(members: list[Member], role: str) -> dict[str, SetOfModules] | SetOfModules | None:
    """Named modules are evaluated one by one. Those of a list have their sets of the same name put end to end."""
    sets: dict[str, SetOfModules] = {}
    for member in members:
        for split in member.splits(role):
            name = split
            if member.name is not None and role != "train":
                name = split.replace(role, f"{role}/{member.name}", 1)
            sets.setdefault(name, []).append((member.number, split))
    if list(sets) == [role]:
        return sets[role]
    return {split.removeprefix(f"{role}/"): each for split, each in sets.items()} or None


def refuse_arguments_of_modules(common: Mapping[str, Any], members: list[Member]) -> None:
    """Refuses arguments that a mixture was given, and that belong to its modules."""
    for name in (*ROLES, "storage_options", "cache_limit"):
        if common.get(name):
            raise ConfigError(f"Give {name} to the modules, not to CombinedDataModule.")
    for name, role in {"val_fraction": "val", "fold": "val", "test_fraction": "test"}.items():
        if common.get(name) and sets_of(members, role):
            raise ConfigError(f"A module has a {role} set, so give {name} to the modules, not to CombinedDataModule.")
