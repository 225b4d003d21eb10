"""Marking a batch with the process that has built it."""

import os


def marked(batch, value=0):
    return batch | {"value": float(value), "process": os.getpid()}
