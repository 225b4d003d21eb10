import torch
from lightning.pytorch import LightningModule

from feedline import BatchDataset, DataModule, Ragged
from feedline.testing import plain


class Sets(BatchDataset):
    """Sample n is `sizes[n]` rows of n, plus a drawn fraction in training."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def build(self, indices, draws):
        values = indices + (draws.uniform(1)[:, 0] if draws else 0)
        sets = [torch.full((self.sizes[index], 2), float(value)) for index, value in zip(indices, values, strict=True)]
        return {"index": torch.from_numpy(indices), "state": Ragged.from_sets(sets), "name": list(map(str, indices))}


class SetDataModule(DataModule):
    def open_dataset(self, source):
        return Sets(source)


class Grower(LightningModule):
    """Adds a row to each state, by a weight that it learns."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.5))
        self.seen, self.evaluated = [], []

    def training_step(self, batch, batch_idx):
        self.seen.append((batch["name"], batch["phase"].tolist(), batch["state"].values.sum().item()))
        state = Ragged.from_sets([torch.cat([rows, rows[:1] * self.weight]) for rows in batch["state"]])
        loss = (state.values.mean() / 10 - 1) ** 2
        return {"loss": loss, "replay": {"state": state, "complete": state.counts > 5}}

    def validation_step(self, batch, batch_idx):
        self.evaluated += batch["phase"].tolist()

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)


class Rehearser(LightningModule):
    """Answers with whatever the buffer's options ask for, and notes all that it is given."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.5))
        self.seen, self.shown, self.learning_rate = [], [], 0.05

    def training_step(self, batch, batch_idx):
        self.seen.append(plain(batch))
        self.shown.append(plain({key[6:]: value for key, value in batch.items() if key.startswith("fresh_")}))
        state, phase = batch["state"], batch["phase"]
        if isinstance(state, Ragged):
            state = Ragged(state.values.repeat_interleave(2, 0) + 1, 2 * state.counts)
        replay = {"state": state, "restart": (batch["index"] + phase) % 5 == 4} if "name" in batch else {}
        if "weight" in batch:
            replay["priority"] = (batch["index"] + 1) / (phase + 1)
        return {"loss": (self.weight - phase.sum()) ** 2, "replay": replay}

    def validation_step(self, batch, batch_idx):
        self.evaluated = batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate)
