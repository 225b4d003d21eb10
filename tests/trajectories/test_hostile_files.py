"""A set can neither reach into another file nor run code."""

import pickle
from pathlib import Path

import h5py
import pytest

from feedline import DataError
from feedline.datamodules import TrajectoryDataModule
from support import trajectories as made
from support.trajectories import FORMATS
from support.trajectory_edits import edit_json, replace


@pytest.mark.parametrize("way", ["link", "soft link", "group", "external storage", "virtual"])
def test_hdf5_never_reaches_into_another_file(way, tmp_path):
    source, other = (made.write_robomimic(tmp_path / name, [5])[0] for name in "ab")
    state = "data/demo_0/obs/state"
    if way == "external storage":
        replace(source, state, shape=(5, 2), dtype="f4", external=[(str(other), 0, 40)])
    elif way == "virtual":
        replace(source, state)
        (layout := h5py.VirtualLayout((5, 2), "f8"))[:] = h5py.VirtualSource(other, state, (5, 2))
        with h5py.File(source, "r+") as file:
            file.create_virtual_dataset(state, layout)
    elif way == "soft link":
        replace(source, "door", h5py.ExternalLink(other, "/"))
        replace(source, state, h5py.SoftLink(f"/door/{state}"))
    else:
        replace(source, place := state if way == "link" else "data/demo_0/obs", h5py.ExternalLink(other, place))
    with pytest.raises(DataError, match="a/demos.hdf5: its 'data/demo_0/obs.*such links are not followed"):
        TrajectoryDataModule(train=source).setup()
    replace(source, "data/demo_0/again", h5py.SoftLink("actions"))
    assert TrajectoryDataModule(train=source, keys=["again"]).batch("train", [3])["again"][0, 0] == 3


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize(
    ("format", "header", "changes"),
    [
        ("Zarr", ".zarray", {"compressor": {"id": "pickle"}}),
        ("Zarr", ".zarray", {"compressor": None, "dtype": "|O", "filters": [{"id": "pickle"}]}),
        (
            "Zarr 3",
            "zarr.json",
            {"codecs": [{"name": "sharding_indexed", "configuration": {"codecs": [{"name": "numcodecs.pickle"}]}}]},
        ),
        (
            "Zarr 3",
            "zarr.json",
            {"codecs": [{"name": "bytes"}, {"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}]},
        ),
    ],
)
def test_no_zarr_codec_unpickles(format, header, changes, tmp_path):
    source, _ = FORMATS[format](tmp_path)
    for chunk in filter(lambda file: file.is_file() and file.name[0].isdigit(), (source / "data/state").rglob("*")):
        chunk.write_bytes(pickle.dumps(Trap()))
    edit_json(source / "data/state" / header, **changes)
    with pytest.raises(DataError, match="'state' of .*needs the codec 'pickle'"):
        TrajectoryDataModule(train=source).setup()
    TrajectoryDataModule(train=source, keys=["action"]).setup()
    assert not Path("sprung").exists()
