"""`feedline inspect --model`: a config that fine-tunes a pretrained model, with that model's own preprocessing."""

from feedline.cli.pretrained import images, speech, text
from feedline.cli.pretrained.models import Pretrained, find_model
from feedline.datamodules import DetectionDataModule, ImageDataModule, SequenceDataModule, TextDataModule
from feedline.errors import ConfigError
from feedline.inspection import Report, Source

__all__ = ["find_model", "fine_tune", "text_tokenizer"]

_BY_MODULE = {
    ImageDataModule: images.classify_or_segment,
    DetectionDataModule: images.detect,
    SequenceDataModule: speech.transcribe,
    TextDataModule: text.continue_text,
}


def fine_tune(report: Report, model: Pretrained, source: Source) -> None:
    """Put the model and its preprocessing into the report, in place of what the data alone has suggested."""
    for module, adapt in _BY_MODULE.items():
        if issubclass(report.datamodule, module):
            adapt(report, model, source)
            report.facts["model"] = f"{model.name}, of {model.library}"
            return
    raise ConfigError(
        f"--model knows no pretrained models for the data of a {report.datamodule.__name__}. Leave it out for a config "
        "with an example model."
    )


def text_tokenizer(model: Pretrained | None) -> str | None:
    """The name of the tokenizer to read text with, if the model is one for text."""
    return model.name if model and text.is_causal(model) else None
