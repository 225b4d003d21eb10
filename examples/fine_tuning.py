"""A timm or transformers model on photographs: fine-tuned from its pretrained weights, or trained from the start.

python -m feedline.examples.fine_tuning FOLDER   # FOLDER/cat/1.jpg, FOLDER/dog/2.jpg, ...
"""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from feedline.callbacks import GracefulStop, SummarizeEvery, ValidateEvery, VisualizeEvery
from feedline.datamodules import ImageDataModule
from feedline.examples.shared import class_loss, class_probabilities, with_one_cycle

_KEEP_ASPECT = {"center": True, "squash": False, "border": "pad"}
"""The value of `keep_aspect` for each of timm's crop modes."""


class FineTuned(LightningModule):
    """Trains a network that scores the classes of images."""

    def __init__(self, network: Any, learning_rate: float, weight_decay: float) -> None:
        super().__init__()
        self.network = network
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = class_loss(self, self(batch["image"]), batch["label"], smoothing=0.1)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return class_probabilities(self, self(batch["image"]))

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        """Logs the accuracy. With several labels, an image is right if its best class is one of them."""
        label, best = batch["label"], self(batch["image"]).argmax(1)
        is_right = best == label if label.ndim == 1 else label.gather(1, best[:, None])
        accuracy = is_right.float().mean()
        self.log(f"{stage}/accuracy", accuracy, batch_size=len(batch["index"]), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> Any:
        weights, others = ([each for each in self.parameters() if (each.ndim > 1) == wide] for wide in (True, False))
        groups: Any = [{"params": weights}, {"params": others, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, self.learning_rate, weight_decay=self.weight_decay)
        return with_one_cycle(self, optimizer, self.learning_rate)


class TimmClassifier(FineTuned):
    """Needs `pip install timm`.

    Args:
        name: Any of timm's models.
        classes: The size of the new head.
        pretrained: Start from the weights on the Hugging Face Hub.
        learning_rate: Of AdamW, at the schedule's peak.
        weight_decay: On weights, and not on biases or norms.
    """

    def __init__(
        self,
        name: str = "resnet18.a1_in1k",
        classes: int = 1000,
        pretrained: bool = True,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.05,
    ) -> None:
        import timm

        network = timm.create_model(name, pretrained=pretrained, num_classes=classes)
        super().__init__(network, learning_rate, weight_decay)
        self.save_hyperparameters()


class TransformersClassifier(FineTuned):
    """Needs `pip install transformers`.

    Args:
        name: A model that transformers classifies images with, on the Hugging Face Hub or in a folder.
        classes: The size of the head, which is new unless the pretrained one has that size.
        learning_rate: Of AdamW, at the schedule's peak.
        weight_decay: On weights, and not on biases or norms.
    """

    def __init__(
        self,
        name: str = "facebook/dinov2-small",
        classes: int = 1000,
        learning_rate: float = 5e-5,
        weight_decay: float = 0.05,
    ) -> None:
        from transformers import AutoModelForImageClassification

        network = AutoModelForImageClassification.from_pretrained(
            name, num_labels=classes, ignore_mismatched_sizes=True, trust_remote_code=False
        )
        super().__init__(network.train(), learning_rate, weight_decay)
        self.save_hyperparameters()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(pixel_values=images).logits


def recipe_of(network: Any) -> dict[str, Any]:
    """The arguments of `ImageDataModule` that prepare images as a timm model's were in training."""
    config = network.pretrained_cfg
    height, width = config["input_size"][-2:]
    resize = int(height / config["crop_pct"]), int(width / config["crop_pct"])
    return {
        "resize": resize[0] if height == width else resize,
        "keep_aspect": _KEEP_ASPECT[config.get("crop_mode") or "center"],
        "crop": height if height == width else (height, width),
        "interpolation": config["interpolation"],
        "channels": 3,
        **{name: [255 * each for each in config[name]] for name in ("mean", "std")},
    }


def fine_tune(folder: str, steps: int = 200) -> float:
    """Returns the accuracy on a held-out fifth."""
    model = TimmClassifier(classes=len(ImageDataModule(train=folder, resize=1).classes or ()))
    data = ImageDataModule(
        train=folder,
        val_fraction=0.2,
        stratify="label",
        random_resized_crop=True,
        crop_area=(0.4, 1),
        mirror=True,
        **recipe_of(model.network),
    )
    callbacks = [GracefulStop(), ValidateEvery(steps // 4), VisualizeEvery(steps // 2), SummarizeEvery(steps // 4)]
    trainer = Trainer(max_steps=steps, devices=1, default_root_dir="runs", callbacks=callbacks)
    trainer.fit(model, data)
    return float(trainer.callback_metrics["val/accuracy"])


if __name__ == "__main__":
    print(f"Held-out accuracy: {fine_tune(sys.argv[1]):.1%}")
