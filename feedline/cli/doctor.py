"""`feedline doctor`: what a bug report needs, and each device route's first batch against the host's."""

import os
import platform
import re
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Any

import llvmlite.binding
import numpy as np
import torch

from feedline import draws
from feedline.cli.configs import data_parser, datamodule_from, prepared
from feedline.datamodule import DataModule
from feedline.dataset import device_builder_of
from feedline.datasets.sources import ROLES, role_of
from feedline.delivery.device import describe_gpus
from feedline.delivery.self_check import SAME, SelfCheck
from feedline.delivery.worker_count import default_workers
from feedline.draws import Draws
from feedline.errors import ConfigError, FeedlineError
from feedline.kernels.cache import describe_cache
from feedline.media import as_text


def run(command: str, arguments: list[str]) -> None:
    parser = data_parser(
        command,
        "Print versions, devices and kernels. With a config or --data, also compare the first batch of each route to "
        "each GPU with the host's.",
    )
    config = parser.parse_args(prepared(arguments))

    _print("Versions", _versions())
    _print("Devices", _devices())
    kernels = _kernels()
    _print("Kernels", kernels)
    if kernels["a trial"] != "right":
        raise FeedlineError("A kernel gives wrong values on this machine. Please report the lines above.")
    if not config.get("data"):
        print("\nAdd --config or --data to check your own batches on these devices.")
        return
    data = datamodule_from(parser, config)
    results = dict(_compared(data))
    _print("First batches", {name: result for name, (result, _) in results.items()} or {"none": "there is no GPU"})
    failed = sum(not sound for _, sound in results.values())
    if failed:
        raise FeedlineError(f"{failed} route(s) failed. Training would avoid them. Please report the lines above.")


def _print(title: str, lines: dict[str, str]) -> None:
    print(title, *(as_text(f"  {name}: {line}") for name, line in lines.items()), sep="\n", flush=True)


def _versions() -> dict[str, str]:
    found = {"feedline": version("feedline"), "Python": platform.python_version(), "system": platform.platform()}
    for requirement in requires("feedline") or ():
        if '"dev"' not in requirement:
            name = re.split(r"[^\w-]", requirement)[0]
            try:
                found[name] = version(name)
            except PackageNotFoundError:
                found[name] = "not installed"
    return found


def _devices() -> dict[str, str]:
    host = f"{llvmlite.binding.get_host_cpu_name()}, {os.cpu_count()} cores, {default_workers(None)} default worker(s)"
    gpus = {f"cuda:{number}": gpu for number, gpu in enumerate(describe_gpus())}
    return {"cpu": host, "torch's CUDA": torch.version.cuda or "none in this build"} | (gpus or {"GPUs": "none found"})


def _kernels() -> dict[str, str]:
    """The state of the kernels, from a trial of one that every DataModule needs, whose values are fixed for good."""
    right = Draws(7, 2, np.arange(3)).shuffled(1000).tolist() == [123, 577, 396]
    return {"a trial": "right" if right else "WRONG VALUES", "cache": describe_cache(draws._permute)}


def _compared(data: DataModule) -> Iterator[tuple[str, tuple[str, bool]]]:
    """Each route's result, and whether it is sound. Without a GPU, the resident route still runs on the CPU."""
    data.setup()
    splits = [split for role in ROLES for split in data.sources.splits(role)]
    gpus = [torch.device("cuda", number) for number in range(len(describe_gpus()))]
    for place in gpus or [torch.device("cpu")]:
        for split in splits:
            can_be_resident = device_builder_of(data.dataset(split).dataset) is not None
            for resident in (False, True) if can_be_resident else (False,):
                try:
                    results = _first_batch(data, split, place, resident)
                except ConfigError as error:
                    if not resident:
                        raise
                    yield f"'{split}' resident on {place}", (f"not possible. {error}", True)
                    continue
                for (route, *_), result in results.items():
                    yield f"'{split}' {route} on {place}", (result, result == SAME)


def _first_batch(data: DataModule, split: str, place: torch.device, resident: bool) -> dict[Any, str]:
    data.device, data.resident, data.self_check = place, resident, SelfCheck(warned=True)
    role = role_of(split)
    loaders = getattr(data, f"{role}_dataloader")()
    try:
        loader = loaders[data.sources.splits(role).index(split)] if isinstance(loaders, list) else loaders
        next(iter(loader))
    finally:
        DataModule.teardown(data)
    return data.self_check.results
