"""Zarr leaves out a chunk of zeros, and a broken copy loses others."""

import numpy as np
import pytest
import zarr

from feedline import DataError
from feedline.datamodules import TrajectoryDataModule
from support import trajectories as made
from support.trajectories import write_zarr


def test_a_lost_chunk_of_any_served_key_is_refused_unless_it_is_meant(tmp_path):
    source, _ = write_zarr(tmp_path)
    (source / "data/state/1.0").unlink()
    with pytest.raises(DataError, match="state has no chunk 1.0.* leaves a chunk unwritten .* missing_chunks='fill'"):
        TrajectoryDataModule(train=source).setup()
    TrajectoryDataModule(train=source, keys=["action"]).setup()
    assert TrajectoryDataModule(train=source, missing_chunks="fill").batch("train", [8])["state"].tolist() == [[0, -8]]


def test_rewards_and_flags_as_zarr_writes_them_are_served(tmp_path):
    source, _ = write_zarr(tmp_path)
    last = np.arange(24) == 23
    for name, values in {"rewards": np.float32(last), "n_contacts": np.float32(last), "grasped": last}.items():
        zarr.open_group(source).create_array(f"data/{name}", data=values, chunks=(8,))
    with pytest.warns(UserWarning, match="has no chunk"):
        batch = TrajectoryDataModule(train=source).batch("train", [0, 23])
    assert all(batch[name].tolist() == [0, 1] for name in ("rewards", "n_contacts", "grasped"))


def test_a_measurement_is_no_flag_whatever_its_name(tmp_path):
    source, _ = write_zarr(tmp_path)
    forces = np.float32(np.arange(24)[:, None] // 8 * np.ones(6))
    zarr.open_group(source).create_array("data/contact_force", data=forces, chunks=(8, 6))
    with pytest.raises(DataError, match="contact_force has no chunk"):
        TrajectoryDataModule(train=source).setup()


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("chunk_rows", [1, 8])
def test_fill_reaches_large_arrays_and_no_later_run_inherits_it(tmp_path, pack, chunk_rows):
    source, _ = write_zarr(tmp_path)
    clouds = np.float32(np.arange(24)[:, None, None] // 8 * np.ones((512, 3)))
    zarr.open_group(source).create_array("data/cloud", data=clouds, chunks=(chunk_rows, 512, 3))
    options = {"train": source, "keys": ["cloud"], "pack": pack}
    for _ in range(2):
        with pytest.raises(DataError, match="'cloud' is missing.* missing_chunks='fill'"):
            TrajectoryDataModule(**options).batch("train", range(24))
        batch = TrajectoryDataModule(**options, missing_chunks="fill").batch("train", range(24))
        assert np.array_equal(batch["cloud"], clouds)


def test_an_absent_chunk_of_actions_is_refused_at_every_start_unless_it_is_meant(tmp_path):
    source, _ = made.write_zarr(tmp_path)
    (source / "data/action/1.0").unlink()
    for _ in range(2):
        with pytest.raises(DataError, match="data/action has no chunk 1.0.* missing_chunks='fill'"):
            TrajectoryDataModule(train=source).setup()
        assert not TrajectoryDataModule(train=source, missing_chunks="fill").batch("train", [12])["action"].any()


def test_an_absent_chunk_of_other_numbers_is_the_fill_value_with_a_warning(tmp_path):
    source, _ = made.write_zarr(tmp_path)
    zarr.open_group(source).create_array("data/reward", data=np.ones((24, 1), np.float32), chunks=(10, 1))
    (source / "data/reward/1.0").unlink()
    with pytest.warns(UserWarning, match="data/reward has no chunk 1.0"):
        assert not TrajectoryDataModule(train=source).batch("train", [12])["reward"].any()
