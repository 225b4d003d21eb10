"""The CTC example."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from torchmetrics.functional.text import word_error_rate

from feedline.cli import main
from feedline.datamodules import SequenceDataModule
from feedline.examples.recogniser import MODEL, Recogniser, spoken
from feedline.testing.probe import quiet_trainer
from support.corpora import encoded
from support.pictures import write_files
from support.predictions import read_rows
from support.ranks import on_two_ranks

TEXTS = ["a", "b a, b!", "a a b b a a b", "b", "a b"]


@pytest.fixture
def tiny(tmp_path):
    """An untrained model, and noise with made-up transcripts."""
    from transformers import Wav2Vec2Config, Wav2Vec2CTCTokenizer, Wav2Vec2ForCTC

    write_files(tmp_path, {"model/vocab.json": json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4})})
    Wav2Vec2CTCTokenizer(tmp_path / "model/vocab.json", bos_token=None, eos_token=None).save_pretrained(
        tmp_path / "model"
    )
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
        "conv_dim": [8] * 7,
    }
    torch.manual_seed(0)
    Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=5, **sizes)).save_pretrained(tmp_path / "model")
    clips = {f"set/{n}.wav": encoded(np.random.default_rng(n).uniform(-1, 1, 4000 + 900 * n)) for n in range(5)}
    rows = (f'{n}.wav,"{text}"' for n, text in enumerate(TEXTS))
    return write_files(tmp_path, clips | {"set/metadata.csv": "\n".join(["file_name,text", *rows])})


def score(folder):
    data = SequenceDataModule(test=folder / "set", batch_size=1)
    return quiet_trainer(devices=2, strategy="ddp").test(Recogniser(str(folder / "model")), data)[0]["test/wer"]


@pytest.mark.slow
def test_the_word_error_rate_is_exact_over_uneven_ranks(tiny):
    data = SequenceDataModule(predict=tiny / "set", batch_size=1)
    heard = [batch["text"][0] for batch in quiet_trainer().predict(Recogniser(str(tiny / "model")), data)]
    assert on_two_ranks(score, tiny) == [pytest.approx(float(word_error_rate(heard, list(map(spoken, TEXTS)))))] * 2


@pytest.mark.parametrize("batch_size", [1, 5])
def test_a_sound_shorter_than_a_frame_has_no_words(tiny, batch_size):
    lengths = [3, 399, 400, 719, 720]  # wav2vec 2.0's frames cover 25 ms, and are 20 ms apart
    clips = {f"{length:03}.wav": encoded(np.random.default_rng(0).uniform(-1, 1, length)) for length in lengths}
    data = SequenceDataModule(predict=write_files(tiny / "short", clips), batch_size=batch_size)
    model, batches = Recogniser(str(tiny / "model")).eval(), list(data.predict_dataloader())
    assert [count for batch in batches for count in model(batch)[1].tolist()] == [0, 0, 1, 1, 2]
    assert [text for batch in batches for text in model.transcribe(batch)][:2] == ["", ""]


def test_the_config_trains_and_predicts(tiny):
    names = [f"--{key}={tiny / 'model'}" for key in ("model.name", "data.tokenizer.name")]
    sources = [f"--data.{role}={tiny / 'set'}" for role in ("train", "val")]
    assert (
        main(["fit", "--config=speech_recognition", *names, *sources, "--trainer.max_steps=2", "--resume=first"]) == 0
    )
    before, after = Recogniser(str(tiny / "model")), Recogniser.load_from_checkpoint(next(Path().rglob("*.ckpt")))
    assert not torch.equal(before.network.lm_head.weight, after.network.lm_head.weight)
    assert main(["predict", "--resume=first", str(tiny / "set/3.wav"), "--output=heard.csv"]) == 0
    [row] = read_rows("heard.csv")
    assert list(row) == ["index", "name", "text"] and row["name"] == "3"


@pytest.mark.slow
def test_the_pretrained_model_hears_what_it_does_in_a_plain_loop(real_data):
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    root = real_data / "speech-corpora/LibriSpeech"
    processor, network = Wav2Vec2Processor.from_pretrained(MODEL), Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
    heard = []
    for file in sorted(root.rglob("*.flac")):
        with torch.no_grad():
            values = processor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt").input_values
            heard += processor.batch_decode(network(values).logits.argmax(2))
    sets, model = [root / "test-clean", root / "test-other"], Recogniser()
    data = SequenceDataModule(test=sets, predict=sets, sample_rate=16_000, mono=True, batch_size=1)
    assert [batch["text"][0] for batch in quiet_trainer().predict(model, data)] == heard and len(heard) == 12
    assert quiet_trainer().test(model, data)[0]["test/wer"] == pytest.approx(0.132, abs=0.0005)
