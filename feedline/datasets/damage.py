"""`on_error="skip"`: finding damaged records up front, so that lengths stay true."""

import warnings
from functools import partial

from feedline.dataset import BatchDataset
from feedline.errors import DataError
from feedline.storage.failures import raise_failed_read, retried
from feedline.storage.fetching.spans import fetched
from feedline.util.indices import as_array
from feedline.util.threads import scan

_MOST_LISTED = 10


def find_damaged(dataset: BatchDataset, workers: int) -> dict[int, str]:
    """The stored position of each damaged record, with what is wrong."""
    workers = workers if dataset.thread_safe else 0
    damaged: dict[int, str] = {}
    for found in scan(partial(_check, dataset), range(len(dataset)), workers, "Checking records"):
        damaged.update(found)
    return damaged


def report_skipped(split: str, damaged: dict[int, str], size: int) -> None:
    reasons = list(dict.fromkeys(damaged.values()))  # the frames of an episode share one
    if len(damaged) == size:
        raise DataError(f"All {size} records of '{split}' are damaged. The first: {reasons[0]}")
    if len(reasons) > _MOST_LISTED:
        reasons[_MOST_LISTED:] = [f"... and more, all listed in datamodule.skipped['{split}']"]
    if reasons:
        heading = f"Skipping {len(damaged)} of the {size} records of '{split}':"
        warnings.warn("\n  ".join([heading, *reasons]), stacklevel=2)


def refuse_flaws(split: str, flaws: dict[int, str], size: int, *, skip: bool) -> None:
    """Damage that is known in `setup` is an error there, unless the user has chosen to skip.

    Args:
        size: The number of samples, with the damaged ones.
    """
    if not flaws or skip:
        return
    first = flaws[min(flaws)]
    if len(flaws) == size:  # skipping would leave nothing
        raise DataError(f"{first} None of the {size:,} sample(s) of '{split}' can be read.")
    raise DataError(f"{first} Set on_error='skip' to leave out the {len(flaws):,} damaged sample(s) of '{split}'.")


def report_unread(split: str, unread: dict[str, str], *, skip: bool) -> None:
    """A file of the source's kind that is not read is an error, unless the user has chosen to skip."""
    if not unread:
        return
    first, count = next(iter(unread.values())), f"{len(unread):,} file(s) of '{split}'"
    if not skip:
        raise DataError(f"{first} Or set on_error='skip' to leave out the {count} that are not read.")
    warnings.warn(f"Skipping {count} that are not read, all listed in datamodule.skipped. {first}", stacklevel=1)


def _check(dataset: BatchDataset, indices: range) -> dict[int, str]:
    found = ((index, retried(f"sample {index}", partial(_damage_of, dataset, index))) for index in indices)
    with fetched(partial(dataset.spans, as_array(indices))):
        return {index: damage for index, damage in found if damage is not None}


def _damage_of(dataset: BatchDataset, index: int) -> str | None:
    try:
        dataset.check(index)
    except DataError as error:
        raise_failed_read(error)  # a user's own reader may call any `OSError` a `DataError`
        return str(error)
    return None
