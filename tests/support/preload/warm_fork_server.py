"""What the fork server does once, so that each child need not spend seconds on it."""

import gc
import importlib

import numba

MODULES = [
    "av",
    "feedline.callbacks",
    "feedline.datamodules",
    "feedline.testing",
    "h5py",
    "imagecodecs.numcodecs",
    "pyarrow.parquet",
    "torch._dynamo",
    "torchvision.transforms.v2",
    "trimesh",
    "zarr",
]

for name in MODULES:
    importlib.import_module(name)
numba.njit(lambda: 0)()  # numba fills its registries on the first call of any kernel
gc.freeze()
