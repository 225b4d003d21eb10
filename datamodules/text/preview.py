"""Rows as the text that they hold."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from feedline.datamodules.text.dataset import KEYS
from feedline.datamodules.text.encoding import Encoder
from feedline.datamodules.text.rows import IGNORED
from feedline.media import Media, Table
from feedline.previews.sheets import MOST_SHOWN


def preview_rows(batch: Any, encoder: Encoder | None) -> dict[str, Media] | None:
    """A table with a line for each document of a row: its text, and the stretches of it that are targets."""
    if not isinstance(batch, Mapping) or not {"index", *KEYS} <= batch.keys():
        return None

    def as_text(ids: list[int]) -> str:
        return encoder.decode(ids) if encoder else " ".join(map(str, ids))

    lines = []
    pad = encoder.pad if encoder else 0
    for index, *row in zip(*(batch[key][:MOST_SHOWN].tolist() for key in ("index", *KEYS)), strict=True):
        documents: list[list[tuple[int, int]]] = []
        for token, label, position in zip(*row, strict=True):
            if position == 0 or not documents:
                documents.append([])
            documents[-1].append((token, label))
        for own in documents:
            if own != [(pad, IGNORED)]:
                runs = groupby((label for _, label in own), lambda label: label != IGNORED)
                targets = " … ".join(as_text(list(run)) for is_target, run in runs if is_target)
                lines.append([index, len(own), as_text([token for token, _ in own]), targets])
    return {"rows": Table(["index", "tokens", "text", "targets"], lines)}
