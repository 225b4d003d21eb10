import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from feedline.datamodules import CombinedDataModule, SequenceDataModule
from feedline.testing.probe import quiet_trainer
from support.ranks import on_two_ranks
from support.speech import Listener, clips


def scenarios(folder):
    def run(make, checkpoint=None):
        saver = ModelCheckpoint(
            folder / make.__name__, "{step}", save_top_k=-1, every_n_train_steps=4 * (not checkpoint)
        )
        quiet_trainer(devices=2, strategy="ddp", max_epochs=3, callbacks=[saver]).fit(
            model := Listener(), make(), ckpt_path=checkpoint
        )
        return model.seen, model.weight.item()

    def budget():
        return SequenceDataModule(train=folder / "a", max_batch_steps=150)

    def merged():
        return CombinedDataModule(
            modules=[SequenceDataModule(train=folder / name) for name in "ab"], mode="merge", batch_size=2
        )

    return [[run(make), run(make, folder / make.__name__ / "step=4.ckpt")] for make in (budget, merged)]


@pytest.mark.slow
def test_two_ranks_take_equal_steps_and_resume_exactly(tmp_path):
    clips(tmp_path / "a", 22), clips(tmp_path / "b", 10, "b")
    for first, second in zip(*on_two_ranks(scenarios, tmp_path), strict=True):
        assert len(first[0][0]) == len(second[0][0]) > 6
        assert all(not set(ours[0]) & set(theirs[0]) for ours, theirs in zip(first[0][0], second[0][0], strict=True))
        for (seen, weight), resumed in (first, second):
            assert resumed == (seen[4:], weight)
