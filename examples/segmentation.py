"""Semantic segmentation: a pretrained timm model, with a small head over its feature maps.

feedline fit --config segmentation --data.train FOLDER/images   # with FOLDER/masks/NAME.png for each NAME.jpg
"""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torchmetrics.classification import MulticlassJaccardIndex

from feedline.errors import ConfigError
from feedline.examples.shared import with_one_cycle
from feedline.media import Media

IGNORED = -100


class Segmenter(LightningModule):
    """Needs `pip install timm`.

    Args:
        name: Any of timm's models that gives feature maps.
        classes: With the background.
        pretrained: Start from the weights on the Hugging Face Hub.
        width: The channels of the head.
        learning_rate: Of AdamW for the head, at the schedule's peak. The backbone gets a tenth.
    """

    def __init__(
        self,
        name: str = "resnet18.a1_in1k",
        classes: int = 2,
        pretrained: bool = True,
        width: int = 64,
        learning_rate: float = 3e-3,
    ) -> None:
        import timm

        super().__init__()
        self.save_hyperparameters()
        self.backbone = timm.create_model(name, pretrained=pretrained, features_only=True, out_indices=(-4, -3, -2, -1))
        self.laterals = nn.ModuleList(nn.Conv2d(each, width, 1) for each in self.backbone.feature_info.channels())
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(8, width), nn.ReLU(), nn.Conv2d(width, classes, 1)
        )
        self.overlaps = nn.ModuleDict(
            {stage: MulticlassJaccardIndex(classes, ignore_index=IGNORED) for stage in ("val", "test")}
        )
        self.classes, self.learning_rate = classes, learning_rate

    def forward(self, images: Tensor) -> Tensor:
        """Scores [B, classes, H, W]."""
        maps = [lateral(each) for lateral, each in zip(self.laterals, self.backbone(images), strict=True)]
        merged = maps.pop()
        for finer in reversed(maps):
            merged = finer + interpolate(merged, finer.shape[-2:], mode="bilinear")
        return interpolate(self.head(merged), images.shape[-2:], mode="bilinear")

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = cross_entropy(self(batch["image"]), self.checked(batch["mask"]), ignore_index=IGNORED)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {"mask": self(batch["image"]).argmax(1)}

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        overlap: Any = self.overlaps[stage]
        overlap.update(self(batch["image"]).argmax(1), self.checked(batch["mask"]))
        self.log(f"{stage}/mean_iou", overlap, batch_size=len(batch["index"]), prog_bar=True)

    def checked(self, masks: Tensor) -> Tensor:
        if masks.max() >= self.classes:
            raise ConfigError(
                f"A mask holds {int(masks.max())}, and the model has {self.classes} classes. Raise --model.classes, or "
                "for masks in black and white, set --data.palette=[0,255]."
            )
        return masks

    def visualize(self, kind: str, batch: dict[str, Any]) -> Media | None:
        """Draws the kind "predictions" as the DataModule draws true masks: over the images."""
        if kind != "predictions":
            return None
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        return data.preview(batch | {"mask": self(batch["image"]).argmax(1)})["mask"]

    def configure_optimizers(self) -> Any:
        groups = [
            {"params": self.backbone.parameters()},
            {"params": [*self.laterals.parameters(), *self.head.parameters()]},
        ]
        return with_one_cycle(self, torch.optim.AdamW(groups), [self.learning_rate / 10, self.learning_rate])
