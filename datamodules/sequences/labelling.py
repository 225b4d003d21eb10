"""Each utterance's label, from the corpus itself."""

from collections.abc import Sequence

from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.vocabulary import Vocabulary


def numbered_like(
    labels: LabelColumn, classes: Sequence[str] | None, trained: LabelColumn | None, origin: object
) -> LabelColumn:
    labels = labels if trained is None else labels.like(trained, origin)
    wanted = Vocabulary(classes) if classes else trained and trained.vocabulary
    if wanted and labels.by_name and labels.vocabulary:
        return labels.renumbered(wanted, origin, "classes" if classes else "the training set")
    return labels
