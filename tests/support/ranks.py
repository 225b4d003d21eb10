"""Runs a function of a test file in processes that join over loopback."""

import os
from functools import partial

from feedline.testing import ranks


def on_two_ranks(function, folder):
    return on_ranks(2, function, folder)


def on_ranks(count, function, folder):
    """Each rank's result of `function(folder)`."""
    return ranks.on_ranks(count, partial(_inside, folder, function), "forkserver", folder)


def _inside(folder, function):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", XDG_CACHE_HOME=str(folder / "user_cache"))
    os.chdir(folder)
    return function(folder)
