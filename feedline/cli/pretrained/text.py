"""Pretrained language models."""

from feedline.cli.pretrained.models import Pretrained
from feedline.errors import ConfigError
from feedline.inspection import Report, Source


def continue_text(report: Report, model: Pretrained, source: Source) -> None:
    """Adapt the report to a language model, with whose tokenizer the source has been read already."""
    if not is_causal(model):
        raise ConfigError(
            f"The data are text, and {model.name} is no causal language model. Choose one like distilbert/distilgpt2."
        )
    if "tokenizer" not in report.arguments:
        report.arguments["tokenizer"] = model.name
        report.facts["tokenizer"] = "not stored, and taken to be the model's"
        source.warnings.append(f"The token files must have been written with the tokenizer of {model.name}.")
    length = report.arguments["length"]
    report.arguments["length"] = min(length, getattr(model.description, "max_position_embeddings", length))
    report.model, report.model_arguments = "language_model.LanguageModel", {"name": model.name}


def is_causal(model: Pretrained) -> bool:
    """Whether the model predicts each token from the earlier ones alone.

    transformers also gives encoders such as BERT a causal head, and each token would then see its own target.
    """
    if not model.is_among("MODEL_FOR_CAUSAL_LM_MAPPING") or model.description.is_encoder_decoder:
        return False
    return not model.is_among("MODEL_FOR_MASKED_LM_MAPPING") or getattr(model.description, "is_decoder", False)
