"""Prints pip constraints that hold each dependency at the oldest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = (listed for name, listed in project["optional-dependencies"].items() if name not in ("dev", "docs"))
for requirement in sorted(set(project["dependencies"]).union(*extras)):
    if not requirement.startswith("feedline["):
        name, floor = re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement).groups()
        print(f"{name}=={floor}")
