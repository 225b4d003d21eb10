"""Speech in a replay buffer."""

from feedline.callbacks import ReplayBuffer
from feedline.datamodules import SequenceDataModule
from feedline.testing.probe import quiet_trainer
from support.corpora import write_corpus
from support.speech import Listener


class Rehearser(Listener):
    def training_step(self, batch, batch_idx):
        self.seen.append(batch)
        return {"loss": self.weight * batch["input"].std(), "replay": {}}


def test_a_draw_pads_sound_and_tokens_each_with_its_own_value(tmp_path):
    options = {"tokenizer": "characters", "token_pad": -100, "pad_value": 0.5, "batch_size": 2, "num_workers": 0}
    data, model = SequenceDataModule(train=write_corpus("NeMo", tmp_path), **options), Rehearser()
    quiet_trainer(max_steps=12, callbacks=[ReplayBuffer(8, "input", reservoir=True)]).fit(model, data)
    for batch in model.seen:
        assert (batch["input"][~batch["input_mask"]] == 0.5).all()
        for tokens, length in zip(batch["tokens"], batch["tokens_length"], strict=True):
            assert (tokens[:length] > 0).all() and (tokens[length:] == -100).all()
