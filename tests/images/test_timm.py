"""A pretrained model sees the same through Feedline as through its own loader."""

import pytest
import torch

from feedline.datamodules import ImageDataModule
from feedline.examples.fine_tuning import recipe_of


@pytest.mark.slow
def test_the_same_top_five_for_every_photograph(real_data):
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config, files = timm.data.resolve_model_data_config(network), timm.data.ImageDataset(str(real_data / "photos"))
    theirs, _ = next(iter(timm.data.create_loader(files, batch_size=64, use_prefetcher=False, **config)))
    ours = next(iter(ImageDataModule(val=real_data / "photos", batch_size=64, **recipe_of(network)).val_dataloader()))
    assert ours["name"] == files.filenames(basename=True) and len(theirs) == 45
    with torch.no_grad():
        assert torch.equal(network(ours["image"]).topk(5).indices, network(theirs).topk(5).indices)
