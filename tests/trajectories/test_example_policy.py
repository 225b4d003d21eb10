"""The policy that `inspect` writes a config for runs as the manual runs one."""

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Trainer

import feedline
from feedline.cli import main
from feedline.datamodules import TrajectoryDataModule
from feedline.examples.action_chunking import ChunkPolicy
from support.trajectories import CAMERA, pictures, states, write_lerobot


@pytest.mark.slow
def test_it_takes_a_processors_batch(tmp_path, capsys):
    source = tmp_path / "set"
    write_lerobot(source, version="v2.1", video=False)
    assert main(["inspect", str(source)]) == 0
    printed = capsys.readouterr().out
    assert "the example sees only observation.state" in printed
    config = yaml.safe_load(printed)
    data = TrajectoryDataModule(**config["data"]["init_args"], predict=source, num_workers=0)
    trainer = Trainer(max_steps=1, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(ChunkPolicy(**config["model"]["init_args"]), data)
    trainer.save_checkpoint("last.ckpt")

    policy = ChunkPolicy.load_from_checkpoint("last.ckpt").eval()
    processor = feedline.load_processor("last.ckpt")
    rows = np.arange(2)
    batch = processor([{"observation.state": states(rows)[row], CAMERA: pictures(rows)[row]} for row in rows])
    with torch.no_grad():
        actions = processor.restore("action", policy(batch), batch)[0]
    predicted = trainer.predict(policy, data)[0]["action"]
    torch.testing.assert_close(actions, data.denormalize("action", predicted)[1], atol=1e-3, rtol=1e-4)
