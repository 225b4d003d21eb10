"""Starting on large sets of demonstrations."""

import multiprocessing
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks import startup, trajectory_data, usage
from benchmarks.harness import print_table
from benchmarks.trajectories import LIFT, PUSHT, module

_TWO_CAMERAS = {"observation.images.top": [0], "observation.images.wrist": [0], "action": list(range(16))}


def run(folder: Path) -> None:
    cases = {
        f"PushT, {3 * copies:,} episodes in {copies:,} videos": (
            trajectory_data.pusht(folder, copies, one_video=False),
            PUSHT,
        )
        for copies in (70, 700)
    } | {f"Lift, {11 * copies:,} demonstrations": (trajectory_data.lift(folder, copies), LIFT) for copies in (20, 200)}
    short = trajectory_data.short_episodes(folder, 20_000)
    cases["LeRobot v2.1, 20,000 episodes in 60,000 files"] = short, _TWO_CAMERAS
    rows = []
    for name, (source, window) in cases.items():
        shutil.rmtree(folder / "packs", ignore_errors=True)
        make = partial(module, source, window, folder, 64, keys=list(window), pack=False)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            first, second = (pool.apply(_measure, (make,)) for _ in range(2))
        rows.append([name, first[0], *second[:2], first[2], second[2], second[3]])
    header = ["Data", "First start", "Later starts", "Windows a second", "Memory added at first", "Later", "Open files"]
    print_table("Many episodes, unpacked", header, rows)


def _measure(make: Any) -> list[str]:
    before, data = usage.summed(psutil.Process.num_fds), make()
    return [*startup.measure(lambda: data, 60), str(usage.summed(psutil.Process.num_fds) - before)]
