from functools import partial

import pytest

from feedline.datamodules import TextDataModule
from support.texts import byte_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer(pads=True, merges=[("t", "h"), ("th", "e"), ("Ġ", "the")])


@pytest.fixture
def make(tokenizer):
    return partial(TextDataModule, tokenizer=tokenizer, length=32, num_workers=0)
