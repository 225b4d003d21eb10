"""Pretrained models for transcribed speech: Whisper, and those with a CTC head on raw sound."""

from typing import Any

from feedline.cli.pretrained.models import Pretrained
from feedline.datamodules import LogMel, SequenceDataModule
from feedline.errors import ConfigError, DataError
from feedline.inspection import Report, Source

_WHISPERS_FRAMING = {"sampling_rate": 16_000, "n_fft": 400, "hop_length": 160, "chunk_length": 30}
_LEAST_MULTILINGUAL_TOKENS = 51_865
_BATCH_SECONDS = 50


def transcribe(report: Report, model: Pretrained, source: Source) -> None:
    is_whisper = model.library == "transformers" and model.description.model_type == "whisper"
    if not is_whisper and not model.is_among("MODEL_FOR_CTC_MAPPING"):
        raise ConfigError(
            f"The data are speech, and {model.name} is neither Whisper nor a model for CTC. Choose one such as "
            "openai/whisper-tiny or facebook/wav2vec2-base-960h."
        )
    dataset: Any = source.opened(SequenceDataModule, **report.arguments, pack=False).open_split("train")
    if "text" not in dataset.texts:
        raise DataError(f"{source.path} has no transcripts for {model.name} to learn. Give a corpus that has them.")
    extractor = model.load("AutoFeatureExtractor")
    report.arguments |= {"sample_rate": extractor.sampling_rate, "mono": True}
    for feature in report.arguments.get("inputs", []):
        feature["dim"] = 1
    if is_whisper:
        _with_whisper(report, model, extractor, source)
    else:
        _with_ctc(report, model, extractor)


def _with_whisper(report: Report, model: Pretrained, extractor: Any, source: Source) -> None:
    if any(getattr(extractor, name) != usual for name, usual in _WHISPERS_FRAMING.items()):
        raise ConfigError(f"{model.name} frames sound otherwise than Whisper does. Choose another model.")
    frontend: dict[str, Any] = {"bins": extractor.feature_size, "style": "whisper"}
    report.arguments |= {"max_length": extractor.n_samples, "frontend": LogMel(**frontend), "batch_size": 16}
    report.arguments |= {"tokenizer": model.name, "token_pad": -100, "bucket": False}
    report.spelled["frontend"] = frontend
    report.model, report.model_arguments = "whisper.Whisper", {"name": model.name, "language": None}
    if model.description.vocab_size >= _LEAST_MULTILINGUAL_TOKENS:
        report.model_arguments["language"] = "en"
        source.warnings.append("The speech is taken to be English. For another language, set the model's language.")


def _with_ctc(report: Report, model: Pretrained, extractor: Any) -> None:
    """Adapt the report to the CTC example, which normalises each clip, and spells transcripts in capitals."""
    from feedline.examples.recogniser import Letters

    if not hasattr(model.description, "conv_kernel") or not getattr(extractor, "do_normalize", False):
        raise ConfigError(f"{model.name} takes no normalised raw sound. Choose one like facebook/wav2vec2-base-960h.")
    tokenizer = model.load("AutoTokenizer")
    letters = Letters(model.name)
    if tokenizer.unk_token_id in letters("a"):
        raise ConfigError(f"{model.name} has no tokens for capitals. Choose one like facebook/wav2vec2-base-960h.")
    # Some of these models hear the padding, so evaluation has none.
    report.arguments |= {"tokenizer": letters, "max_batch_seconds": _BATCH_SECONDS, "eval_batch_size": 1}
    del report.arguments["bucket"]
    named = {"name": model.name}
    report.spelled["tokenizer"] = {"class_path": "feedline.examples.recogniser.Letters", "init_args": dict(named)}
    report.model, report.model_arguments = "recogniser.Recogniser", named
