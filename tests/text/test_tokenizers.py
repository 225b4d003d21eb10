import json

import pytest

from feedline.errors import ConfigError
from feedline.tokenizers import load_tokenizer, tokenizer_digest
from support.texts import byte_tokenizer


def test_every_way_to_give_a_tokenizer_gives_the_same_one(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    ways = [tokenizer, tokenizer.backend_tokenizer, tmp_path, str(tmp_path / "tokenizer.json")]
    assert {tokenizer_digest(load_tokenizer(way)) for way in ways} == {tokenizer_digest(tokenizer)}
    assert load_tokenizer(tmp_path / "tokenizer.json").eos_token == "</s>"
    assert tokenizer_digest(byte_tokenizer(merges=[("e", "r")])) != tokenizer_digest(tokenizer)


def test_a_tokenizers_own_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match="needs code of its own"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_what_is_no_tokenizer_is_named(tmp_path):
    with pytest.raises(ConfigError, match="tokenizer takes a name"):
        load_tokenizer(7)
    with pytest.raises(ConfigError, match="Cannot load the tokenizer"):
        load_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ConfigError, match="no vocabulary|Cannot load"):
        load_tokenizer(tmp_path)
