"""Which keys may hold NaN."""

import numpy as np
import pytest
import torch

from feedline import DataError
from feedline.datamodules import TrajectoryDataModule
from support import trajectories as made
from support.trajectory_edits import replace, with_nan


def test_an_observation_may_be_nan_until_it_is_normalised(tmp_path):
    source, _ = made.write_robomimic(tmp_path)
    replace(source, "data/demo_1/obs/state", with_nan(np.ones((9, 2))))
    assert torch.isnan(TrajectoryDataModule(train=source).batch("train", [9])["obs/state"][0, 1])
    with pytest.raises(DataError, match="'obs/state' of demo_1 of .* is NaN or infinite at frame 4"):
        TrajectoryDataModule(train=source, normalize={"obs/state": "min_max"}).setup()


@pytest.mark.parametrize("naming", [{"rename": {"obs/state": "action"}}, {"columns": {"action": "obs/state"}}])
def test_a_key_that_is_served_as_an_action_may_not_be_nan(tmp_path, naming):
    source, _ = made.write_robomimic(tmp_path)
    replace(source, "data/demo_1/obs/state", with_nan(np.ones((9, 2))))
    TrajectoryDataModule(train=source, keys=["obs/state"]).setup()  # whose index must not stand in
    with pytest.raises(DataError, match="demo_1 .*'obs/state' is nan at frame 4"):
        TrajectoryDataModule(train=source, keys=["action"], **naming).setup()
    data = TrajectoryDataModule(train=source, keys=["action"], on_error="skip", **naming)
    with pytest.warns(UserWarning, match="Skipping 9 of the 24"):
        served = torch.cat([batch["action"][:, 1] for batch in data.train_dataloader()])
    assert sorted((-served).tolist()) == [*range(5), *range(14, 24)]
