"""The Whisper example, with the published tiny model on real speech."""

import shutil
from pathlib import Path

import pytest
import soundfile
import torch

import feedline
from feedline import ConfigError
from feedline.cli import main
from feedline.datamodules import LogMel, SequenceDataModule
from feedline.examples.whisper import MODEL, Whisper
from feedline.testing.probe import quiet_trainer
from support.predictions import column, read_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def speech(real_data):
    return real_data / "speech-corpora/LibriSpeech/test-clean"


def module(**options):
    return SequenceDataModule(frontend=LogMel(style="whisper"), num_workers=0, **options)


def test_transcripts_equal_those_through_its_own_processor(speech):
    from transformers import WhisperProcessor

    processor, model, heard = WhisperProcessor.from_pretrained(MODEL), Whisper().eval(), {}
    sets = [speech, speech.with_name("test-other")]
    for file in (file for folder in sets for file in folder.rglob("*.flac")):
        features = processor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt").input_features
        tokens = model.network.generate(features, language="en", task="transcribe")
        heard[file.stem] = processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()
    results = quiet_trainer().predict(model, module(predict=sets, batch_size=4))
    named = (pair for result in results for pair in zip(result["name"], result["text"], strict=True))
    assert {name.rpartition("/")[2]: text for name, text in named} == heard
    assert len(heard) == 12 and all(heard.values())


def test_labels_are_those_of_its_own_tokenizer_for_the_language(speech):
    model, data = Whisper(language="welsh"), module(train=speech, tokenizer=MODEL, token_pad=-100)
    batch = data.batch("train", [0, 1])
    for labels, text in zip(model.labels(batch), batch["text"], strict=True):
        assert labels[labels >= 0].tolist() == model.tokenizer(text).input_ids[1:]
    assert model.tokenizer.decode(labels[:2]) == "<|cy|><|transcribe|>"
    assert data.processor().restore("tokens", batch["tokens"]) == batch["text"]
    with pytest.raises(ConfigError, match="token_pad=-100"):
        model.labels(module(train=speech, tokenizer=MODEL).batch("train", [0, 1]))


def test_the_config_trains_and_predicts(speech):
    flags = ["--data.batch_size=1", "--data.num_workers=0", "--trainer.max_steps=1", "--trainer.logger=false"]
    flags += ["--data.val_fraction=0.25", "--trainer.limit_val_batches=1"]
    assert main(["fit", "--config=whisper", "--resume=first", f"--data.train={speech}", *flags]) == 0
    checkpoint = next(Path("first").rglob("*.ckpt"))
    before, after = Whisper(), Whisper.load_from_checkpoint(checkpoint)
    assert not torch.equal(before.network.proj_out.weight, after.network.proj_out.weight)
    file = shutil.copy(min(speech.rglob("*.flac"), key=lambda path: path.stat().st_size), "meeting.flac")
    assert main(["predict", "--resume=first", file, "--output=out.jsonl"]) == 0
    rows = read_rows("out.jsonl")
    assert column(rows, "name") == ["meeting"]
    assert column(rows, "text") == after.eval().transcribe(feedline.load_processor(checkpoint)(file)) != [""]
