"""Runs a function of a test file in two processes that join over loopback."""

import os
from functools import partial

from feedline.testing import ranks


def on_two_ranks(function, folder):
    """Each rank's result of `function(folder)`."""
    return ranks.on_two_ranks(partial(_inside, folder, function), "forkserver", folder)


def _inside(folder, function):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", XDG_CACHE_HOME=str(folder / "user_cache"))
    os.chdir(folder)
    return function(folder)
