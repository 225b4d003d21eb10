"""Changing a written set's files in place."""

import json

import h5py
import numpy as np


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replace(path, name, value=None, **declared):
    with h5py.File(path, "r+") as file:
        file.pop(name, None)
        if declared:
            file.create_dataset(name, **declared)
        elif value is not None:
            file[name] = value


def with_nan(values):
    values = np.array(values)
    values[4, 1] = np.nan
    return values.tolist()
