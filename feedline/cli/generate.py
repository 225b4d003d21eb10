"""`feedline generate`: seeded synthetic data, in the formats that Feedline reads."""

import argparse
from pathlib import Path
from typing import Any

from feedline.datamodules.episodes.containers import FORMATS
from feedline.datamodules.episodes.generation import generate_episodes
from feedline.datamodules.scenes.generation import TASKS, generate_configurations, generate_scenes
from feedline.datamodules.scenes.writers import write_scenes
from feedline.media import as_text
from feedline.storage.writing import refuse_to_overwrite


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"feedline {command}", description="Write synthetic data.")
    kinds = parser.add_subparsers(required=True, metavar="KIND")
    tasks = kinds.add_parser("scenes", help="SpatialSim's tasks").add_subparsers(required=True)
    for task in TASKS:
        _add_task(tasks, task)
    _add_configurations(tasks)
    _add_episodes(kinds)

    options = vars(parser.parse_args(arguments))
    write, output = options.pop("write"), options.pop("output").expanduser()
    refuse_to_overwrite(output)
    print(f"Wrote {write(output, **options)} to {as_text(output)}")


def _add_command(commands: Any, name: str, output: str, write: Any, **keywords: Any) -> Any:
    """Adds a command, and returns its `add_argument`. Options that are left out keep the generator's defaults."""
    parser = commands.add_parser(name, argument_default=argparse.SUPPRESS, **keywords)
    parser.set_defaults(write=write)
    parser.add_argument("output", type=Path, help=output)
    parser.add_argument("--seed", type=int, help="by default 0")
    return parser.add_argument


def _add_task(commands: Any, task: str) -> None:
    def write(output: Path, **options: Any) -> str:
        scenes = generate_scenes(task, **options)
        write_scenes(output, scenes)
        return f"{scenes.examples:,} examples"

    add = _add_command(commands, task, "a new file: JSON if it ends in .json, else sectioned text", write)
    add("--examples", type=int, help="by default 10,000")
    add("--objects", type=int, nargs="+", metavar="N", help="a number, or least and most: see the manual")
    if task not in ("count", "select"):
        add("--max-rotation", type=float, metavar="TIMES_PI", help="from 0 to 2, and by default 2")
    if task == "identification":
        add("--reference-seed", type=int, help="fixes the hidden scene, so keep it for validation and test sets")


def _add_configurations(commands: Any) -> None:
    def write(output: Path, **options: Any) -> str:
        configurations = generate_configurations(**options)
        write_scenes(output, configurations)
        return f"{len(configurations.ids):,} scenes"

    add = _add_command(commands, "configurations", "a new configuration list", write)
    add("--object-sets", type=int, help="by default 10")
    add("--remixes", type=int, help="arrangements of each set, with one id each; by default 5")
    add("--versions", type=int, help="scenes of each id; by default 20")
    add("--objects", type=int, nargs="+", metavar="N", help="a number, or least and most; by default 3")
    add("--max-rotation", type=float, metavar="TIMES_PI", help="from 0 to 2, and by default 0")
    add("--shuffle", action="store_true", help="list each version's objects in a new order")


def _add_episodes(commands: Any) -> None:
    def write(output: Path, **options: Any) -> str:
        generate_episodes(output, **options)
        return "synthetic reaching episodes and their instructions.pkl"

    add = _add_command(commands, "episodes", "a new root folder", write, help="a reaching task in RLBench's layout")
    add("--episodes", type=int, help="of each of the two variations; by default 100")
    add("--size", type=int, metavar="PIXELS", help="the images' side; by default 32")
    add("--format", choices=FORMATS, help="by default npy; dat files also hold trajectories")
