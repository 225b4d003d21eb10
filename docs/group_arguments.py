"""A Griffe extension, which lists each DataModule's arguments in the reference by their purpose."""

from typing import Any

import griffe

from feedline.util.purposes import by_purpose

_MOST_UNGROUPED = 12


class GroupArguments(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if not cls.name.endswith("DataModule") or cls.docstring is None:
            return
        sections = []
        for section in cls.docstring.parse("google", warn_unknown_params=False):
            if not isinstance(section, griffe.DocstringSectionParameters) or len(section.value) <= _MOST_UNGROUPED:
                sections.append(section)
                continue
            arguments = {argument.name: argument for argument in section.value}
            for purpose, names in by_purpose(arguments).items():
                sections.append(griffe.DocstringSectionParameters([arguments[name] for name in names], title=purpose))
        cls.docstring.parsed = sections
