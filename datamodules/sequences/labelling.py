"""Each utterance's label, from `labels` or from the corpus itself."""

from collections.abc import Sequence

import numpy as np

from feedline.datamodules.sequences.utterances import Utterances
from feedline.errors import DataError
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.labels import Labels
from feedline.layouts.vocabulary import Vocabulary


def numbered_by_name(labels: Labels, utterances: Utterances) -> tuple[LabelColumn, dict[int, str]]:
    """Also returns what is wrong with those that have none."""
    numbers, flaws = np.zeros(len(utterances), np.int64), {}
    for utterance, name in enumerate(utterances.names):
        try:
            numbers[utterance] = labels.number_of(name)
        except DataError as error:
            flaws[utterance] = str(error)
    return LabelColumn(numbers, labels.vocabulary), flaws


def numbered_like(
    labels: LabelColumn, classes: Sequence[str] | None, trained: LabelColumn | None, origin: object
) -> LabelColumn:
    labels = labels if trained is None else labels.like(trained, origin)
    wanted = Vocabulary(classes) if classes else trained and trained.vocabulary
    if wanted and labels.by_name and labels.vocabulary:
        return labels.renumbered(wanted, origin, "classes" if classes else "the training set")
    return labels
