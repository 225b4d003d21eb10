import torch

from feedline import Ragged


def plain(batch):
    """With every tensor as its type, shape and bytes, so that `==` compares bit for bit."""
    if isinstance(batch, dict):
        return [(key, plain(value)) for key, value in batch.items()]
    if isinstance(batch, Ragged):
        return plain(batch.values), plain(batch.counts)
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.shape, batch.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return [plain(item) for item in batch] if isinstance(batch, list | tuple) else batch
