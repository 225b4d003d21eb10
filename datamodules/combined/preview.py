"""Previews of a mixture's batch."""

from typing import Any

import numpy as np

from feedline.collates import take_samples
from feedline.datamodules.combined.classes import Renumbering
from feedline.datamodules.combined.forms import with_companions
from feedline.datamodules.combined.members import Member
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media


def preview_mixture(batch: Any, members: list[Member], classes: list[str] | None) -> dict[str, Media]:
    """Each module shows its own samples, as it would have served them."""
    sources = batch["source"].cpu().numpy()
    shown: dict[str, Media] = {}
    for number in np.unique(sources).tolist():
        member = members[number]
        own = _without_filled_keys(take_samples(batch, np.flatnonzero(sources == number)))
        own_classes = member.module.classes
        back = Renumbering.between(classes, Vocabulary(own_classes) if own_classes else None)
        previews = member.module.preview(back(own) if back else own)
        shown |= {f"{name} {member.title}": item for name, item in previews.items()}
    return shown


def _without_filled_keys(batch: dict[str, Any]) -> dict[str, Any]:
    """A batch of one module's samples, without the keys that the mixture has filled in."""
    marks = [key for key in batch if key.endswith("_present") and key.removesuffix("_present") in batch]
    filled = with_companions(key.removesuffix("_present") for key in marks if not batch[key].any())
    return {key: values for key, values in batch.items() if key not in marks and key not in filled}
