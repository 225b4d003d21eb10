"""Training one step into run.ckpt, and seeing what a DataModule serves under that checkpoint."""

from pathlib import Path

from PIL import Image

from feedline.testing.probe import Probe, quiet_trainer


class Seen(Probe):
    def setup(self, stage):
        self.classes = self.trainer.datamodule and self.trainer.datamodule.classes
        self.batches = []

    def test_step(self, batch, batch_idx):
        self.batches.append(batch)


def fit(data, loader=False):
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Probe(), data.train_dataloader() if loader else data)
    trainer.save_checkpoint("run.ckpt")
    return data


def served(data):
    """The first test batch under the checkpoint."""
    quiet_trainer().test(model := Seen(), data, ckpt_path="run.ckpt", verbose=False)
    return model.batches[0]


def pictures(folder, *values, size=8, mode="RGB"):
    for value in values:
        path = Path(folder, ["ant", "bee"][value % 2], f"{value:03}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (size, size), value).convert(mode).save(path)
    return folder
