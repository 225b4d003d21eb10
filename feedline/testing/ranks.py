"""CPU ranks that meet over loopback."""

import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_MOST_SECONDS = 300


def on_two_ranks(function: Callable[[], Any], start_method: str, folder: Path) -> list[Any]:
    return on_ranks(2, function, start_method, folder)


def on_ranks(count: int, function: Callable[[], Any], start_method: str, folder: Path) -> list[Any]:
    """Each rank's result of a picklable function, which may run a Trainer with `devices=count, strategy="ddp"`."""
    context: Any = multiprocessing.get_context(start_method)
    port, deadline = free_port(), time.monotonic() + _MOST_SECONDS
    files = [folder / f"rank{rank}.pt" for rank in range(count)]
    ranks = [context.Process(target=_run, args=(function, rank, port, file)) for rank, file in enumerate(files)]
    for rank in ranks:
        rank.start()
    while True:
        codes = [rank.exitcode for rank in ranks]
        if None not in codes or any(codes) or time.monotonic() >= deadline:
            break
        time.sleep(0.05)
    for rank in ranks:
        rank.kill()
    if codes != [0] * count:
        raise AssertionError(f"A rank failed or hung. The exit codes are {codes}.")
    return list(map(torch.load, files))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run(function: Callable[[], Any], rank: int, port: int, file: Path) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.save(function(), file)
