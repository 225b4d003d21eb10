"""`feedline inspect --model`: a config that fine-tunes a pretrained model, with that model's own preprocessing."""

from feedline.cli.pretrained import images
from feedline.cli.pretrained.models import Pretrained, find_model
from feedline.datamodules import DetectionDataModule, ImageDataModule
from feedline.errors import ConfigError
from feedline.inspection import Report

__all__ = ["find_model", "fine_tune"]

_BY_SOURCE = {
    ImageDataModule: images.classify,
    DetectionDataModule: images.detect,
}


def fine_tune(report: Report, model: Pretrained) -> None:
    """Put the model and its preprocessing into the report, in place of what the data alone has suggested."""
    for source, adapt in _BY_SOURCE.items():
        if issubclass(report.datamodule, source):
            adapt(report, model)
            report.facts["model"] = f"{model.name}, of {model.library}"
            return
    raise ConfigError(
        f"--model knows no pretrained models for the data of a {report.datamodule.__name__}. Leave it out for a config "
        "with an example model."
    )
