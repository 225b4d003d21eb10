"""From token ids back to transcripts."""

from typing import Any

import numpy as np

from feedline.datamodules.sequences.tokens import Characters
from feedline.dataset import Batch
from feedline.errors import ConfigError, DataError
from feedline.serving.samples import as_array


def texts_of(values: Any, batch: Batch, tokenizer: Any, padding: int) -> list[str]:
    """The texts of ids [B, L], or of a list with each sample's. Repeats are kept, so collapse those of CTC first."""
    if isinstance(values, list | tuple):
        rows = [_checked(each, 1) for each in values]
    else:
        rows = _without_padding(_checked(values, 2), batch, padding)
    return [_decoded(row[row >= 0].tolist(), tokenizer) for row in rows]


def _checked(values: Any, axes: int) -> np.ndarray:
    ids = as_array(values, "The tokens")
    if ids.ndim != axes or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(
            f"The tokens are {ids.dtype} {list(ids.shape)}. Expected whole numbers [B, L], or a list with each "
            "sample's."
        )
    return ids


def _without_padding(ids: np.ndarray, batch: Batch, padding: int) -> list[np.ndarray]:
    """The padding may also be a token, as 0 is Whisper's "!", so a batch's own lengths come first."""
    if "tokens_length" in batch and np.array_equal(ids, as_array(batch.get("tokens", ()), "The batch's tokens")):
        return [row[:length] for row, length in zip(ids, batch["tokens_length"].tolist(), strict=True)]
    return [row[: len(np.trim_zeros(row != padding, "b"))] for row in ids]


def _decoded(ids: list[int], tokenizer: Any) -> str:
    if isinstance(tokenizer, Characters):
        _check_known(ids, len(tokenizer.characters))
        return "".join(tokenizer.characters[each] for each in ids if each)
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    if hasattr(inner, "all_special_ids"):  # one of transformers, whose CTC tokenizers would merge double letters
        _check_known(ids, len(inner))
        return inner.decode(ids, skip_special_tokens=True, group_tokens=False)
    if not hasattr(inner, "decode"):
        raise ConfigError("The tokenizer is a function with no way back. Give an object that also has decode(ids).")
    return inner.decode(ids)


def _check_known(ids: list[int], count: int) -> None:
    if ids and max(ids) >= count:
        raise DataError(f"The token {max(ids)} is none of the tokenizer's. Expected a number from 0 to {count - 1}.")
